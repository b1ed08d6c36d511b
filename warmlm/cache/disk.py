"""One model's prefix cache on disk: an index that the inference thread owns, and threads that read and write."""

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
from warmlm.cache.identity import Identity
from warmlm.cache.index import DiskNode, DiskSegment, DiskTree, File
from warmlm.cache.quota import quota_of
from warmlm.cache.rows import MemorySegment, Rows
from warmlm.threads import note_ending

log = logging.getLogger(__name__)

QUEUE_BYTES = 256 * 2**20  # the most that waits to be written
RETRY_SECONDS = 30  # after a failed write

_Result = TypeVar("_Result")


class DiskCache:
    """No method but the constructor, which reads the headers, waits for the disk.

    The quota evicts files without telling the index. The index drops a file when a read or a `touch` finds it gone.
    """

    def __init__(
        self,
        root: Path,
        identity: Identity,
        budget: int,
        max_conversations: int | None = None,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        self.root = root
        self.identity = identity
        self.folder = folder.model_folder(root, identity)
        self.quota = quota_of(root)
        self.tree = DiskTree(budget, self.delete)
        self.queue_bytes = queue_bytes
        self._writer = ThreadPoolExecutor(1, "warmlm-disk-write", _yield_to_inference)
        self._readers = ThreadPoolExecutor(2, "warmlm-disk-read")
        self._queued_bytes = 0  # only the inference thread changes this
        self._written_bytes = 0  # and only the writer this
        self._backlog: list[Callable[[], object]] | None = None  # the writer's work, while it is paused
        self._touched: dict[File, DiskNode] = {}  # files whose times the writer has yet to set
        self._is_touch_queued = False
        self._lost: deque[DiskNode] = deque()  # nodes whose files could not be written or read
        self._retry_at = 0.0
        index.rebuild(self.tree, self.folder, identity)
        self.set_limits(budget, max_conversations)

    @property
    def failing(self) -> bool:
        return time.monotonic() < self._retry_at

    def set_limits(self, budget: int, max_conversations: int | None) -> None:
        """`budget` is for the files of all models under the root, and `max_conversations` for this model's."""
        self.tree.budget = budget
        self._max_conversations = max_conversations
        self.tree.make_room(0, ())
        self._limit_conversations()
        self.on_writer(partial(self.quota.fit, budget))

    def conversations(self) -> list[DiskNode]:
        return index.conversations(self.tree)

    def write(self, tokens: list[int], start: int, parts: Iterable[MemorySegment], pinned: list[list[int]]) -> bool:
        """Add `parts`, which follow the `start` tokens that are on disk. Return False if the queue dropped some."""
        node = self.tree.tip(self.tree.match(tokens[:start]))
        now = self.touch(node)  # first, so that the quota does not evict the prefix to make room for the parts
        prefix = PrefixHash(self.identity.digest).extended(tokens[:start])
        try:
            for part in parts:
                count, width = part.rows.shape
                waiting = self._queued_bytes - self._written_bytes  # an empty queue takes a write of any size
                if self.failing or (waiting and waiting + part.rows.nbytes > self.queue_bytes):
                    return False
                own = tokens[start : start + count]
                header = Header(self.identity, str(prefix), start, own, width, part.since)
                size = files.file_bytes(header)
                if size > self.tree.budget or self.tree.make_room(size, [tokens, *pinned]) < size:
                    break
                file = File(self.folder / header.file_name, header, now, part.rows)
                node = self.tree.add(node, own, DiskSegment(file, 0, size))
                self._queued_bytes += part.rows.nbytes
                self.on_writer(partial(self._write, node, part.rows.nbytes))
                prefix = prefix.extended(own)
                start += count
            return True
        finally:
            self.tree.touch(node)
            self._limit_conversations()

    def read(self, node: DiskNode, start: int, end: int, done: Callable[[], None]) -> Future[Rows | None]:
        """Start reading the rows for positions `start` to `end`. The result is None if the file is bad."""
        first = node.segment.offset + start - node.start
        return self.on_reader(partial(self._read, node, slice(first, first + end - start)), done)

    def touch(self, node: DiskNode | None) -> float:
        """Mark `node` and its prefix as used, in the index and in the files' times. Return that time."""
        self.tree.touch(node)
        now = time.time()
        for each in index.path_to(node):
            each.segment.file.used = now
            self._touched[each.segment.file] = each
        if not self._is_touch_queued:
            self._is_touch_queued = True
            self.on_writer(self._set_times)
        return now

    def delete(self, segment: DiskSegment) -> None:
        """Delete the file of a segment that has left an index, if it was the file's first."""
        if segment.nbytes:
            segment.file.unwritten = None  # a write that is still waiting is skipped
            self.on_writer(partial(self.quota.delete, segment.file.path))

    def pause(self) -> None:
        """Hold back the writes from now on, since their rows are not filled yet."""
        if self._backlog is None:
            self._backlog = []

    def resume(self, *, filled: bool = True) -> None:
        """Start the writes that were held back. If their rows were never `filled`, forget all that is unwritten."""
        if not filled:
            for node in self.tree:
                if node.segment.file.unwritten is not None:
                    node.segment.file.unwritten = None
                    self._lost.append(node)
        backlog = self._backlog or []
        self._backlog = None
        for work in backlog:
            self.on_writer(work)

    def forget_lost(self) -> None:
        """Remove from the index the files that the other threads could not write or read."""
        while self._lost:
            node = self._lost.popleft()
            while node.parent and node.parent.segment.file is node.segment.file:
                node = node.parent
            self.tree.remove(node)

    def on_reader(self, work: Callable[[], _Result], done: Callable[[], None]) -> Future[_Result]:
        """Run `work` on a reader thread, which then calls `done`."""
        try:
            future = self._readers.submit(work)
        except RuntimeError:  # the interpreter is exiting, and has ended the readers
            future = Future()
            future.set_result(work())
        future.add_done_callback(lambda _: done())
        return future

    def on_writer(self, work: Callable[[], object]) -> None:
        """Run `work` on the writer thread, after all its earlier work."""
        if self._backlog is not None:
            self._backlog.append(work)
            return
        try:
            self._writer.submit(work)
        except RuntimeError:  # the interpreter is exiting, and has ended the writer
            work()

    def flushed(self) -> Future[None]:
        """Return a future that is done when the writer has done all that it has been given."""
        future: Future[None] = Future()
        self.on_writer(partial(future.set_result, None))
        return future

    def close(self, after: Future[None]) -> Future[None]:
        """Return a future that is done when the readers and the writer have finished, and `after` is done too."""
        self._readers.shutdown(wait=False)
        self.on_writer(self._readers.shutdown)  # this one waits for the readers to end
        self.on_writer(after.result)
        self.on_writer(note_ending)
        flushed = self.flushed()
        self._writer.shutdown(wait=False)
        return flushed

    def _limit_conversations(self) -> None:
        if self._max_conversations:
            for node in self.conversations()[: -self._max_conversations]:
                index.remove_conversation(self.tree, node)

    # These run on the writer and reader threads.

    def write_file(self, path: Path, header: Header, rows: Rows, written: Callable[[], None] = lambda: None) -> None:
        """Evict until the file fits, and write it. Nothing else is evicted until `written` has been called."""
        with self.quota.room_for(files.file_bytes(header), self.tree.budget):
            for parent in reversed(path.parents[:3]):
                parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.write(path, header, rows)
            written()

    def _write(self, node: DiskNode, queued_bytes: int) -> None:
        file = node.segment.file
        rows = file.unwritten
        try:
            if self.failing or rows is None:
                self._lost.append(node)
                return
            self.write_file(file.path, file.header, rows, partial(self._set_time, node))
        except OSError as error:
            if not self._retry_at:
                log.warning("can't write the disk cache in %s (%s); serving without it", self.root, error.strerror)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._lost.append(node)
        finally:
            file.unwritten = None
            self._written_bytes += queued_bytes

    def _set_times(self) -> None:
        self._is_touch_queued = False
        while self._touched:
            file, node = self._touched.popitem()
            if file.unwritten is None:  # or else `_write` will set it
                self._set_time(node)

    def _set_time(self, node: DiskNode) -> None:
        file = node.segment.file
        try:
            os.utime(file.path, (file.used, file.used))
        except OSError as error:  # a read-only cache still serves
            if isinstance(error, FileNotFoundError):
                self._lost.append(node)

    def _read(self, node: DiskNode, part: slice) -> Rows | None:
        file = node.segment.file
        try:
            rows = file.unwritten
            return (files.read(file.path, file.header) if rows is None else rows)[part]
        except (OSError, MemoryError, files.BadFile):
            self._lost.append(node)
            return None


def _yield_to_inference() -> None:
    """Lower this thread's priority, since the kernels wait for any of their threads that loses its core."""
    if sys.platform == "linux":  # only there does each thread have its own niceness
        with suppress(OSError):
            os.nice(10)
