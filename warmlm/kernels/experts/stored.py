"""Says where an expert's weights lie in a file, and reads them past the system's page cache.

The experts in memory are in the budget. A second copy in the page cache would push other programs' pages out, and
cost a copy for each read.
"""

import fcntl
import math
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from types import EllipsisType

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Arrays = dict[str, mx.array]

ALIGNMENT = 4096  # of the offset, the length and the memory of a direct read


@dataclass(frozen=True)
class Extent:
    """An array in a file. It can be sliced as an MLX array is, and nothing is read."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: mx.Dtype

    @classmethod
    def whole(cls, path: Path, offset: int, shape: tuple[int, ...], dtype: mx.Dtype) -> "Extent":
        strides = tuple(dtype.size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(path, offset, shape, strides, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def span(self) -> int:
        """The bytes from its first value to the end of its last."""
        return self.dtype.size + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def __getitem__(self, index: int | slice | tuple[int | slice | EllipsisType, ...]) -> "Extent":
        cuts: list[int | slice] = []
        given = index if isinstance(index, tuple) else (index,)
        for cut in given:
            cuts += [slice(None)] * (self.ndim - len(given) + 1) if isinstance(cut, EllipsisType) else [cut]
        cuts += [slice(None)] * (self.ndim - len(cuts))
        offset, shape, strides = self.offset, [], []
        for cut, size, stride in zip(cuts, self.shape, self.strides, strict=True):
            taken = range(size)[cut]
            offset += stride * (taken if isinstance(taken, int) else taken.start)
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def unstacked(self) -> list["Extent"]:
        return [self[index] for index in range(self.shape[0])]

    def view(self, dtype: mx.Dtype) -> "Extent":
        shape = (*self.shape[:-1], self.shape[-1] * self.dtype.size // dtype.size)
        return replace(self._rows(), shape=shape, strides=(*self.strides[:-1], dtype.size), dtype=dtype)

    def flatten(self, start_axis: int) -> "Extent":
        if self.strides[start_axis:] != self.whole(self.path, 0, self.shape, self.dtype).strides[start_axis:]:
            raise ValueError("these axes are not contiguous")
        shape = (*self.shape[:start_axis], math.prod(self.shape[start_axis:]))
        return replace(self, shape=shape, strides=(*self.strides[:start_axis], self.dtype.size))

    def rows_in(self, data: Bytes) -> Bytes:
        """Return a matrix's rows of bytes, given the `span` of the file that it lies in."""
        rows, columns = self._rows().shape
        shape = (rows, columns * self.dtype.size)
        return np.ascontiguousarray(np.ndarray(shape, np.uint8, data, strides=(self.strides[0], 1)))

    def _rows(self) -> "Extent":
        if self.strides[-1] != self.dtype.size:
            raise ValueError("its rows are not contiguous")
        return self


@dataclass(frozen=True)
class StoredExperts:
    """Where one layer's experts lie in their checkpoint."""

    matrices: dict[str, list[Extent]]  # of each expert, for the layer's weight, and any scales and biases
    convert: Callable[[Arrays], Arrays] | None = None  # to the layer's own arrays, if MLX needs another format

    def paths(self) -> set[Path]:
        return {matrix.path for experts in self.matrices.values() for matrix in experts}


class DirectReader:
    """Reads files on any thread. They stay open for as long as it lives."""

    def __init__(self, paths: set[Path]) -> None:
        self._files = {path: _open_uncached(path) for path in paths}
        for file in self._files.values():
            weakref.finalize(self, file.close)

    def read_into(self, memory: Bytes, path: Path, offset: int, nbytes: int) -> int:
        """Read whole pages into aligned memory of `room_for(nbytes)`, and return where the wanted bytes start."""
        skew = offset % ALIGNMENT
        end = -(-(skew + nbytes) // ALIGNMENT) * ALIGNMENT
        done = 0
        while done < skew + nbytes:
            count = os.preadv(self._files[path].fileno(), [memory[done:end].data], offset - skew + done)
            done += count
            if done < skew + nbytes and (not count or count % ALIGNMENT):
                raise OSError("a file of weights is cut short")
        return skew

    def read_rows(self, matrix: Extent) -> Bytes:
        memory = aligned_memory(room_for(matrix.span))
        start = self.read_into(memory, matrix.path, matrix.offset, matrix.span)
        return matrix.rows_in(memory[start:])


def room_for(nbytes: int) -> int:
    """Return the most memory that a direct read of this many bytes fills."""
    return (-(-nbytes // ALIGNMENT) + 1) * ALIGNMENT


def aligned_memory(nbytes: int) -> Bytes:
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def _open_uncached(path: Path) -> FileIO:
    file = FileIO(path)
    with suppress(OSError):  # a file system that can't bypass its cache is read through it
        if sys.platform == "darwin":
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
    return file
