"""The prefix cache on disk: an index that the inference thread owns, and threads that do the reading and writing."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from warmlm.cache import files, folder, index
from warmlm.cache.files import Header, PrefixHash
from warmlm.cache.index import DiskNode, DiskSegment, File
from warmlm.cache.rows import MemorySegment, Rows
from warmlm.cache.tree import SNAPSHOT, RadixTree

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 * 2**20  # waiting to be written; past this, writes are dropped
RETRY_SECONDS = 30  # after a failed write

_Result = TypeVar("_Result")


class DiskCache:
    """One model's files under `root`. `budget` is for the files of all models there."""

    def __init__(
        self,
        root: Path,
        budget: int,
        identity: str,
        model: str,
        conversations: int | None = None,
        queue_bytes: int | None = None,
        checkpoint: str = "",
    ) -> None:
        self.root = root
        self.folder = folder.model_folder(root, identity)
        self.model = model
        self.checkpoint = checkpoint
        self.tree: RadixTree[DiskSegment] = RadixTree(budget, self._delete)
        self._identity = identity
        self._conversations = conversations
        self.queue_bytes = min(QUEUE_BYTES, queue_bytes or QUEUE_BYTES)
        self._writer = ThreadPoolExecutor(1, "warmlm-disk-write", _yield_to_inference)
        self._readers = ThreadPoolExecutor(2, "warmlm-disk-read")
        self._queued_bytes = 0  # only the inference thread changes this
        self._written_bytes = 0  # and only the writer this
        self._backlog: list[Callable[[], None]] | None = None  # the writer's work, while it is paused
        self._lost: deque[File] = deque()
        self._retry_at = 0.0
        index.rebuild(self.tree, root, identity)
        self.tree.make_room(0, ())
        self._limit_conversations()

    @property
    def failing(self) -> bool:
        return time.monotonic() < self._retry_at

    def conversations(self) -> list[DiskNode]:
        """Return the node that each conversation ends in, the least recently used first."""
        return [node for node in self.tree if node.tokens[0] >= 0 and node.children.keys() <= {SNAPSHOT}]

    def write(self, tokens: list[int], start: int, parts: Iterable[MemorySegment], held: list[list[int]]) -> bool:
        """Add `parts`, which follow the `start` tokens that are on disk. Return False if the queue dropped some."""
        node = self.tree.tip(self.tree.match(tokens[:start]))
        prefix = PrefixHash(self._identity).extended(tokens[:start])
        try:
            for part in parts:
                count, width = part.rows.shape
                waiting = self._queued_bytes - self._written_bytes  # an empty queue takes a write of any size
                if self.failing or (waiting and waiting + part.rows.nbytes > self.queue_bytes):
                    return False
                own = tokens[start : start + count]
                header = Header(self.model, str(prefix), start, own, width, part.since, self.checkpoint)
                size = files.file_bytes(header)
                if size > self.tree.budget or self.tree.make_room(size, [tokens, *held]) < size:
                    break
                file = File(self.folder / header.file_name, header, part.rows)
                node = self.tree.add(node, own, DiskSegment(file, 0, size))
                self._queued_bytes += part.rows.nbytes
                self._later(partial(self._write, file, part.rows.nbytes))
                prefix = prefix.extended(own)
                start += count
            return True
        finally:
            self.tree.touch(node)
            self._limit_conversations()

    def read(self, node: DiskNode, start: int, end: int, done: Callable[[], None]) -> Future[Rows | None]:
        """Start reading the rows for positions `start` to `end`. The result is None if the file is bad."""
        first = node.segment.offset + start - node.start
        return self.in_background(partial(self._read, node.segment.file, slice(first, first + end - start)), done)

    def in_background(self, work: Callable[[], _Result], done: Callable[[], None]) -> Future[_Result]:
        """Run `work` on a reading thread, which then calls `done`."""
        future = self._readers.submit(work)
        future.add_done_callback(lambda _: done())
        return future

    def touch(self, node: DiskNode) -> None:
        """Note a use of `node`. Its file's time is enough to rebuild the order of use at the next start."""
        self.tree.touch(node)
        if self._queued_bytes == self._written_bytes:
            self._later(partial(_quietly, os.utime, node.segment.file.path))

    def pause(self) -> None:
        """Hold back what is written from now on, since its rows are not filled yet."""
        if self._backlog is None:
            self._backlog = []

    def resume(self, *, filled: bool = True) -> None:
        """Write what was held back. If its rows were never `filled`, forget all that is unwritten."""
        if not filled:
            for node in self.tree:
                if node.segment.file.unwritten is not None:
                    node.segment.file.unwritten = None
                    self._lost.append(node.segment.file)
        backlog = self._backlog or []
        self._backlog = None
        for work in backlog:
            self._later(work)

    def forget_lost(self) -> None:
        """Take out of the index what the other threads could not write or read."""
        lost = {self._lost.popleft() for _ in range(len(self._lost))}
        if lost:
            for node in [node for node in self.tree if node.segment.file in lost]:
                self.tree.remove(node)

    def drop_folder(self, other: Path) -> None:
        """Delete the files of an outdated identity, once what is waiting has been written."""
        for node in [node for node in self.tree.roots.values() if node.segment.file.path.parent == other]:
            self.tree.remove(node)
        self._later(partial(_quietly, folder.delete_files, other))
        self._later(partial(_quietly, Path.touch, self.folder / folder.UPGRADED))

    def flush(self) -> None:
        """Wait for the writer to do all that it has been given."""
        with suppress(RuntimeError):  # the interpreter is exiting, and has waited for the writer itself
            self._writer.submit(lambda: None).result()

    def close(self, after: Future[None]) -> Future[None]:
        """Return a future that is done when the writer has finished, and `after` is done too."""
        flushed: Future[None] = Future()
        self._later(lambda: after.add_done_callback(lambda _: flushed.set_result(None)))
        self._readers.shutdown(wait=False)
        self._writer.shutdown(wait=False)
        return flushed

    def _later(self, work: Callable[[], None]) -> None:
        if self._backlog is not None:
            self._backlog.append(work)
            return
        try:
            self._writer.submit(work)
        except RuntimeError:  # the interpreter is exiting, and has ended the writer
            work()

    def _write(self, file: File, nbytes: int) -> None:
        assert file.header
        rows = file.unwritten
        try:
            if self.failing or rows is None:
                self._lost.append(file)
                return
            for path in (self.root.parent, self.root, self.folder):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.write(file.path, file.header, rows)
        except OSError as error:
            if not self._retry_at:
                log.warning("can't write the disk cache in %s (%s); serving without it", self.root, error.strerror)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._lost.append(file)
        finally:
            file.unwritten = None
            self._written_bytes += nbytes

    def _read(self, file: File, part: slice) -> Rows | None:
        assert file.header
        try:
            rows = file.unwritten
            return (files.read(file.path, file.header) if rows is None else rows)[part]
        except (OSError, MemoryError, files.BadFile):
            self._lost.append(file)
            return None

    def _limit_conversations(self) -> None:
        if not self._conversations:
            return
        for node in self.conversations()[: -self._conversations]:
            while node.parent and node.parent.children.keys() - {SNAPSHOT} == {node.tokens[0]}:
                node = node.parent
            self.tree.remove(node)

    def _delete(self, segment: DiskSegment) -> None:
        if segment.nbytes:
            segment.file.unwritten = None  # a write that is still waiting is skipped
            self._later(partial(_quietly, os.unlink, segment.file.path))


def _yield_to_inference() -> None:
    """Lower this thread's priority, since the kernels wait for any of their threads that loses its core."""
    if sys.platform == "linux":  # only there is niceness a thread's own
        with suppress(OSError):
            os.nice(10)


def _quietly(operation: Callable[[Path], object], path: Path) -> None:
    with suppress(OSError):
        operation(path)
