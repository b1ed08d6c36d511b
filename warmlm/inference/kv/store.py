"""Moves KV between the prefix cache and the states of running sequences."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from warmlm.cache.disk import DiskCache
from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.cache.rows import MemorySegment
from warmlm.cache.tree import shared_length
from warmlm.inference.kv.identity import Identity
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.transfer import Export, import_rows, import_snapshots
from warmlm.inference.kv.upgrade import Upgrade

# A copy starts behind the pass that is in flight. It is done once the pass after that has been waited for.
_POLLS_UNTIL_COPIED = 3
_MODEL_NAME_LENGTH = 200  # of the name's end, which each file's header holds


@dataclass(frozen=True)
class _Spare:
    """The buffers of the sequence that finished last. Its next turn takes them over, and copies nothing."""

    tokens: list[int]
    state: SequenceCache
    nbytes: int


@dataclass(frozen=True)
class _HitWithSpare(Hit):
    """A hit that has claimed the spare buffers, whose first `kept` positions are right already."""

    state: SequenceCache | None = None
    kept: int = 0


class KVStore:
    """One model's prefix cache, as its engine uses it."""

    def __init__(
        self,
        runner: KVSource,
        cache: PrefixCache,
        identity: Identity | None,
        model: str,
        queue_bytes: int | None = None,
        *,
        spare_in_budget: bool = True,
    ) -> None:
        """With no `identity` there is no disk cache. `queue_bytes` bounds what waits to be written.

        Without `spare_in_budget`, the spare buffers may take any memory that running sequences leave.
        """
        self.cache = cache
        self.cache.window = runner.layout.window
        self.budget = cache.memory.budget  # while running sequences leave that much
        self._runner = runner
        self._identity = identity
        self._model = model
        self._queue_bytes = queue_bytes
        self._spare_in_budget = spare_in_budget
        self._available = self.budget  # what running sequences leave
        self._spare: _Spare | None = None
        self._polls_left = 0
        self._upgrade: Upgrade | None = None

    @property
    def nbytes(self) -> int:
        return self.cache.memory.nbytes + self._spare_bytes

    def figures(self) -> dict[str, int]:
        figures = {"cache_memory": self.nbytes, "cache_memory_budget": self.cache.memory.budget + self._spare_bytes}
        disk = self.cache.disk
        if disk:
            figures |= {"cache_disk": disk.tree.nbytes, "cache_disk_budget": disk.tree.budget}
        return figures

    def fit(self, nbytes: int) -> None:
        """Evict down to `nbytes`, even the prefixes of running sequences, which have their own copies."""
        self._available = nbytes
        self._share_memory()

    def use_disk(self, root: Path, budget: int, conversations: int | None) -> None:
        self._close_disk().result()
        if budget and self._identity:
            digest = self._identity.digest
            name = self._model[-_MODEL_NAME_LENGTH:]
            checkpoint = self._identity.checkpoint
            self.cache.disk = DiskCache(root, budget, digest, name, conversations, self._queue_bytes, checkpoint)

    def find(self, tokens: list[int], on_read: Callable[[], None]) -> Hit:
        """Look a prompt up. Its last token is always computed, for its logits."""
        if self._upgrade:
            self._upgrade.pause()
        wanted = tokens[:-1]
        spare = self._spare
        shared = shared_length(spare.tokens, wanted) if spare else 0
        if spare and 2 * shared < len(spare.tokens):
            shared = 0  # another conversation leaves the spare for the next turn of its own
        hit = self.cache.find(wanted, on_read, have=shared, whole=bool(spare and shared == len(spare.tokens)))
        kept = min(shared, hit.length)
        if not (spare and kept):
            return hit
        self._spare = None
        self._share_memory()
        return _HitWithSpare(hit.length, hit.from_memory, hit.differs_at, hit.sources, hit.snapshots, spare.state, kept)

    def resume(self, tokens: list[int], hit: Hit) -> SequenceCache | None:
        """Return the state after a hit that is ready. None means that a file was bad: call `find` again."""
        parts = hit.parts()
        if parts is None:
            return None
        if isinstance(hit, _HitWithSpare) and hit.state:
            state = hit.state
            state.move_to(hit.kept)
        else:
            state = self._runner.new_state()
        snapshots = [(position, MemorySegment(parts.pop(), since)) for position, since in reversed(hit.snapshots)]
        import_rows(state, parts, room=len(tokens))
        if snapshots:
            import_snapshots(state, snapshots[::-1])
        return state

    def keep(self, tokens: list[int], state: SequenceCache, *, snapshot: bool = False, wait: bool = True) -> None:
        """Cache what `state` has computed of `tokens`. Without `wait`, a GPU copies it while decoding goes on.

        A caller that does not wait must call `poll` at each step, and `cache.catch_up` when it is idle.
        """
        if not (state.layout.known and state.length):
            return
        computed = tokens[: state.length]
        with self._exporting(state, wait=wait) as export:
            self.cache.keep(computed, export.rows)
            if snapshot and state.layout.needs_snapshots:
                self.cache.keep_snapshot(computed, export.snapshot)

    def save_to_disk(self, tokens: list[int], state: SequenceCache) -> None:
        """Write out a running sequence's progress, without a second copy in memory. `poll` must follow."""
        if self.cache.disk and state.layout.known:
            with self._exporting(state, wait=False) as export:
                self.cache.keep_on_disk(tokens[: state.length], export.rows)

    def poll(self) -> None:
        """Note that a step has passed, and collect the copies that the device must have finished by now."""
        if self._polls_left == 1:
            self.cache.settle()
        self._polls_left = max(0, self._polls_left - 1)

    def release(self, tokens: list[int], state: SequenceCache, *, wait: bool = True) -> None:
        """Cache a sequence that has ended or is preempted, and keep its buffers for its next turn."""
        self._spare = None
        self._share_memory()
        self.keep(tokens, state, snapshot=True, wait=wait)
        if not (state.layout.known and state.length):
            return
        if state.is_stacked:
            state.unstack()
            mx.async_eval(state.arrays())  # or the copy, never computed, would keep the whole stack alive
        self._spare = _Spare(tokens[: state.length], state, state.nbytes)
        self._share_memory()

    def discard(self, state: SequenceCache) -> None:
        """Let go of a state that is not worth keeping."""

    def recompute_outdated(self, max_tokens: int, wake: Callable[[], None]) -> bool:
        """Do a step of recomputing the conversations that an earlier release stored. Call it only while idle.

        Return False if there is nothing to do. If that is only a wait for the disk, `wake` is called at its end.
        """
        if not self.cache.disk:
            return False
        self._upgrade = self._upgrade or Upgrade(self._runner, self, self.cache.disk, max_tokens, wake)
        return self._upgrade.step()

    def close(self) -> Future[None]:
        """Return at once, with a future that is done when the disk has everything."""
        self._spare = None
        return self._close_disk()

    @contextmanager
    def _exporting(self, state: SequenceCache, *, wait: bool) -> Iterator[Export]:
        export = Export(state)
        with self.cache.filled_later(export.finish):
            yield export
            export.start()
        if wait or not self._runner.lazy:
            self.cache.settle()
        else:
            self._polls_left = self._polls_left or _POLLS_UNTIL_COPIED

    def _close_disk(self) -> Future[None]:
        if self._upgrade:
            self._upgrade.pause()
        self._upgrade = None
        return self.cache.close()

    @property
    def _spare_bytes(self) -> int:
        spare = self._spare  # another thread may ask
        return spare.nbytes if spare else 0

    def _share_memory(self) -> None:
        """Divide the memory between the spare buffers and the cache. Other conversations give way to the spare."""
        memory = self.cache.memory
        limit = min(self.budget, self._available) if self._spare_in_budget else self._available
        if self._spare and self._spare.nbytes + memory.nbytes > limit:
            paths = [self._spare.tokens, *self.cache.held()]
            needed = {node for tokens in paths for node in memory.match(tokens).nodes}
            needed.update(memory.match(self._spare.tokens).snapshots()[-1:])
            if self._spare.nbytes + sum(node.segment.nbytes for node in needed) > limit:
                self._spare = None
        before = memory.budget
        memory.budget = min(self.budget, limit - self._spare_bytes)
        if memory.budget < before:
            memory.make_room(0, self.cache.held())
            memory.make_room(0, ())
        self._runner.free_bytes = (self._available - memory.budget - self._spare_bytes) // 2
