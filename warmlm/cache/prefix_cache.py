"""Memory and disk as one prefix cache: it finds the longest prefix that can be resumed, and stores new work."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from warmlm.cache.disk import DiskCache
from warmlm.cache.rows import MemorySegment, Rows, memory_cost
from warmlm.cache.snapshots import Snapshots
from warmlm.cache.tree import SNAPSHOT, Node, RadixTree

# A segment is read, checked and copied whole, so it is kept small.
_SEGMENT_BYTES = 8 * 2**20
_SEGMENT_TOKENS = range(16, 257)
_DROPPED_PATHS = 64  # remembered, to be written once the disk has caught up

ReadRows = Callable[[int, int], Rows]
Source = Rows | Future[Rows | None]
Tree = RadixTree[Any]  # of memory's segments or of the disk's


@dataclass(frozen=True)
class Hit:
    """What the cache has for a prompt."""

    length: int = 0  # tokens that need no computing
    from_memory: int = 0
    differs_at: int | None = None  # where the prompt diverges from a longer cached sequence
    sources: list[Source] = field(default_factory=list)  # the rows in order, and then the snapshots
    snapshots: tuple[tuple[int, int], ...] = ()  # each one's position, and the position that it builds on

    @property
    def reads(self) -> list[Future[Rows | None]]:
        return [source for source in self.sources if isinstance(source, Future)]

    @property
    def ready(self) -> bool:
        return all(read.done() for read in self.reads)

    def parts(self) -> list[Rows] | None:
        """Hand over the sources' contents, once the hit is ready. None means a bad file: look the prompt up again."""
        contents = [source.result() if isinstance(source, Future) else source for source in self.sources]
        self.sources.clear()
        parts = [rows for rows in contents if rows is not None]
        return parts if len(parts) == len(contents) else None


