"""Generates with a masked-diffusion model: a reply starts as masks, which are filled block by block."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.chat.prompt import Prompter
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.engines.diffusion.schedule import Block, cut_blocks, places_to_fill
from warmlm.inference.events import Logprob
from warmlm.inference.generator import Stepper
from warmlm.inference.job import Job
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.inference.sampling.sampler import Sampler, Scores
from warmlm.inference.sampling.stop import StopDetector
from warmlm.kernels.backend import Backend
from warmlm.models.families.layers import attend_to_all

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 128  # every pass pays for all the masks, so a reply can't default to the room that is left
_Tokens = NDArray[np.int32]


class MaskedModel:
    def __init__(self, model: Any, backend: Backend) -> None:
        self._model, probe = model, np.arange(2, dtype=np.int32)
        self._slicer = Slicer(model, backend, lambda: model.logits(model(probe, probe, attend_to_all)))
        self.weight_bytes, self.width = self._slicer.weight_bytes, model.logits(mx.zeros((1, model.size))).shape[-1]
        # In f32: a layer's activations, and every layer's keys and values for the block cache.
        self.footprint = Footprint(4 * (3 * model.inner_size + (10 + 2 * len(model.layers)) * model.size), 0)

    def logits(self, canvas: _Tokens, block: slice, masks: list[int], kept: "_Kept | None") -> Sliced[Any]:
        """For the `masks` of `block`, by their index in it. Once `kept` is filled, only the block is run."""
        seen = block if kept and kept.layers else slice(0, len(canvas))

        def build() -> Any:
            positions = np.arange(seen.start, seen.stop, dtype=np.int32)
            hidden = self._model(canvas[seen], positions, kept.attend if kept else attend_to_all)
            return self._model.logits(hidden[mx.array(masks) + (block.start - seen.start)]).astype(mx.float32)

        return np.array((yield from self._slicer.run(build)))


class _Kept:
    """Fast-dLLM's dual cache: the keys and values around a block, as its first step saw them."""

    def __init__(self, block: slice) -> None:
        self._block = block
        self.layers: list[list[mx.array]] = []

    def attend(self, index: int, queries: mx.array, *own: mx.array) -> mx.array:
        if index == len(self.layers):
            self.layers.append([mx.contiguous(part) for part in own])
        else:
            for whole, part in zip(self.layers[index], own, strict=True):
                whole[:, :, self._block] = part
        return attend_to_all(index, queries, *self.layers[index])


@dataclass(eq=False)
class _Reply:
    job: Job
    nbytes: int
    work: Sliced[None]


class Unmasker(Stepper):
    """Replies take turns. A pass has rows enough to gain nothing from sharing."""

    def __init__(self, model: MaskedModel, scheduler: Scheduler, prompter: Prompter, mask: int, pool: int) -> None:
        self._model, self._scheduler, self._prompter, self._mask, self._pool = model, scheduler, prompter, mask, pool
        self._replies: deque[_Reply] = deque()
        self._waiting: deque[_Reply] = deque()  # admitted, but for memory

    def figures(self) -> dict[str, int]:
        return {"running": len(self._replies), "paused": len(self._waiting), "kv_reserved": self._reserved()}

    def step(self) -> bool:
        self._drop(lambda job: job.cancelled or job.ended)
        for job, choice in self._scheduler.admit(lambda: len(self._replies) + len(self._waiting)):
            tokens = len(job.prompts[choice // job.request.n].tokens) + self._length(job, choice)
            self._waiting.append(_Reply(job, self._model.footprint.of(tokens), self._generate(job, choice)))
        while self._waiting and (not self._replies or self._reserved() + self._waiting[0].nbytes <= self._pool):
            self._replies.append(self._waiting.popleft())
        if not self._replies:
            return False
        reply = self._replies[0]
        try:
            next(reply.work)
            self._replies.rotate(-1)
        except StopIteration:
            self._replies.popleft().job.finish_choice()
        except Exception as error:
            log.exception("a step failed")
            reply.job.crash(error)
        return True

    def close(self) -> None:
        self._drop(lambda job: True)

    def _reserved(self) -> int:
        return sum(reply.nbytes for reply in list(self._replies))

    def _drop(self, unwanted: Callable[[Job], bool]) -> None:
        jobs = self._scheduler.take_abandoned()
        for replies in (self._replies, self._waiting):
            for reply in [reply for reply in replies if unwanted(reply.job)]:
                replies.remove(reply)
                jobs.append(reply.job)
        for job in jobs:
            job.abandon()

    def _length(self, job: Job, choice: int) -> int:
        room = self._prompter.maximum + 1 - len(job.prompts[choice // job.request.n].tokens)
        return int(job.request.reply_limit(room, DEFAULT_LENGTH))

    def _generate(self, job: Job, choice: int) -> Sliced[None]:
        request, prompt, length = job.request, job.prompts[choice // job.request.n], self._length(job, choice)
        start = len(prompt.tokens) - len(self._prompter.frame[1])
        canvas = np.array([*prompt.tokens[:start], *[self._mask] * length, *prompt.tokens[start:]], np.int32)
        sampler = Sampler(np, request.sampling, choice % request.n, prompt.tokens, self._model.width)
        detector = StopDetector(self._prompter.vocabulary, request, prompt.reply_format, choice, job.sink)
        job.note_begun()
        job.in_blocks = True
        for block in cut_blocks(length, request.unmasking.block_length, request.unmasking.steps):
            filled = yield from self._fill(request, canvas, start, block, sampler)
            for _, (token, logprob) in sorted(filled.items()):
                job.note_token()
                detector.feed(token, logprob)
                job.reasoned += detector.thinking
                if detector.finish:
                    return
        detector.end("length")

    def _fill(
        self, request: GenerateRequest, canvas: _Tokens, start: int, block: Block, sampler: Sampler
    ) -> Sliced[dict[int, tuple[int, Logprob | None]]]:
        options, top = request.unmasking, request.top_logprobs
        span = slice(start + block.places.start, start + block.places.stop)
        kept, masks, filled = _Kept(span) if options.block_cache else None, list(range(len(block.places))), {}
        for steps_left in range(block.steps, 0, -1):
            rows = dict(zip(masks, (yield from self._model.logits(canvas, span, masks, kept)), strict=True))
            drawn, confidences = {}, {}
            for index, row in rows.items():
                row[self._mask] = -np.inf
                label = f"{block.places[index]} {steps_left}"
                drawn[index] = int(sampler.draw(row, [], label))
                confidences[index] = (
                    sampler.uniforms(f"{label} order")[0] if options.random else _chance(row, drawn[index])
                )
            for index in places_to_fill(confidences, steps_left, options.threshold):
                token = canvas[span.start + index] = drawn[index]
                filled[index] = (token, None if top is None else Scores.of(np, rows[index], token, top).read())
                sampler.accept(token)
                masks.remove(index)
            if not masks:
                break
        return filled


def _chance(logits: NDArray[np.float32], token: int) -> float:
    weights = np.exp(logits - logits.max())
    return float(weights[token] / weights.sum(dtype=np.float64))


def refuse_what_needs_order(request: GenerateRequest) -> None:
    reason = "a masked-diffusion model does not write from left to right"
    request.refuse(reason, "constraint", "score_prompt", "thinking_budget", "repetition_context_size")
