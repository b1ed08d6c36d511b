"""Moves KV between the prefix cache and running sequences, and divides the memory that those leave free."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from warmlm.cache.disk import QUEUE_BYTES, DiskCache
from warmlm.cache.identity import Identity
from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.cache.rows import MemorySegment
from warmlm.cache.tree import shared_length
from warmlm.inference.kv.recompute import Recomputer, Task, recompute_predecessors
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.transfer import Export, import_rows, import_snapshots
from warmlm.migrations import kv_format_1

# A GPU queues a copy behind the pass that is in flight, so the copy has finished once the following pass has.
_POLLS_UNTIL_COPIED = 3


@dataclass(frozen=True)
class MemoryLimits:
    """The most that each of a store's parts may take, however much memory is free."""

    cache: int  # the radix tree
    cache_includes_spare: bool = True  # if not, the spare buffers may take any memory that is free
    write_queue: int = QUEUE_BYTES  # KV on its way to the disk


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
    """One model's prefix cache, as its engine uses it. With no `identity` it has no disk cache."""

    def __init__(self, runner: KVSource, limits: MemoryLimits, identity: Identity | None = None) -> None:
        layout = runner.layout
        self.cache = PrefixCache(limits.cache, None, layout.row_bytes, needs_snapshots=layout.needs_snapshots)
        self.cache.window = layout.window
        self.limits = limits
        self._runner = runner
        self._identity = identity
        self._available = limits.cache  # the memory that `fit` last allowed
        self._spare: _Spare | None = None
        self._polls_left = 0
        self._recomputer: Recomputer | None = None

    @property
    def nbytes(self) -> int:
        """The memory that `fit` can free."""
        return self.cache.memory.nbytes + self._spare_bytes

    def figures(self) -> dict[str, int]:
        """Return the figures for /metrics. Those of the disk cover all models."""
        figures = {"cache_memory": self.nbytes, "cache_memory_budget": self.cache.memory.budget + self._spare_bytes}
        disk = self.cache.disk
        if disk:
            figures |= {"cache_disk": disk.quota.nbytes, "cache_disk_budget": disk.tree.budget}
        return figures

    def pin(self, running: Callable[[], list[list[int]]]) -> None:
        """`running` gives the tokens of the running sequences, whose prefixes are then the last to be evicted."""
        self.cache.pinned = running

    def fit(self, nbytes: int) -> None:
        """Evict down to `nbytes`, and stay within that until the next call."""
        self._available = nbytes
        self._divide_memory()

    def use_disk(self, root: Path, budget: int, max_conversations: int | None) -> None:
        """Open the disk cache, or change its folder or limits. A `budget` of 0 closes it."""
        disk = self.cache.disk
        if disk and budget and disk.root == root:
            disk.set_limits(budget, max_conversations)
            return
        self._close_disk()
        if budget and self._identity:
            self.cache.disk = DiskCache(root, self._identity, budget, max_conversations, self.limits.write_queue)

    def find(self, tokens: list[int], on_read: Callable[[], None]) -> Hit:
        """Look a prompt up. Its last token is always computed, for its logits."""
        if self._recomputer:
            self._recomputer.pause()
        wanted = tokens[:-1]
        spare = self._spare
        shared = shared_length(spare.tokens, wanted) if spare else 0
        if spare and 2 * shared < len(spare.tokens):
            shared = 0  # the buffers are saved for their own conversation's next turn
        hit = self.cache.find(wanted, on_read, have=shared, whole=bool(spare and shared == len(spare.tokens)))
        kept = min(shared, hit.length)
        if not (spare and kept):
            return hit
        self._set_spare(None)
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
        self._set_spare(None)
        self.keep(tokens, state, snapshot=True, wait=wait)
        if not (state.layout.known and state.length):
            return
        if state.is_stacked:
            state.unstack()
            mx.async_eval(state.arrays())  # a lazy copy would keep the whole batch's buffer alive
        self._set_spare(_Spare(tokens[: state.length], state, state.nbytes))

    def discard(self, state: SequenceCache) -> None:
        """Free a state without caching it. Only a store in other processes has anything to do."""

    def recompute_outdated(self, max_tokens: int, wake: Callable[[], None]) -> bool:
        """Do a step of recomputing the conversations that were stored with other arithmetic. Call it only while idle.

        Return False if there is nothing to do. If that is only a wait for the disk, `wake` is called at its end.
        A conversation that fails is logged and skipped.
        """
        if not self.cache.disk:
            return False
        if not self._recomputer:
            tasks: list[Task] = [recompute_predecessors, kv_format_1.migrate]
            self._recomputer = Recomputer(self._runner, self, self.cache.disk, max_tokens, wake, tasks)
        return self._recomputer.step()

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
        if self._recomputer:
            self._recomputer.close()
        self._recomputer = None
        return self.cache.close()

    @property
    def _spare_bytes(self) -> int:
        spare = self._spare  # another thread may ask
        return spare.nbytes if spare else 0

    def _set_spare(self, spare: _Spare | None) -> None:
        self._spare = spare
        self._divide_memory()

    def _divide_memory(self) -> None:
        """Give the available memory to the spare buffers, then to the radix tree, and then to a batch's padding."""
        tree = self.cache.memory
        room = min(self.limits.cache, self._available) if self.limits.cache_includes_spare else self._available
        if self._spare and not self._fits(self._spare, room):
            self._spare = None

        budget = min(self.limits.cache, room - self._spare_bytes)
        shrinks = budget < tree.budget
        tree.budget = budget
        if shrinks:
            tree.make_room(0, self.cache.pinned())
            tree.make_room(0, ())  # even pinned prefixes, since running sequences have their own copies

        unused = self._available - self._spare_bytes - budget
        self._runner.free_bytes = unused // 2  # the other half is a margin, which also covers the write queue

    def _fits(self, spare: _Spare, room: int) -> bool:
        """Return whether the buffers fit beside their own cached conversation and the pinned ones."""
        tree = self.cache.memory
        if spare.nbytes + tree.nbytes <= room:
            return True
        needed = {node for tokens in [spare.tokens, *self.cache.pinned()] for node in tree.match(tokens).nodes}
        needed.update(tree.match(spare.tokens).snapshots()[-1:])
        return spare.nbytes + sum(node.segment.nbytes for node in needed) <= room
