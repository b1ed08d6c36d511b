"""Drafts with a small model that has the target's tokenizer."""

import time
from typing import Any

from warmlm.cache.prefix_cache import Hit
from warmlm.inference.engines.decode.speculative.base import Draft, Drafter, Record
from warmlm.inference.job import Sequence
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import Runner

_LONGEST_DRAFT = 8
_STEP_TOKENS = 4  # a pass over more than this is catching up, and says nothing of a step's cost


class ModelDrafter(Drafter):
    """Its KV has a cache of its own, since it falls behind the target whenever drafting doesn't pay."""

    mode = "draft"

    def __init__(self, runner: Runner, store: KVStore, target_width: int, longest: int | None) -> None:
        self.runner, self.store, self._target_width = runner, store, target_width
        self.record = Record(_LONGEST_DRAFT if longest is None else longest)

    def open(self, sequence: Sequence) -> "ModelDraft":
        return ModelDraft(self, sequence)

    def fit_cache(self, nbytes: int) -> int:
        self.store.fit(nbytes)
        return self.store.cache.memory.budget

    def seconds(self, length: int) -> float:
        return length * self.record.pass_seconds

    def propose(self, asks: dict[Any, int]) -> dict[Draft, list[int]]:
        proposed: dict[Any, list[int]] = {draft: [] for draft in asks if draft.catch_up(len(draft.tokens) - 1)}
        for index in range(max(asks.values())):
            if not (active := [draft for draft in proposed if index < asks[draft]]):
                break
            spans = [
                Span(draft.state, proposed[draft][-1:] or draft.tokens[draft.state.length :], 1) for draft in active
            ]
            started = time.perf_counter()
            for draft, token in zip(active, self.run(spans), strict=True):
                proposed[draft].append(token)
                if not index:
                    draft.mark = draft.state.mark()
                    draft.state.reserve(asks[draft])  # so that no window slides past the mark
            self.record.observe_pass(time.perf_counter() - started)
        return proposed

    def run(self, spans: list[Span]) -> list[int]:
        logits = [each for each in self.runner.run(spans) if len(each)]
        best = [self.runner.xp.argmax(each[0, : self._target_width]) for each in logits]
        self.runner.wait(self.runner.launch(spans, best))
        return [token.item() for token in best]

    def close(self) -> None:
        self.store.close()


class ModelDraft(Draft):
    def __init__(self, drafter: ModelDrafter, sequence: Sequence) -> None:
        self._drafter, self._sequence, self.tokens = drafter, sequence, sequence.tokens
        self._hit = drafter.store.find(self.tokens, lambda: None)
        self.state: SequenceCache | None = None
        self.mark: Mark | None = None

    def chances(self) -> list[float]:
        return self._drafter.record.chances() if self._resumed() else []

    def verified(self, drafted: int, accepted: int) -> None:
        self._drafter.record.verified(drafted, accepted)
        if self.state and self.mark:
            self.state.rewind(min(self.mark.length + accepted, len(self.tokens) - 1), self.mark)
        self.mark = None

    def follow_prefill(self) -> None:
        if self._drafter.record.in_use and self._resumed():
            self.catch_up(min(self._sequence.computed, len(self.tokens) - 1))

    def catch_up(self, length: int) -> bool:
        """Computes at most one chunk. True if the rest is short enough to go with the first drafting pass."""
        assert self.state
        if length - self.state.length >= _STEP_TOKENS:
            end = min(length, self.state.length + self._drafter.runner.max_rows)
            self._drafter.run([Span(self.state, self.tokens[self.state.length : end], 0)])
        return length - self.state.length < _STEP_TOKENS

    def close(self, *, keep: bool) -> None:
        if self.state and keep:
            self._drafter.store.release(self.tokens, self.state)

    def _resumed(self) -> bool:
        store = self._drafter.store
        if not self.state and self._hit.ready:
            self.state = store.resume(self.tokens, self._hit)
            self._hit = Hit() if self.state else store.find(self.tokens, lambda: None)
        return self.state is not None
