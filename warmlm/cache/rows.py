"""The prefix cache's KV in memory: one row of bytes for each token, never changed once it is filled."""

import mmap
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.uint8]

_NODE_BYTES = 512  # the tree's own cost, so that a budget also bounds the count of tiny entries
_TOKEN_BYTES = 40


def allocate(count: int, width: int, *, touch: bool = True) -> Rows:
    """Return empty rows. Large blocks bypass malloc, which would keep them from the system after they are freed.

    Without `touch`, a page costs no memory until it is written.
    """
    if count * width < 128 * 1024:
        return np.empty((count, width), np.uint8)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (getattr(mmap, "MAP_POPULATE", 0) if touch else 0)
    block = mmap.mmap(-1, count * width, flags)
    if not touch:
        with suppress(AttributeError, OSError):  # or one byte written would cost a page of 2 MB
            block.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(block, np.uint8).reshape(count, width)


def memory_cost(count: int, width: int) -> int:
    return _NODE_BYTES + count * (width + _TOKEN_BYTES)


@dataclass(frozen=True, eq=False)
class MemorySegment:
    rows: Rows
    since: int = 0  # for a snapshot that builds on an earlier one, the position of that one

    @property
    def nbytes(self) -> int:
        return memory_cost(*self.rows.shape)

    def split(self, count: int) -> tuple["MemorySegment", "MemorySegment"]:
        """Return copies of the two parts, so that evicting one frees it."""
        return _copy(self.rows[:count]), _copy(self.rows[count:])


def _copy(rows: Rows) -> MemorySegment:
    copy = allocate(*rows.shape)
    copy[:] = rows
    return MemorySegment(copy)
