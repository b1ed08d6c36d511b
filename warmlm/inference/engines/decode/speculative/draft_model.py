"""Drafts with a draft model: a small one that has the target's tokenizer."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warmlm.cache.keys import salted
from warmlm.cache.prefix_cache import Hit
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, TrackRecord
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Runner, Span

_LONGEST_DRAFT = 8
_STEP_TOKENS = 4  # a pass over this many or more is catching up, and says nothing of a step's cost


@dataclass
class _DraftKV:
    """The draft model's KV cache for one sequence."""

    hit: Hit
    state: SequenceCache | None = None  # once the hit has been read
    mark: Mark | None = None  # from before the drafted tokens


class ModelDrafter(Drafter):
    """The draft model has a prefix cache of its own, since it falls behind whenever drafting doesn't pay."""

    label = "draft"

    def __init__(self, runner: Runner, store: KVStore, target_width: int, longest: int | None) -> None:
        self._runner = runner
        self._store = store
        self._target_width = target_width
        self._record = TrackRecord(_LONGEST_DRAFT if longest is None else longest)
        self._kv: dict[Sequence, _DraftKV] = {}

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

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        spans = self._first_spans(lengths)
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in spans}
        while spans:
            started = time.perf_counter()
            following = {}
            for (sequence, span), (token, output) in zip(spans.items(), self._run(list(spans.values())), strict=True):
                if not drafts[sequence]:
                    self._kv[sequence].mark = span.state.mark()
                    span.state.reserve(lengths[sequence])  # so that no window slides past the mark
                drafts[sequence].append(token)
                if len(drafts[sequence]) < lengths[sequence]:
                    following[sequence] = self._drafted_span(span.state, token, output)
            self._record.observe_pass(time.perf_counter() - started)
            spans = following
        return drafts

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._record.verified(drafted, accepted)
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

    def _run(self, spans: list[Span]) -> list[tuple[int, Array]]:
        """Run a pass. For each span that wants logits, return the likeliest token and the whole row of output."""
        rows = [logits[0] for logits in self._runner.run(spans) if len(logits)]
        best = [self._runner.xp.argmax(row[: self._target_width]) for row in rows]
        self._runner.wait(self._runner.launch(spans, best))
        return [(int(token), row) for token, row in zip(best, rows, strict=True)]
