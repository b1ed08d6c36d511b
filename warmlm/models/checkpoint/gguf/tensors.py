"""Reads a GGUF file's tensors a slice of rows at a time, so that a load needs little memory beyond the weights."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.kernels.backend import native
from warmlm.kernels.experts.stored import Extent
from warmlm.models.checkpoint.base import BetweenSteps
from warmlm.models.checkpoint.gguf import blocks
from warmlm.models.checkpoint.gguf.header import TensorInfo

FLOAT_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
SLICE_VALUES = 2**22  # decoding takes up to 11 bytes for each value of a slice

Arrays = dict[str, mx.array]
Order = NDArray[np.int64]


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. Its rows are counted through all of its matrices, and a vector is one row.

    A quantised tensor is only ever cut or reordered by whole rows, so its blocks stay as the file has them.
    """

    type: str
    shape: tuple[int, ...]
    read: Callable[[int, int], mx.array]  # gives the rows from a start to an end: as floats, or as their blocks' bytes
    extent: Extent | None = None  # where the file has it, if it has it just as it is

    @classmethod
    def in_file(cls, info: TensorInfo, *, lazily: bool = False) -> "Tensor":
        """Return a tensor as the file has it. Reading it `lazily` takes our compiled module."""
        row_bytes = info.nbytes // math.prod(info.shape[:-1])

        def read(start: int, end: int) -> mx.array:
            offset = info.offset + start * row_bytes
            rows: mx.array
            if lazily:
                rows = native().file_bytes(os.fsencode(info.path), offset, end - start, row_bytes)
            else:
                data = np.fromfile(info.path, np.uint8, (end - start) * row_bytes, offset=offset)
                rows = mx.array(data.reshape(end - start, row_bytes))
            return rows.view(FLOAT_TYPES[info.type]) if info.type in FLOAT_TYPES else rows

        dtype = FLOAT_TYPES.get(info.type, mx.uint8)
        extent = Extent.whole(info.path, info.offset, (*info.shape[:-1], row_bytes // dtype.size), dtype)
        return cls(info.type, info.shape, read, extent)

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def floats(self) -> "Tensor":
        """Return the tensor with its blocks decoded."""
        if self.type in FLOAT_TYPES:
            return self
        return Tensor("F32", self.shape, lambda start, end: blocks.dequantize(self.type, self.read(start, end)))

    def mapped(self, function: Callable[[mx.array], mx.array]) -> "Tensor":
        """Return the tensor with a function applied to its rows, in float32."""
        values = self.floats()
        return Tensor("F32", self.shape, lambda start, end: function(values.read(start, end).astype(mx.float32)))

    def in_float32(self) -> "Tensor":
        return self.mapped(lambda values: values)

    def rows(self, order: Order) -> "Tensor":
        """Return the tensor with these rows of each matrix, in this order. Of a vector, it takes these values."""
        if len(self.shape) == 1:
            return replace(self.mapped(lambda row: row[:, mx.array(order)]), shape=(len(order),))

        def read(start: int, end: int) -> mx.array:
            matrices, places = np.divmod(np.arange(start, end), len(order))
            wanted = matrices * self.shape[-2] + order[places]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[mx.array(wanted - first)]

        is_one_run = (np.diff(order) == 1).all()
        extent = self.extent[..., int(order[0]) : int(order[-1]) + 1, :] if self.extent and is_one_run else None
        return Tensor(self.type, (*self.shape[:-2], len(order), self.shape[-1]), read, extent)

    def transposed(self) -> "Tensor":
        """Return the tensor with each matrix transposed. Blocks run along rows, so it is decoded."""
        *stack, rows, columns = self.shape
        values = self.floats()

        def read(start: int, end: int) -> mx.array:
            first, last = start // columns, (end - 1) // columns
            matrices = values.read(first * rows, (last + 1) * rows).reshape(-1, rows, columns)
            return matrices.swapaxes(1, 2).reshape(-1, rows)[start - first * columns : end - first * columns]

        return Tensor(values.type, (*stack, columns, rows), read)

    def followed_by(self, other: "Tensor") -> "Tensor":
        """Return the matrix that has this one's rows, and then the other's."""
        top, bottom = (self, other) if self.type == other.type else (self.in_float32(), other.in_float32())
        seam = top.row_count

        def read(start: int, end: int) -> mx.array:
            parts = [top.read(start, min(end, seam))] if start < seam else []
            parts += [bottom.read(max(start, seam) - seam, end - seam)] if end > seam else []
            return mx.concatenate(parts)

        return Tensor(top.type, (seam + bottom.row_count, top.shape[-1]), read)


def outline(tensor: Tensor, convert: Callable[[mx.array], Arrays]) -> Arrays:
    """Return arrays of the shapes and types that `load` would give. They take no memory, and no weight is read."""
    if tensor.type in FLOAT_TYPES:
        row = mx.zeros((1, tensor.shape[-1]), FLOAT_TYPES[tensor.type])
    else:
        row = mx.zeros((1, blocks.bytes_of_row(tensor.type, tensor.shape[-1])), mx.uint8)
    return {name: mx.zeros((*tensor.shape[:-1], part.shape[-1]), part.dtype) for name, part in convert(row).items()}


def defer(tensor: Tensor, convert: Callable[[mx.array], Arrays]) -> Arrays:
    """Return what `load` would, as lazy arrays. The tensor must be one that is read lazily."""
    return _shaped_like(tensor, convert(tensor.read(0, tensor.row_count)))


def load(tensor: Tensor, convert: Callable[[mx.array], Arrays], between_steps: BetweenSteps) -> Arrays:
    """Read a tensor, and return the arrays that `convert` makes of its rows."""
    step = max(1, SLICE_VALUES // tensor.shape[-1])
    if step >= tensor.row_count:
        arrays = {name: mx.contiguous(part) for name, part in convert(tensor.read(0, tensor.row_count)).items()}
    else:
        arrays = _in_slices(tensor, convert, step, between_steps)
    arrays = _shaped_like(tensor, arrays)
    mx.eval(arrays)
    between_steps()
    return arrays


def _shaped_like(tensor: Tensor, arrays: Arrays) -> Arrays:
    return {name: array.reshape(*tensor.shape[:-1], array.shape[-1]) for name, array in arrays.items()}


def _in_slices(tensor: Tensor, convert: Callable[[mx.array], Arrays], step: int, between_steps: BetweenSteps) -> Arrays:
    arrays = {
        name: mx.zeros((tensor.row_count, empty.shape[-1]), empty.dtype)
        for name, empty in outline(tensor, convert).items()
    }
    for start in range(0, tensor.row_count, step):
        end = min(start + step, tensor.row_count)
        for name, part in convert(tensor.read(start, end)).items():
            arrays[name][start:end] = part  # MLX writes in place, since nothing else refers to the array
        mx.eval(arrays)
        between_steps()
    return arrays
