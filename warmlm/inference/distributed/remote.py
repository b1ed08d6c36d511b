"""A runner, states and a store whose weights and KV are in the ranks. The engine can't tell them from its own."""

from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.cache.rows import Rows, allocate, memory_cost
from warmlm.inference.distributed.group import Group
from warmlm.inference.distributed.link import Message
from warmlm.inference.kv.state import Layout, Mark, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import Runner

_numbers = count()


class RemoteState(SequenceCache):
    def __init__(self, group: Group, layout: Layout) -> None:
        self._group, self.number, self.layout = group, next(_numbers), layout
        self.length = self.longest = 0
        self.layers = []

    def mark(self) -> Mark:
        return Mark(self.length, [])  # the ranks make their own before each pass

    def rewind(self, length: int, mark: Mark) -> None:
        if self.length > length:
            self.move_to(mark.length if self.layout.recurrent else length)
            self.tell("rewind", length=self.length)

    def rows(self, start: int, end: int) -> Rows:
        return allocate(end - start, 0)

    def snapshot(self) -> Rows:
        return allocate(1, 0)

    def tell(self, op: str, **details: Any) -> None:
        self._group.tell({"op": op, "state": self.number, **details})


class RemoteRunner(Runner):
    def __init__(self, group: Group, shares: list[Message]) -> None:
        self._group, self.lazy, self.xp = group, False, np
        self.width, self.max_rows = shares[0]["width"], min(share["max_rows"] for share in shares)
        recurrent, slides = (any(share[name] for share in shares) for name in ("recurrent", "slides"))
        self.layout = Layout((), recurrent, all(share["known"] for share in shares), slides)

    def new_state(self) -> RemoteState:
        return RemoteState(self._group, self.layout)

    def run(self, spans: list[Span]) -> list[Any]:
        listed = [(_remote(span.state).number, span.tokens, span.wanted) for span in spans]
        (reply,) = self._group.ask({"op": "forward", "spans": listed}, only_first=True)
        for span in spans:
            span.state.move_to(span.state.length + len(span.tokens))
        logits = reply["logits"].reshape(-1, self.width)
        return [logits[start:end] for start, end in pairwise(accumulate((span.wanted for span in spans), initial=0))]


class RemoteStore(KVStore):
    """Each rank has a cache of its own. Ours holds only tokens, as a hint of what theirs do."""

    def __init__(self, group: Group, runner: RemoteRunner, tokens: int, pool: int) -> None:
        hints = PrefixCache(memory_cost(min(tokens, 2**20), 0), None, 0, needs_snapshots=runner.layout.needs_snapshots)
        super().__init__(runner, hints, None, "")
        self._group, self._pool, self._fitted = group, pool, pool

    def figures(self) -> dict[str, int]:
        members = self._group.members
        return {name: sum(member.figures.get(name, 0) for member in members) for name in super().figures()}

    def fit(self, nbytes: int) -> None:
        if nbytes != self._fitted:
            self._fitted = nbytes
            self._group.tell({"op": "fit", "share": nbytes / self._pool})

    def find(self, tokens: list[int], on_read: object) -> Hit:
        """The longest start that all can resume from."""
        differs_at = self.cache.find(tokens[:-1], lambda: None).differs_at
        while len(lengths := {each["length"] for each in self._group.ask({"op": "find", "tokens": tokens})}) > 1:
            tokens = tokens[: min(lengths) + 1]
        return Hit(min(lengths), min(lengths), differs_at)

    def resume(self, tokens: list[int], hit: Hit) -> SequenceCache:
        state = _remote(self._runner.new_state())
        state.tell("resume", length=hit.length)
        state.move_to(hit.length)
        return state

    def keep(self, tokens: list[int], state: SequenceCache, *, snapshot: bool = False, wait: bool = True) -> None:
        super().keep(tokens, state, snapshot=snapshot)
        _remote(state).tell("keep", snapshot=snapshot)

    def release(self, tokens: list[int], state: SequenceCache, *, wait: bool = True) -> None:
        super().keep(tokens, state, snapshot=True)
        _remote(state).tell("release")

    def discard(self, state: SequenceCache) -> None:
        _remote(state).tell("discard")


def _remote(state: SequenceCache) -> RemoteState:
    assert isinstance(state, RemoteState)
    return state
