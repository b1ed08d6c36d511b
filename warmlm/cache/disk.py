"""KV on disk: an index that the inference thread owns, and threads that do all the reading and writing."""

import logging
import os
import sys
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.cache import files, folder
from warmlm.cache.files import Header, PrefixHash
from warmlm.cache.rows import Rows
from warmlm.cache.tree import SNAPSHOT, Node, RadixTree

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 * 2**20  # waiting to be written; past this, writes are dropped
RETRY_SECONDS = 30  # after a failed write
_ABANDONED_SECONDS = 600  # an unfinished file of this age has no writer any more


@dataclass(eq=False)
class File:
    path: Path
    header: Header | None  # None for another model's file, which we only count and evict
    unwritten: Rows | None = None


@dataclass(frozen=True)
class DiskSegment:
    """Rows of a file from `offset` on. Its first segment carries the file's size, and the file goes with it."""

    file: File
    offset: int
    nbytes: int

    def split(self, count: int) -> tuple["DiskSegment", "DiskSegment"]:
        return self, DiskSegment(self.file, self.offset + count, 0)


class DiskCache:
    def __init__(
        self,
        root: Path,
        budget: int,
        identity: str,
        model: str,
        conversations: int | None = None,
        queue_bytes: int | None = None,
    ) -> None:
        self._queue_bytes = min(QUEUE_BYTES, queue_bytes or QUEUE_BYTES)
        self._conversations = conversations
        self.tree: RadixTree[DiskSegment] = RadixTree(budget, self._delete)
        self._root, self._identity, self._model = root, identity, model
        self._folder = folder.model_folder(root, identity)
        self._writer = ThreadPoolExecutor(1, "warmlm-disk-write", _yield_to_inference)
        self._readers = ThreadPoolExecutor(2, "warmlm-disk-read")
        self._queued = self._written = 0  # bytes; each is changed by one thread only
        self._lost: deque[File] = deque()
        self._retry_at = 0.0
        self._scan()
        self.tree.make_room(0, ())
        self._limit_conversations()

    def conversations(self) -> list[Node[DiskSegment]]:
        """The node that each ends in, the least recently used first."""
        return [node for node in self.tree if node.tokens[0] >= 0 and node.children.keys() <= {SNAPSHOT}]

    @property
    def failing(self) -> bool:
        return time.monotonic() < self._retry_at

    def write(self, tokens: list[int], start: int, parts: Iterable[Rows], held: list[list[int]]) -> bool:
        """Adds `parts`, which follow the `start` tokens that are on disk. False if the queue dropped some."""
        node = self.tree.tip(self.tree.match(tokens[:start]))
        prefix = PrefixHash(self._identity).extended(tokens[:start])
        try:
            for rows in parts:
                waiting = self._queued - self._written  # an empty queue takes a write of any size
                if self.failing or (waiting and waiting + rows.nbytes > self._queue_bytes):
                    return False
                header = Header(self._model, str(prefix), start, tokens[start : start + len(rows)], rows.shape[1])
                size = files.file_bytes(header)
                if size > self.tree.budget or self.tree.make_room(size, [tokens, *held]) < size:
                    break
                file = File(self._folder / header.file_name, header, rows)
                node = self.tree.add(node, header.tokens, DiskSegment(file, 0, size))
                self._queued += rows.nbytes
                self._later(self._write, file, header, rows)
                prefix, start = prefix.extended(header.tokens), start + len(rows)
            return True
        finally:
            self.tree.touch(node)
            self._limit_conversations()

    def read(self, node: Node[DiskSegment], start: int, end: int, done: Callable[[], None]) -> Future[Rows | None]:
        """The rows for positions `start` to `end`, or None if the file turns out to be bad."""
        first = node.segment.offset + start - node.start
        future = self._readers.submit(self._read, node.segment.file, slice(first, first + end - start))
        future.add_done_callback(lambda _: done())
        return future

    def touch(self, node: Node[DiskSegment]) -> None:
        """One file's time is enough to rebuild the order of use at the next start."""
        self.tree.touch(node)
        if self._queued == self._written:
            self._later(_quietly, os.utime, node.segment.file.path)

    def forget_lost(self) -> None:
        """Takes out of the index what the other threads could not write or read."""
        lost = {self._lost.popleft() for _ in range(len(self._lost))}
        for node in [node for node in self.tree if node.segment.file in lost] if lost else ():
            self.tree.remove(node)

    def flush(self) -> None:
        self._later(lambda: None).result()

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.shutdown()

    def _later(self, work: Callable[..., None], *arguments: object) -> Future[None]:
        try:
            return self._writer.submit(work, *arguments)
        except RuntimeError:  # the interpreter is exiting, and has ended the writer
            done: Future[None] = Future()
            work(*arguments)
            done.set_result(None)
            return done

    def _write(self, file: File, header: Header, rows: Rows) -> None:
        try:
            if self.failing:
                self._lost.append(file)
                return
            for path in (self._root.parent, self._root, self._folder):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.write(file.path, header, rows)
        except OSError as error:
            if not self._retry_at:
                log.warning("can't write the disk cache in %s (%s); serving without it", self._root, error.strerror)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._lost.append(file)
        finally:
            file.unwritten = None
            self._written += rows.nbytes

    def _read(self, file: File, part: slice) -> Rows | None:
        assert file.header
        try:
            rows = file.unwritten
            return (files.read(file.path, file.header) if rows is None else rows)[part]
        except (OSError, MemoryError, files.BadFile):
            self._lost.append(file)
            return None

    def _limit_conversations(self) -> None:
        for node in self.conversations()[: -self._conversations] if self._conversations else ():
            while node.parent and node.parent.children.keys() - {SNAPSHOT} == {node.tokens[0]}:
                node = node.parent
            self.tree.remove(node)

    def _delete(self, segment: DiskSegment) -> None:
        if segment.nbytes:
            self._later(_quietly, os.unlink, segment.file.path)

    def _scan(self) -> None:
        """Rebuilds the index. Files that nothing leads to are deleted."""
        listed = folder.list_files(self._folder)
        following: dict[str, list[tuple[folder.Listed, Header]]] = defaultdict(list)
        for file in listed:
            with suppress(OSError, files.BadFile):
                header = files.read_header(file.path)
                if header.file_name == file.path.name:
                    following[header.prefix].append((file, header))
        used = self._link(following)
        kept = {node.segment.file.path for node in used}
        for file in listed:
            being_written = file.path.suffix == files.UNFINISHED_SUFFIX and time.time() - file.used < _ABANDONED_SECONDS
            if file.path not in kept and not being_written:
                _quietly(os.unlink, file.path)
        others = [path for path in folder.model_folders(self._root) if path != self._folder]
        for index, other in enumerate(others):
            # A chain under a token that no prompt has, so that its last positions are evicted first.
            node, listed = None, folder.list_files(other)
            for file in listed:
                node = self.tree.add(node, [SNAPSHOT - 1 - index], DiskSegment(File(file.path, None), 0, file.nbytes))
            if node:
                used[node] = max(file.used for file in listed)
        for node in sorted((node for node in self.tree if not node.children), key=used.__getitem__):
            self.tree.touch(node)

    def _link(self, following: dict[str, list[tuple[folder.Listed, Header]]]) -> dict[Node[DiskSegment], float]:
        """Adds each file after the tokens that its prefix hash names. Returns when each node was last used."""
        starts = sorted({header.start for found in following.values() for _, header in found})
        used = {}
        frontier: list[tuple[list[int], PrefixHash]] = [([], PrefixHash(self._identity))]
        while frontier:
            before, prefix = frontier.pop()
            for file, header in following.pop(str(prefix), ()):
                if header.start != len(before):
                    continue
                tokens = before + header.tokens
                match = self.tree.match(tokens)
                if match.length < len(tokens):  # two servers may have written the same tokens
                    segment = DiskSegment(File(file.path, header), match.length - header.start, file.nbytes)
                    used[self.tree.add(self.tree.tip(match), tokens[match.length :], segment)] = file.used
                for start in starts[bisect_right(starts, header.start) : bisect_right(starts, len(tokens))]:
                    if str(longer := prefix.extended(tokens[header.start : start])) in following:
                        frontier.append((tokens[:start], longer))
        return used


def _yield_to_inference() -> None:
    """The kernels wait for any of their threads that loses its core. Only on Linux is niceness a thread's own."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(10)


def _quietly(operation: Callable[[Path], None], path: Path) -> None:
    with suppress(OSError):
        operation(path)
