"""Runs a batch: drafts, one forward pass, and sampling. On a GPU it only starts the work."""

import time
from dataclasses import dataclass, field

import mlx.core as mx

from warmlm.inference.engines.decode.scheduler import Batch
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.runners.base import Array, Runner, Span
from warmlm.inference.sampling.batch import Draw, Sample, sample_batch
from warmlm.inference.sampling.scores import Scores
from warmlm.models.vision.layout import bidirectional_blocks, rope_positions


@dataclass
class Output:
    """One sequence's part in a forward pass, and what was sampled from it."""

    sequence: Sequence
    span: Span
    is_prefill: bool = False
    reaches_end: bool = True  # False for a prefill chunk that stops short of the prompt's end
    draft: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)  # at most one more than the draft has
    prompt_scores: Scores | None = None


@dataclass(frozen=True)
class InFlight:
    """A batch that has been launched, and whose outputs may not be computed yet."""

    outputs: list[Output]
    launched: list[Array]  # what the runner waits for
    started_at: float

    @property
    def only_decodes(self) -> bool:
        """Whether it takes exactly one token of each sequence."""
        return not any(output.is_prefill or output.draft for output in self.outputs)


class Executor:
    def __init__(self, runner: Runner, drafter: Drafter) -> None:
        self.runner = runner
        self._drafter = drafter

    def run(self, batch: Batch) -> InFlight:
        lengths = {sequence: length for sequence, length in batch.decodes.items() if length}
        drafts = self._drafter.propose(lengths) if lengths else {}
        outputs = [self._decode(sequence, drafts.get(sequence, [])) for sequence in batch.decodes]
        outputs += [self._prefill(sequence, count) for sequence, count in batch.prefills.items()]

        started_at = time.perf_counter()
        spans = [output.span for output in outputs]
        logits = self.runner.run(spans)
        for output, rows in zip(outputs, logits, strict=True):
            if output.is_prefill and output.sequence.scores_prompt:
                output.prompt_scores = self._score_prompt(output.sequence, rows)
        self._sample([(output, rows) for output, rows in zip(outputs, logits, strict=True) if output.reaches_end])
        return InFlight(outputs, self.runner.launch(spans, _arrays_of(outputs)), started_at)

    def _decode(self, sequence: Sequence, draft: list[int]) -> Output:
        if draft and sequence.sampler.constraint:
            draft = sequence.sampler.constraint.allowed_start(draft)
        # A pass is undone if its draft is rejected, or if it was built ahead of a token that ends the reply.
        sequence.kv.mark = sequence.state.mark() if draft or self.runner.lazy else None
        if isinstance(sequence.pending, mx.array):
            span = _span(sequence, sequence.pending, 1)
        else:
            span = _span(sequence, sequence.tokens[sequence.computed :] + draft, 1 + len(draft))
        return Output(sequence, span, draft=draft)

    def _prefill(self, sequence: Sequence, count: int) -> Output:
        sequence.kv.mark = None
        end = sequence.computed + count
        reaches_end = end == len(sequence.tokens)
        wanted = count if sequence.scores_prompt else int(reaches_end)
        span = _span(sequence, sequence.tokens[sequence.computed : end], wanted)
        return Output(sequence, span, is_prefill=True, reaches_end=reaches_end)

    def _score_prompt(self, sequence: Sequence, logits: Array) -> Scores:
        following = sequence.tokens[sequence.computed - len(logits) + 1 : sequence.computed + 1]
        return Scores.of_rows(self.runner.xp, logits, following, sequence.job.request.top_logprobs or 0)

    def _sample(self, sampled: list[tuple[Output, Array]]) -> None:
        """Sample each of a draft's places as if there were no draft. Comparing the two verifies the draft."""
        draws = [(output, draw) for output, logits in sampled for draw in _draws(output, logits)]
        if self.runner.lazy:
            samples = sample_batch(mx, [draw for _, draw in draws])
            for (output, _), sample in zip(draws, samples, strict=True):
                output.samples.append(sample)
        else:
            for output, draw in draws:
                if not output.samples or _draft_holds(output):  # past a wrong guess, sampling would be in vain
                    output.samples += sample_batch(self.runner.xp, [draw])
        for output, _ in sampled:
            output.sequence.pending = output.samples[0].token


def _span(sequence: Sequence, tokens: list[int] | mx.array, wanted: int) -> Span:
    adapter = sequence.job.request.adapter
    images = sequence.prompt.images
    if not images:
        return Span(sequence.state, tokens, wanted, adapter=adapter)
    start = sequence.computed
    end = start + len(tokens)
    return Span(
        sequence.state,
        tokens,
        wanted,
        embeddings=sequence.image_embeddings(start, end),
        positions=rope_positions(images, start, end),
        blocks=bidirectional_blocks(images, start, end),
        blocks_in_full_layers=all(placed.image.bidirectional != "sliding" for placed in images),
        adapter=adapter,
    )


def _draws(output: Output, logits: Array) -> list[Draw]:
    sequence = output.sequence
    unsettled = [] if sequence.pending is None else [sequence.pending]
    first = len(logits) - 1 - len(output.draft)
    return [
        Draw(
            sequence.sampler,
            logits if len(logits) == 1 else logits[first + index],
            [*unsettled, *output.draft[:index]],
            sequence.job.request.top_logprobs,
        )
        for index in range(1 + len(output.draft))
    ]


def _draft_holds(output: Output) -> bool:
    """Tell whether the latest sample is what was drafted for its place."""
    return int(output.samples[-1].token[0]) == output.draft[len(output.samples) - 1]


def _arrays_of(outputs: list[Output]) -> list[Array]:
    arrays: list[Array] = []
    for output in outputs:
        for sample in output.samples:
            arrays += sample.arrays
        if output.prompt_scores:
            arrays += output.prompt_scores.arrays
    return arrays
