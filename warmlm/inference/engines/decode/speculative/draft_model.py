"""Drafts with a draft model: a small one that has the target's tokenizer."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from warmlm.cache.prefix_cache import Hit
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, TrackRecord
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
            self._catch_up(state, sequence.tokens, min(sequence.computed, len(sequence.tokens) - 1))

    def chances(self, sequence: Sequence) -> list[float]:
        return self._record.chances() if self._state_of(sequence) else []

    def seconds(self, length: int) -> float:
        return length * self._record.pass_seconds

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        states = {}
        for sequence in lengths:
            self._undo_draft(sequence, 0)  # one that a grammar ruled out whole was never verified
            state = self._state_of(sequence)
            if state and self._catch_up(state, sequence.tokens, len(sequence.tokens) - 1):
                states[sequence] = state
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in states}
        for index in range(max((lengths[sequence] for sequence in states), default=0)):
            spans = {
                sequence: Span(state, drafts[sequence][-1:] or sequence.tokens[state.length :], 1)
                for sequence, state in states.items()
                if index < lengths[sequence]
            }
            started = time.perf_counter()
            for sequence, token in zip(spans, self._run(list(spans.values())), strict=True):
                drafts[sequence].append(token)
                if index == 0:
                    self._kv[sequence].mark = states[sequence].mark()
                    states[sequence].reserve(lengths[sequence])  # so that no window slides past the mark
            self._record.observe_pass(time.perf_counter() - started)
        return drafts

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._record.verified(drafted, accepted)
        self._undo_draft(sequence, accepted)

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        kv = self._kv.get(sequence)
        if keep and kv and kv.state:
            self._undo_draft(sequence, 0)
            self._store.release(sequence.tokens, kv.state)
        self._kv.pop(sequence, None)

    def fit_cache(self, nbytes: int) -> int:
        self._store.fit(nbytes)
        return self._store.cache.memory.budget

    def close(self) -> None:
        self._store.close()

    def _find(self, sequence: Sequence) -> Hit:
        return self._store.find(sequence.tokens, lambda: None)

    def _state_of(self, sequence: Sequence) -> SequenceCache | None:
        """Return the sequence's KV cache, or None while it is still being read from disk."""
        kv = self._kv[sequence]
        if not kv.state and kv.hit.ready:
            kv.state = self._store.resume(sequence.tokens, kv.hit)
            kv.hit = Hit() if kv.state else self._find(sequence)
        return kv.state

    def _undo_draft(self, sequence: Sequence, accepted: int) -> None:
        kv = self._kv[sequence]
        if kv.state and kv.mark:
            kv.state.rewind(min(kv.mark.length + accepted, len(sequence.tokens) - 1), kv.mark)
        kv.mark = None

    def _catch_up(self, state: SequenceCache, tokens: list[int], length: int) -> bool:
        """Compute at most one chunk. Return True if the rest is short enough to go with the first drafting pass."""
        if length - state.length >= _STEP_TOKENS:
            end = min(length, state.length + self._runner.max_rows)
            self._run([Span(state, tokens[state.length : end], 0)])
        return length - state.length < _STEP_TOKENS

    def _run(self, spans: list[Span]) -> list[int]:
        """Run a pass, and return the likeliest token for each span that wants one."""
        rows = [logits[0] for logits in self._runner.run(spans) if len(logits)]
        best = [self._runner.xp.argmax(row[: self._target_width]) for row in rows]
        self._runner.wait(self._runner.launch(spans, best))
        return [int(token) for token in best]
