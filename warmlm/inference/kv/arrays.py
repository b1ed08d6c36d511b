"""Converts between MLX's arrays and the prefix cache's bytes, and splits and joins the rows of a batch."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.cache.rows import Rows

# Logits and KV are MLX's arrays on a GPU, and numpy's where our CPU kernels compute them.
Array = mx.array | NDArray[np.generic]


def as_bytes(array: Array) -> Array:
    """Return the array with its last axis in bytes, since numpy has no bfloat16. An MLX array stays lazy."""
    if isinstance(array, mx.array):
        return mx.contiguous(array).view(mx.uint8)
    return array.view(np.uint8)


def from_bytes(data: Rows, dtype: mx.Dtype) -> mx.array:
    """Copy bytes into an MLX array of `dtype`."""
    if not data.size:
        return mx.zeros(data.shape, dtype)
    # Given a strided view, MLX would copy all the memory that the view spans.
    return mx.array(np.ascontiguousarray(data)).view(dtype)


def dtype_name(array: Array) -> str:
    """Return the name that numpy and MLX both give to the array's type."""
    return str(array.dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    dtype: mx.Dtype = mx.bool_ if name == "bool" else getattr(mx, name)
    return dtype


class Part(mx.array):
    """Consecutive rows of a batch's array. It remembers the whole, so that `join` can avoid a copy."""

    def __init__(self, whole: mx.array, start: int, stop: int) -> None:
        super().__init__(whole[start:stop])
        self.whole = whole
        self.rows = range(start, stop)


def join(parts: Sequence[mx.array]) -> mx.array:
    """Concatenate arrays along their first axis. All the parts of one array, in order, just give that array."""
    first = parts[0]
    if isinstance(first, Part):
        own = [part for part in parts if isinstance(part, Part) and part.whole is first.whole]
        if len(own) == len(parts) and [row for part in own for row in part.rows] == list(range(len(first.whole))):
            return first.whole
    return mx.concatenate(list(parts))
