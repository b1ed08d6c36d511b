"""Memory and disk as one cache: finds the longest prefix that can be resumed, and keeps new work."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from warmlm.cache.disk import DiskCache
from warmlm.cache.rows import MemorySegment, Rows, memory_cost
from warmlm.cache.tree import SNAPSHOT, Match, Node, RadixTree

# A segment is read, checked and copied whole, so it is kept small.
_SEGMENT_BYTES = 8 * 2**20
_SEGMENT_TOKENS = range(16, 257)
_RECENT_SNAPSHOTS = 6  # kept on a path, beside its first and those where it forks
_DROPPED_PATHS = 64  # remembered, to be written once the disk has caught up

ReadRows = Callable[[int, int], Rows]


@dataclass(frozen=True)
class Hit:
    length: int = 0  # tokens that need no computing
    from_memory: int = 0
    differs_at: int | None = None  # where the prompt leaves something longer that is held
    rows: list[Rows] = field(default_factory=list)
    reads: list[Future[Rows | None]] = field(default_factory=list)  # what follows `rows`
    has_snapshot: bool = False  # as the last part

    @property
    def ready(self) -> bool:
        return all(read.done() for read in self.reads)

    def parts(self) -> list[Rows] | None:
        """Once ready, and once only: the hit lets go of them. None if a file was bad: look the prompt up again."""
        read = [rows for future in self.reads if (rows := future.result()) is not None]
        parts = self.rows + read if len(read) == len(self.reads) else None
        self.rows.clear()
        self.reads.clear()
        return parts


class PrefixCache:
    """Used by one thread. `held` gives the tokens of running requests, whose prefixes are never evicted."""

    def __init__(self, budget: int, disk: DiskCache | None, row_bytes: int, *, needs_snapshots: bool) -> None:
        self.memory: RadixTree[MemorySegment] = RadixTree(budget)
        self.disk = disk
        self.held: Callable[[], list[list[int]]] = list
        self._row_bytes, self._needs_snapshots = row_bytes, needs_snapshots
        self._segment_tokens = max(_SEGMENT_TOKENS[0], min(_SEGMENT_TOKENS[-1], _SEGMENT_BYTES // max(row_bytes, 1)))
        self._dropped: deque[list[int]] = deque(maxlen=_DROPPED_PATHS)

    @property
    def roots(self) -> list[Mapping[int, Node[Any]]]:
        return [tree.roots for tree in self._trees()]

    def can_hold(self, count: int) -> bool:
        return any(memory_cost(count, self._row_bytes) <= tree.budget for tree in self._trees())

    def resumable(self, tokens: list[int]) -> int:
        return max(self._reach(tree.match(tokens)) for tree in self._trees())

    def find(self, tokens: list[int], on_read: Callable[[], None]) -> Hit:
        """`on_read` is called from another thread as each of the hit's reads ends."""
        matches = [tree.match(tokens) for tree in self._trees()]
        furthest, length = max(matches, key=lambda match: match.length), max(map(self._reach, matches))
        differs_at = furthest.length if furthest.diverged and furthest.length < len(tokens) else None
        path = [*tokens[:length], SNAPSHOT] if self._needs_snapshots and length else tokens[:length]
        near = self.memory.match(path)
        self.memory.touch(near.nodes[-1] if near.nodes else None)
        rows = [node.segment.rows[: near.length - node.start] for node in near.nodes]
        reads = []
        if self.disk and (far := self.disk.tree.match(path)).nodes:
            self.disk.touch(far.nodes[-1])
            for node in far.nodes:
                if (start := max(node.start, near.length)) < (end := min(node.end, far.length)):
                    reads.append(self.disk.read(node, start, end, on_read))
        return Hit(length, min(near.length, length), differs_at, rows, reads, len(path) > length)

    def keep(self, tokens: list[int], read_rows: ReadRows) -> None:
        """Holds as much of `tokens` as fits. `read_rows` is asked only for what is not held yet."""
        match = self.memory.match(tokens)
        node, held = self.memory.tip(match) if match.length < len(tokens) else None, [tokens, *self.held()]
        for start, end in self._segments(match.length, len(tokens)):
            cost = memory_cost(end - start, self._row_bytes)
            if cost > self.memory.budget or self.memory.make_room(cost, held) < cost:
                break
            node = self.memory.add(node, tokens[start:end], MemorySegment(read_rows(start, end)))
        self.memory.touch(node or (match.nodes[-1] if match.nodes else None))
        self.memory.make_room(0, held)  # a split costs a node
        self._write(tokens, read_rows)

    def keep_snapshot(self, tokens: list[int], take: Callable[[], Rows]) -> None:
        """Call after `keep` with the same tokens."""
        path = [*tokens, SNAPSHOT]
        if not (lacking := [tree for tree in self._trees() if tree.match(path).length == len(tokens)]):
            return
        for tree in lacking:
            self._thin_snapshots(tree, tokens)
        snapshot = MemorySegment(take())
        if self.memory in lacking and snapshot.nbytes <= self.memory.budget:
            node = self.memory.tip(self.memory.match(tokens))
            if self.memory.make_room(snapshot.nbytes, [tokens, *self.held()]) >= snapshot.nbytes:
                self.memory.touch(self.memory.add(node, [SNAPSHOT], snapshot))
        self._write(path, lambda start, end: snapshot.rows if start == len(tokens) else None)

    def catch_up(self) -> bool:
        """Writes from memory what the disk's queue dropped, as far as it has room. True if more is to come."""
        for _ in range(len(self._dropped)):
            self._write(self._dropped.popleft(), lambda start, end: None)
        return bool(self._dropped and self.disk and not self.disk.failing)

    def close(self) -> None:
        if self.disk:
            self.disk.flush()
            while self.catch_up():
                self.disk.flush()
            self.disk.close()
        self.disk = None
        self._dropped.clear()

    def _trees(self) -> list[RadixTree[Any]]:
        if not self.disk:
            return [self.memory]
        self.disk.forget_lost()
        return [self.memory, self.disk.tree]

    def _reach(self, match: Match[Any]) -> int:
        return max((node.start for node in match.snapshots()), default=0) if self._needs_snapshots else match.length

    def _segments(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return pairwise([*range(start, end, self._segment_tokens), end])

    def _write(self, path: list[int], read_rows: Callable[[int, int], Rows | None]) -> None:
        """Sends the disk what it lacks of `path`: from memory where that has it, and else from `read_rows`."""
        if not self.disk or (start := self.disk.tree.match(path).length) == len(path):
            return

        def parts() -> Iterator[Rows]:
            near = self.memory.match(path)
            for node in near.nodes:
                if start < min(node.end, near.length):
                    yield node.segment.rows[max(0, start - node.start) : near.length - node.start]
            for first, end in self._segments(max(start, near.length), len(path)):
                if (rows := read_rows(first, end)) is None:
                    return
                yield rows

        if not self.disk.write(path, start, parts(), self.held()):
            self._dropped.append(path)

    def _thin_snapshots(self, tree: RadixTree[Any], tokens: list[int]) -> None:
        """Makes way for a new snapshot after `tokens`. One that a branch resumes from stays."""
        match = tree.match(tokens)
        forks = {node.end for node in match.nodes if len(node.children.keys() - {SNAPSHOT}) > 1}
        snapshots = match.snapshots()
        for old, following in pairwise(snapshots[1 : max(0, len(snapshots) - _RECENT_SNAPSHOTS + 2)]):
            if not any(old.start <= fork < following.start for fork in forks):
                tree.remove(old)