class PrefixCache:
    """One thread uses it. `pinned` gives the tokens of running sequences, whose prefixes it does not evict."""

    def __init__(self, budget: int, disk: DiskCache | None, row_bytes: int, *, needs_snapshots: bool) -> None:
        self.memory: RadixTree[MemorySegment] = RadixTree(budget)
        self.disk = disk
        self.pinned: Callable[[], list[list[int]]] = list
        self.window = 0  # the model's widest sliding window; snapshots that are closer than this share their rows
        self._row_bytes = row_bytes
        self._needs_snapshots = needs_snapshots
        self._segment_tokens = max(_SEGMENT_TOKENS[0], min(_SEGMENT_TOKENS[-1], _SEGMENT_BYTES // max(row_bytes, 1)))
        self._dropped: deque[list[int]] = deque(maxlen=_DROPPED_PATHS)
        self._fills: deque[Callable[[], None]] = deque()
        self._flushed: Future[None] = Future()  # of the disk caches that have been closed
        self._flushed.set_result(None)

    @property
    def roots(self) -> list[Mapping[int, Node[Any]]]:
        return [tree.roots for tree in self._trees()]

    def can_hold(self, count: int) -> bool:
        return any(memory_cost(count, self._row_bytes) <= tree.budget for tree in self._trees())

    def resumable(self, tokens: list[int]) -> int:
        """Return the length of the longest prefix of `tokens` that needs no computing."""
        if self._needs_snapshots:
            return self._snapshots(tokens).latest
        return max(tree.match(tokens).length for tree in self._trees())

    def find(self, tokens: list[int], on_read: Callable[[], None], *, have: int = 0, whole: bool = False) -> Hit:
        """Look `tokens` up. `on_read` is called from another thread as each of the hit's reads ends.

        The caller may `have` the rows of the first tokens already, which the hit then leaves out. If it has
        the `whole` state after them, that counts as a snapshot.
        """
        self.settle()
        furthest = max((tree.match(tokens) for tree in self._trees()), key=lambda match: match.length)
        differs_at = furthest.length if furthest.diverged and furthest.length < len(tokens) else None
        snapshots = self._snapshots(tokens)
        cached = snapshots.latest if self._needs_snapshots else furthest.length
        resumes_own = have >= cached and (whole or not self._needs_snapshots)
        length = have if resumes_own else cached
        sources, in_memory = self._rows(tokens[:length], have, on_read)
        chain = snapshots.chain(length) if self._needs_snapshots and length and not resumes_own else []
        sources += [self._snapshot(tokens[:position], on_read) for position in chain]
        bases = tuple((position, snapshots.bases[position]) for position in chain)
        return Hit(length, min(max(in_memory, have), length), differs_at, sources, bases)

    def keep(self, tokens: list[int], read_rows: ReadRows) -> None:
        """Store as much of `tokens` as fits. `read_rows` is asked only for what is not stored yet."""
        match = self.memory.match(tokens)
        node = match.nodes[-1] if match.nodes else None
        if match.length < len(tokens):
            node = self._tip(tokens)
        pinned = [tokens, *self.pinned()]
        for start, end in self._segments(match.length, len(tokens)):
            if not self._make_room(memory_cost(end - start, self._row_bytes), pinned):
                break
            node = self.memory.add(node, tokens[start:end], MemorySegment(read_rows(start, end)))
        self.memory.touch(node)
        self.memory.make_room(0, pinned)  # a split costs a node
        self.keep_on_disk(tokens, read_rows)

    def keep_on_disk(self, tokens: list[int], read_rows: ReadRows) -> None:
        self._write(tokens, lambda start, end: MemorySegment(read_rows(start, end)))

    def keep_snapshot(self, tokens: list[int], take: Callable[[int], Rows]) -> None:
        """Store a snapshot after `keep` has stored `tokens`. `take` gets the position that it may build on, or 0."""
        path = [*tokens, SNAPSHOT]
        snapshots = self._snapshots(tokens)
        is_usable = snapshots.latest == len(tokens)
        if not is_usable:
            self._remove_snapshot(tokens)  # if there is one, its base has been evicted
        lacking = [tree for tree in self._trees() if tree.match(path).length == len(tokens)]
        if not lacking:
            return
        since = snapshots.bases[len(tokens)] if is_usable else snapshots.base_for(len(tokens))
        needed = Snapshots({**snapshots.bases, len(tokens): since}, self.window).chain(len(tokens))[:-1]
        for tree in lacking:
            self._thin_snapshots(tree, tokens, needed)
        for position in needed:
            self._renew([*tokens[:position], SNAPSHOT])
        snapshot = MemorySegment(take(since), since)
        if self.memory in lacking and snapshot.nbytes <= self.memory.budget:
            node = self._tip(tokens)
            if self._make_room(snapshot.nbytes, [tokens, *self.pinned()]):
                self.memory.touch(self.memory.add(node, [SNAPSHOT], snapshot))
        self._write(path, lambda start, end: snapshot if start == len(tokens) else None)

    @contextmanager
    def filled_later(self, fill: Callable[[], None]) -> Iterator[None]:
        """Let the rows that are stored in this block be empty. `fill` is called before anything reads them."""
        if self.disk:
            self.disk.pause()
        try:
            yield
        finally:
            self._fills.append(fill)

    def settle(self) -> None:
        """Fill the rows that are still empty, and start writing them."""
        self._fill()
        if self.disk:
            self.disk.resume()

    def catch_up(self) -> bool:
        """Write from memory what the disk's queue dropped, as far as it has room. Return True if more is to come."""
        self.settle()
        for _ in range(len(self._dropped)):
            self._write(self._dropped.popleft())
        return bool(self._dropped and self.disk and not self.disk.failing)

    def close(self) -> Future[None]:
        """Stop using the disk. Return at once, with a future that is done when everything is written."""
        self.settle()
        if self.disk:
            self.disk.queue_bytes = sys.maxsize  # what is left to write is in memory already
            self.catch_up()
            self._flushed = self.disk.close(after=self._flushed)
        self.disk = None
        self._dropped.clear()
        return self._flushed

    def _trees(self) -> list[Tree]:
        if not self.disk:
            return [self.memory]
        self.disk.forget_lost()
        return [self.memory, self.disk.tree]

    def _snapshots(self, tokens: list[int]) -> Snapshots:
        """Return the snapshots on the path of `tokens`. Where both trees have one, the one in memory counts."""
        nodes = [node for tree in reversed(self._trees()) for node in tree.match(tokens).snapshots()]
        return Snapshots({node.start: node.segment.since for node in nodes}, self.window)

    def _rows(self, tokens: list[int], first: int, on_read: Callable[[], None]) -> tuple[list[Source], int]:
        """Return the sources of the rows from `first` on, and how many of the tokens are in memory."""
        near = self.memory.match(tokens)
        self.memory.touch(near.nodes[-1] if near.nodes else None)
        sources: list[Source] = [*self._in_memory(tokens, first)]
        far = self.disk.tree.match(tokens).nodes if self.disk else []
        if self.disk and far:
            self.disk.touch(far[-1])
            for node in far:
                start = max(node.start, near.length, first)
                end = min(node.end, len(tokens))
                if start < end:
                    sources.append(self.disk.read(node, start, end, on_read))
        return sources, near.length

    def _snapshot(self, tokens: list[int], on_read: Callable[[], None]) -> Source:
        (source,), _ = self._rows([*tokens, SNAPSHOT], len(tokens), on_read)
        return source

    def _in_memory(self, path: list[int], first: int) -> Iterator[Rows]:
        match = self.memory.match(path)
        for node in match.nodes:
            if first < min(node.end, match.length):
                yield node.segment.rows[max(0, first - node.start) : match.length - node.start]

    def _tip(self, tokens: list[int]) -> Node[MemorySegment] | None:
        match = self.memory.match(tokens)
        if self._fills and match.nodes and match.length < match.nodes[-1].end:
            self._fill()  # a split copies the node's rows
        return self.memory.tip(match)

    def _fill(self) -> None:
        try:
            while self._fills:
                self._fills.popleft()()
        except BaseException:
            # Empty rows must never be served, and the trees don't know which they are.
            self._fills.clear()
            for node in list(self.memory.roots.values()):
                self.memory.remove(node)
            if self.disk:
                self.disk.resume(filled=False)
            raise

    def _make_room(self, nbytes: int, pinned: list[list[int]]) -> bool:
        return nbytes <= self.memory.budget and self.memory.make_room(nbytes, pinned) >= nbytes

    def _segments(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return pairwise([*range(start, end, self._segment_tokens), end])

    def _write(self, path: list[int], read: Callable[[int, int], MemorySegment | None] = lambda *_: None) -> None:
        """Mark `path` as used on disk, and write the rest of it: from memory if possible, or else from `read`."""
        if not self.disk:
            return
        self.disk.forget_lost()
        first = self.disk.tree.match(path).length

        def parts() -> Iterator[MemorySegment]:
            near = self.memory.match(path)
            is_snapshot = path[-1] == SNAPSHOT and first < near.length == len(path)
            yield from map(MemorySegment, self._in_memory(path[:-1] if is_snapshot else path, first))
            if is_snapshot:
                yield near.nodes[-1].segment
            for start, end in self._segments(max(first, near.length), len(path)):
                segment = read(start, end)
                if segment is None:
                    return
                yield segment

        if not self.disk.write(path, first, parts(), self.pinned()):
            self._dropped.append(path)

    def _renew(self, path: list[int]) -> None:
        """Mark the base of a new snapshot as used, so that it is not evicted first, and write it if need be."""
        near = self.memory.match(path)
        if near.length == len(path):
            self.memory.touch(near.nodes[-1])
        self._write(path)

    def _remove_snapshot(self, tokens: list[int]) -> None:
        for tree in self._trees():
            match = tree.match([*tokens, SNAPSHOT])
            if match.length > len(tokens):
                tree.remove(match.nodes[-1])

    def _thin_snapshots(self, tree: Tree, tokens: list[int], needed: list[int]) -> None:
        """Drop a path's surplus snapshots, but not those at the positions `needed`, which a new one builds on."""
        match = tree.match(tokens)
        forks = [node.end for node in match.nodes if len(node.children.keys() - {SNAPSHOT}) > 1]
        nodes = {node.start: node for node in match.snapshots()}
        snapshots = Snapshots({position: node.segment.since for position, node in nodes.items()}, self.window)
        for position in snapshots.unneeded(forks).difference(needed):
            tree.remove(nodes[position])
