"""Drafts with a draft model: a small one that has the target's tokenizer."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

import numpy as np
from numpy.typing import NDArray

from warmlm.cache.keys import salted
from warmlm.cache.prefix_cache import Hit
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, TrackRecord
from warmlm.inference.engines.decode.speculative.draft import Draft
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Runner, Span
from warmlm.inference.sampling.selection import at_least_largest

_LONGEST_DRAFT = 8
_STEP_TOKENS = 4  # a pass over this many or more is catching up, and says nothing of a step's cost
_CONFIDENCES = (0.15, 0.3, 0.5, 0.7, 0.9)  # the draft model's probabilities, at which the classes begin
_FIRST_RATES = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95)  # for each class, a guess at how often its tokens are accepted
_RATE_GAIN = 0.02


@dataclass
class _DraftKV:
    """The draft model's KV cache for one sequence."""

    hit: Hit
    state: SequenceCache | None = None  # once the hit has been read
    mark: Mark | None = None  # from before the drafted tokens
    confidences: list[int] = field(default_factory=list)  # the class of each drafted token


class ModelDrafter(Drafter):
    """The draft model has a prefix cache of its own, since it falls behind whenever drafting doesn't pay."""

    label = "draft"

    def __init__(self, runner: Runner, store: KVStore, target_width: int, longest: int | None) -> None:
        self._runner = runner
        self._store = store
        self._target_width = target_width
        self._longest = _LONGEST_DRAFT if longest is None else longest
        self._record = TrackRecord(self._longest)
        self._rates = list(_FIRST_RATES)
        self._kv: dict[Sequence, _DraftKV] = {}

    def start(self, costs: CostModel) -> None:
        self._costs = costs

    def open(self, sequence: Sequence) -> None:
        self._kv[sequence] = _DraftKV(self._find(sequence))

    def follow_prefill(self, sequence: Sequence) -> None:
        state = self._state_of(sequence) if self._record.in_use else None
        if state:
            self._catch_up(sequence, state, min(sequence.computed, len(self._tokens(sequence)) - 1))

    def chances(self, sequence: Sequence) -> list[float]:
        return self._record.chances() if self._state_of(sequence) else []

    def seconds(self, length: int) -> float:
        return length * self._record.pass_seconds

    def backlog(self, sequence: Sequence) -> int:
        """Return how many of the sequence's tokens the draft model has yet to compute."""
        kv = self._kv[sequence]
        return len(self._tokens(sequence)) - (kv.state.length if kv.state else kv.hit.length)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        """A sequence that decodes alone drafts for as long as the draft model is confident, whatever its length."""
        spans = self._first_spans(lengths)
        alone = len(self._kv) == 1
        if alone:
            lengths = {sequence: min(self._longest, sequence.horizon - 1) for sequence in lengths}
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in spans}
        while spans:
            started = time.perf_counter()
            following = {}
            for (sequence, span), output in zip(spans.items(), self._run(list(spans.values())), strict=True):
                kv, draft = self._kv[sequence], drafts[sequence]
                if not draft:
                    kv.mark = span.state.mark()
                    kv.confidences = []
                    span.state.reserve(lengths[sequence])  # so that no window slides past the mark
                logits = output[: self._target_width]
                draft.append(sequence.sampler.guess(logits, len(draft)))
                kv.confidences.append(_confidence(logits, draft[-1]))
                if len(draft) < lengths[sequence] and (not alone or self._is_worth_going_on(kv.confidences)):
                    following[sequence] = self._drafted_span(span.state, draft[-1], output)
            self._record.observe_pass(time.perf_counter() - started)
            spans = following
        return {sequence: Draft.chain(tokens) for sequence, tokens in drafts.items()}

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._record.verified(drafted, accepted)
        for place, confidence in enumerate(self._kv[sequence].confidences[: min(drafted, accepted + 1)]):
            self._rates[confidence] += _RATE_GAIN * ((place < accepted) - self._rates[confidence])
        self._undo_draft(sequence, self._kept_of(accepted))

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        kv = self._kv.get(sequence)
        if keep and kv and kv.state:
            self._undo_draft(sequence, 0)
            self._store.release(self._key(sequence), kv.state)
        self._kv.pop(sequence, None)

    # How the draft model's sequence follows from the target's. An MTP head's differs.

    def _tokens(self, sequence: Sequence) -> list[int]:
        return sequence.tokens

    def _key(self, sequence: Sequence) -> list[int]:
        return salted(sequence.tokens, sequence.job.request.cache_salt)

    def _known_span(self, sequence: Sequence, state: SequenceCache, end: int, wanted: int) -> Span:
        """Return a span over the tokens that `state` lacks, up to `end`."""
        return Span(state, sequence.tokens[state.length : end], wanted)

    def _drafted_span(self, state: SequenceCache, token: int, output: Array) -> Span:
        """Return a span over a token that has just been drafted from `output`."""
        return Span(state, [token], 1)

    def _kept_of(self, accepted: int) -> int:
        """Return for how many of a draft's accepted tokens the KV is right."""
        return accepted

    # The rest is the same for both.

    def _find(self, sequence: Sequence) -> Hit:
        return self._store.find(self._key(sequence), lambda: None)

    def _state_of(self, sequence: Sequence) -> SequenceCache | None:
        """Return the sequence's KV cache, or None while it is still being read from disk."""
        kv = self._kv[sequence]
        if not kv.state and kv.hit.ready:
            kv.state = self._store.resume(self._key(sequence), kv.hit)
            kv.hit = Hit() if kv.state else self._find(sequence)
        return kv.state

    def _first_spans(self, sequences: Iterable[Sequence]) -> dict[Sequence, Span]:
        """Return the first drafting pass's spans, for the sequences that the draft model has caught up with."""
        spans = {}
        for sequence in sequences:
            self._undo_draft(sequence, 0)  # one that a grammar ruled out whole was never verified
            state = self._state_of(sequence)
            end = len(self._tokens(sequence))
            if state and self._catch_up(sequence, state, end - 1):
                spans[sequence] = self._known_span(sequence, state, end, 1)
        return spans

    def _undo_draft(self, sequence: Sequence, kept: int) -> None:
        kv = self._kv[sequence]
        if kv.state and kv.mark:
            length = min(kv.mark.length + kept, max(kv.mark.length, len(self._tokens(sequence)) - 1))
            kv.state.rewind(length, kv.mark)
        kv.mark = None

    def _catch_up(self, sequence: Sequence, state: SequenceCache, length: int) -> bool:
        """Compute at most one chunk. Return True if the rest is short enough to go with the first drafting pass."""
        if length - state.length >= _STEP_TOKENS:
            end = min(length, state.length + self._runner.max_rows)
            self._run([self._known_span(sequence, state, end, 0)])
        return length - state.length < _STEP_TOKENS

    def _is_worth_going_on(self, confidences: list[int]) -> bool:
        """Tell whether one more token is likely enough to repay its row, and the draft model's pass."""
        chances: list[float] = list(accumulate((self._rates[each] for each in confidences), mul))
        rows = 1 + len(chances)
        seconds = self._costs.step_seconds(rows) + self.seconds(len(chances))
        more_seconds = self._costs.row_seconds(rows) + self.seconds(1)
        return chances[-1] * self._record.rate / more_seconds > (1 + sum(chances)) / seconds

    def _run(self, spans: list[Span]) -> list[NDArray[np.float32]]:
        """Run a pass, and return the last row of output of each span that wants one."""
        rows = [logits[0].astype(self._runner.xp.float32) for logits in self._runner.run(spans) if len(logits)]
        self._runner.wait(self._runner.launch(spans, rows))
        return [np.asarray(row) for row in rows]


def _confidence(logits: NDArray[np.float32], token: int) -> int:
    """Return the class of the probability that the draft model gives a token, from 0 for the lowest."""
    probability = 1 / np.exp(logits[at_least_largest(logits, 16)] - logits[token]).sum()
    return bisect_right(_CONFIDENCES, probability)
