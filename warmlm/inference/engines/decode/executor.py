"""Runs a batch: drafts, one forward pass, and sampling. On a GPU it only starts the work."""

import time
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from warmlm.inference.engines.decode.scheduler import Batch
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.draft import Draft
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
    draft: Draft = field(default_factory=Draft)
    samples: dict[int, Sample] = field(default_factory=dict)  # by the draft's row
    rows: list[int] = field(default_factory=list)  # the draft's rows whose samples were kept, once it is committed
    logits: Array | None = None  # for each row of the draft, if the drafter reads them
    prompt_scores: Scores | None = None


@dataclass(frozen=True)
class InFlight:
    """A batch that has been launched, and whose outputs may not be computed yet."""

    outputs: list[Output]
    launched: list[Array]  # what the runner waits for
    started_at: float
    build_seconds: float  # how long a lazy pass took to launch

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
        outputs = [self._decode(sequence, drafts.get(sequence, Draft())) for sequence in batch.decodes]
        outputs += [self._prefill(sequence, count) for sequence, count in batch.prefills.items()]

        started_at = time.perf_counter()
        spans = [output.span for output in outputs]
        logits = self.runner.run(spans)
        for output, rows in zip(outputs, logits, strict=True):
            if output.is_prefill and output.sequence.scores_prompt:
                output.prompt_scores = self._score_prompt(output.sequence, rows)
        sampled = [(output, rows) for output, rows in zip(outputs, logits, strict=True) if output.reaches_end]
        self._sample(sampled)
        for output, rows in sampled if self._drafter.reads_logits else ():
            own = rows[len(rows) - len(output.draft.paths) :]
            output.logits = own.astype(mx.float32) if isinstance(own, mx.array) else own
        launched = self.runner.launch(spans, _arrays_of(outputs))
        return InFlight(outputs, launched, started_at, time.perf_counter() - started_at if self.runner.lazy else 0.0)

    def _decode(self, sequence: Sequence, draft: Draft) -> Output:
        if draft and sequence.sampler.constraint:
            draft = draft.pruned(sequence.sampler.constraint.allowed_start)
        # A pass is undone if its draft is rejected, or if it was built ahead of a token that ends the reply.
        sequence.kv.mark = sequence.state.mark() if draft or self.runner.lazy else None
        if isinstance(sequence.pending, mx.array):
            span = _span(sequence, sequence.pending, 1)
        else:
            span = _span(sequence, sequence.tokens[sequence.computed :] + draft.tokens, 1 + len(draft))
        if not draft.is_chain:
            depths = [len(path) for path in draft.paths]
            span = replace(span, depths=depths, positions=None if span.positions is None else span.positions[depths])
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
        if self.runner.lazy:
            places = [(output, logits, row) for output, logits in sampled for row in range(len(output.draft.paths))]
            samples = sample_batch(mx, [_draw(*place) for place in places])
            for (output, _, row), sample in zip(places, samples, strict=True):
                output.samples[row] = sample
        else:
            for output, logits in sampled:
                _sample_along_draft(output, logits)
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


def _draw(output: Output, logits: Array, row: int) -> Draw:
    sequence = output.sequence
    unsettled = [] if sequence.pending is None else [sequence.pending]
    own = logits if len(logits) == 1 else logits[len(logits) - len(output.draft.paths) + row]
    return Draw(sequence.sampler, own, [*unsettled, *output.draft.paths[row]], sequence.job.request.top_logprobs)


def _sample_along_draft(output: Output, logits: Array) -> None:
    """Sample on the host, where each token shows at once which row comes next, if any does."""
    row: int | None = 0
    while row is not None:
        (output.samples[row],) = sample_batch(np, [_draw(output, logits, row)])
        row = output.draft.row_after(row, int(output.samples[row].token[0]))


def _arrays_of(outputs: list[Output]) -> list[Array]:
    arrays: list[Array] = []
    for output in outputs:
        for sample in output.samples.values():
            arrays += sample.arrays
        if output.logits is not None:
            arrays.append(output.logits)
        if output.prompt_scores:
            arrays += output.prompt_scores.arrays
    return arrays
