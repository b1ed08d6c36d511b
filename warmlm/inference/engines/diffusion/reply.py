"""Writes one reply by masked diffusion: it starts as masks, which are filled block by block."""

import numpy as np
from numpy.typing import NDArray

from warmlm.chat.prompts.prompter import Prompter
from warmlm.inference.engines.diffusion.model import BlockCache, MaskedModel
from warmlm.inference.engines.diffusion.schedule import Block, cut_blocks, places_to_fill
from warmlm.inference.events import Logprob
from warmlm.inference.job import Job
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.encoder import Sliced
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.scores import Scores
from warmlm.inference.sampling.stop import StopDetector

DEFAULT_LENGTH = 128  # every pass pays for all the masks, so a reply can't default to the room that is left


class Reply:
    """One choice of a request. Each `next` of `slices` computes a part of a forward pass."""

    def __init__(
        self, model: MaskedModel, prompter: Prompter, mask: int, job: Job[GenerateRequest], choice: int
    ) -> None:
        request = job.request
        prompt_index, sibling = divmod(choice, request.n)
        prompt = job.prompts[prompt_index]
        self.job = job
        self._model = model
        self._mask = mask
        self._length = request.reply_limit(prompter.maximum + 1 - len(prompt.tokens), DEFAULT_LENGTH)
        self._start = len(prompt.tokens) - len(prompter.frame[1])  # the reply goes before the closing tokens
        tokens = [*prompt.tokens[: self._start], *[mask] * self._length, *prompt.tokens[self._start :]]
        self._canvas = np.array(tokens, np.int32)
        self._sampler = Sampler(np, request.sampling, sibling, prompt.tokens, model.width)
        self._detector = StopDetector(prompter.vocabulary, request, prompt.reply_format, choice, job.sink)
        self.nbytes = model.footprint.of(len(tokens))
        self.slices = self._write()

    def _write(self) -> Sliced[None]:
        options = self.job.request.unmasking
        self.job.record_start(writes_in_blocks=True)
        for block in cut_blocks(self._length, options.block_length, options.steps):
            logprobs = yield from self._fill(block)
            for index, place in enumerate(block.places):
                self.job.record_token()
                self._detector.feed(int(self._canvas[self._start + place]), logprobs.get(index))
                self.job.reasoned += self._detector.thinking
                if self._detector.finish:
                    return
        self._detector.end("length")

    def _fill(self, block: Block) -> Sliced[dict[int, Logprob]]:
        """Fill a block's masks on the canvas. Return their logprobs by index in the block, if those were asked for."""
        options = self.job.request.unmasking
        top = self.job.request.top_logprobs
        span = slice(self._start + block.places.start, self._start + block.places.stop)
        cache = BlockCache(span) if options.block_cache else None
        masks = list(range(len(block.places)))
        logprobs = {}
        for steps_left in range(block.steps, 0, -1):
            logits = yield from self._model.logits(self._canvas, span, masks, cache)
            rows = dict(zip(masks, logits, strict=True))
            drawn = {}
            confidences = {}
            for index, row in rows.items():
                drawn[index], confidences[index] = self._draw(row, f"{block.places[index]} {steps_left}")
            for index in places_to_fill(confidences, steps_left, options.threshold):
                self._canvas[span.start + index] = drawn[index]
                self._sampler.accept(drawn[index])
                masks.remove(index)
                if top is not None:
                    logprobs[index] = Scores.of(np, rows[index], drawn[index], top).read()
            if not masks:
                break
        return logprobs

    def _draw(self, logits: NDArray[np.float32], label: str) -> tuple[int, float]:
        """Sample a token for one mask. Return it with the confidence that decides when the mask is filled."""
        logits[self._mask] = -np.inf
        token = int(self._sampler.draw(logits, [], label))
        if self.job.request.unmasking.random:
            return token, self._sampler.noise_key(f"{label} order")[0] / 2**32
        weights = np.exp(logits - logits.max())
        return token, float(weights[token] / weights.sum(dtype=np.float64))
