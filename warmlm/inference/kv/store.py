"""Moves KV between the prefix cache, where it rests, and the states of running sequences."""

from collections.abc import Callable
from pathlib import Path

from warmlm.cache.disk import DiskCache
from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.cache.tree import shared_length
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.runners.graph import Runner


class KVStore:
    def __init__(
        self, runner: Runner, cache: PrefixCache, identity: str | None, model: str, queue_bytes: int | None = None
    ) -> None:
        """With no identity, there is no disk cache. `queue_bytes` bounds what waits to be written."""
        self._queue_bytes = queue_bytes
        self.cache, self._runner, self._identity, self._model = cache, runner, identity, model
        # The last finished sequence's buffers, which save its next turn a copy. They count against the budget.
        self._spare: tuple[list[int], SequenceCache] | None = None
        self.budget = cache.memory.budget  # while running sequences leave that much

    @property
    def nbytes(self) -> int:
        spare = self._spare  # another thread may ask
        return self.cache.memory.nbytes + (spare[1].nbytes if spare else 0)

    def figures(self) -> dict[str, int]:
        disk = self.cache.disk
        on_disk = {"cache_disk": disk.tree.nbytes, "cache_disk_budget": disk.tree.budget} if disk else {}
        return {"cache_memory": self.nbytes, "cache_memory_budget": self.cache.memory.budget, **on_disk}

    def fit(self, nbytes: int) -> None:
        """Evicts down to that, even the prefixes of running sequences, which have their own copies."""
        memory = self.cache.memory
        before, memory.budget = memory.budget, min(self.budget, nbytes)
        if memory.budget < before:
            self._fit_spare()
            memory.make_room(0, self.cache.held())
            memory.make_room(0, ())

    def use_disk(self, root: Path, budget: int, conversations: int | None) -> None:
        self.cache.close()
        self.cache.disk = (
            DiskCache(root, budget, self._identity, self._model[-200:], conversations, self._queue_bytes)
            if budget and self._identity
            else None
        )

    def find(self, tokens: list[int], on_read: Callable[[], None]) -> Hit:
        """The last token is always computed, for its logits."""
        return self.cache.find(tokens[:-1], on_read)

    def resume(self, tokens: list[int], hit: Hit) -> SequenceCache | None:
        """The state after the hit, which must be ready. None if a file was bad: `find` again."""
        if (parts := hit.parts()) is None:
            return None
        spare, self._spare = self._spare, None
        kept = min(hit.length, shared_length(spare[0], tokens)) if spare else 0
        state = spare[1] if spare and kept else self._runner.new_state()
        snapshot = parts.pop() if hit.has_snapshot else None
        state.restore(kept, parts, snapshot, room=len(tokens))
        return state

    def keep(self, tokens: list[int], state: SequenceCache, *, snapshot: bool = False) -> None:
        """Caches what `state` has computed of `tokens`."""
        if not (state.layout.known and state.length):
            return
        self.cache.keep(tokens[: state.length], state.rows)
        if snapshot and state.layout.needs_snapshots:
            self.cache.keep_snapshot(tokens[: state.length], state.snapshot)
        self._fit_spare()

    def release(self, tokens: list[int], state: SequenceCache) -> None:
        self.keep(tokens, state, snapshot=True)
        if state.layout.known:
            self._spare = (tokens[: state.length], state)
            self._fit_spare()

    def discard(self, state: SequenceCache) -> None:
        """For one that is not worth keeping."""

    def close(self) -> None:
        self._spare = None
        self.cache.close()

    def _fit_spare(self) -> None:
        if self.nbytes > self.cache.memory.budget:
            self._spare = None
