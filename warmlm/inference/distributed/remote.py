"""Stand-ins for a runner, a KV cache and a prefix cache that are in the ranks. The engine uses them as its own."""

from collections.abc import Callable
from itertools import accumulate, count, pairwise

from warmlm.cache.prefix_cache import Hit
from warmlm.cache.rows import memory_cost
from warmlm.inference.distributed.group import RankGroup
from warmlm.inference.kv.state import Layout, Mark, SequenceCache
from warmlm.inference.kv.store import KVStore, MemoryLimits
from warmlm.inference.runners.base import Array, Runner, RunnerKind, Span
from warmlm.jsonl import Message

_MOST_HINTED_TOKENS = 2**20
_numbers = count()


class RemoteState(SequenceCache):
    """A sequence's KV cache. It has no layers here, only a length and the number that the ranks know it by."""

    def __init__(self, group: RankGroup, layout: Layout) -> None:
        super().__init__(None, layout)
        self.number = next(_numbers)
        self._group = group

    def mark(self) -> Mark:
        self.tell("mark")
        return super().mark()

    def rewind(self, length: int, mark: Mark) -> None:
        """Every rank can take a recurrent layer back to the mark, but not every rank to a point after it."""
        if length < self.length:
            self.move_to(mark.length if self.layout.recurrent else length)
        self.tell("rewind", length=self.length)

    def tell(self, op: str, **details: object) -> None:
        self._group.tell({"op": op, "number": self.number, **details})


class RemoteRunner(Runner):
    kind: RunnerKind = "remote"

    def __init__(self, group: RankGroup, shards: list[Message]) -> None:
        """`shards` are the ranks' descriptions of themselves."""
        self._group = group
        self.width = shards[0]["width"]
        self.max_rows = min(shard["max_rows"] for shard in shards)
        self.layout = Layout(
            recurrent=any(shard["recurrent"] for shard in shards),
            known=all(shard["known"] for shard in shards),
            slides=any(shard["slides"] for shard in shards),
        )

    def new_state(self) -> RemoteState:
        return RemoteState(self._group, self.layout)

    def run(self, spans: list[Span]) -> list[Array]:
        listed = [(_remote(span.state).number, span.tokens, span.wanted) for span in spans]
        (reply,) = self._group.ask({"op": "forward", "spans": listed}, only_first=True)
        for span in spans:
            span.state.move_to(span.state.length + len(span.tokens))
        logits = reply["logits"].reshape(-1, self.width)
        ends = accumulate((span.wanted for span in spans), initial=0)
        return [logits[start:end] for start, end in pairwise(ends)]


class RemoteStore(KVStore):
    """Each rank has a prefix cache of its own. This one holds only tokens, as a hint of what theirs hold."""

    def __init__(self, group: RankGroup, runner: RemoteRunner, tokens: int, pool: int) -> None:
        budget = memory_cost(min(tokens, _MOST_HINTED_TOKENS), 0)
        super().__init__(runner, MemoryLimits(budget))
        self._group = group
        self._pool = pool
        self._fitted = pool

    def figures(self) -> dict[str, int]:
        return {name: sum(rank.figures.get(name, 0) for rank in self._group.ranks) for name in super().figures()}

    def fit(self, nbytes: int) -> None:
        if nbytes != self._fitted:
            self._fitted = nbytes
            self._group.tell({"op": "fit", "fraction": nbytes / self._pool})

    def find(self, tokens: list[int], on_read: Callable[[], None]) -> Hit:
        """Return the longest prefix that every rank can resume from."""
        differs_at = self.cache.find(tokens[:-1], on_read).differs_at
        while True:
            lengths = {reply["length"] for reply in self._group.ask({"op": "find", "tokens": tokens})}
            shortest = min(lengths)
            if len(lengths) == 1:
                return Hit(shortest, shortest, differs_at)
            tokens = tokens[: shortest + 1]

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
