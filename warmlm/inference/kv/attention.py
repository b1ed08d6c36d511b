"""KV in use: one attention layer's keys and values for one sequence, in a private buffer."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache

from warmlm.cache.rows import Rows

_GROWTH = 256  # slots
_HALF_MAX = 65504


@dataclass(frozen=True)
class LayerShape:
    heads: int  # 0 for a layer that the model never fills
    key_size: int
    value_size: int
    dtype: mx.Dtype
    window: int | None

    @property
    def row_bytes(self) -> int:
        return self.heads * (self.key_size + self.value_size) * self.dtype.size


def to_bytes(array: mx.array) -> Rows:
    """A view, with the last axis in bytes. numpy has no bfloat16."""
    return np.asarray(mx.contiguous(array).view(mx.uint8)) if array.size else np.zeros(array.shape, np.uint8)


def from_bytes(data: Rows, dtype: mx.Dtype) -> mx.array:
    return mx.array(data).view(dtype) if data.size else mx.zeros(data.shape, dtype)


def causal_mask(queries: int, keys: int, window: int | None, *, as_array: bool = False) -> Any:
    """For queries that are the last of the keys."""
    if window and keys > window:
        return create_causal_mask(queries, keys - queries, window_size=window)
    if queries == 1:
        return None
    return create_causal_mask(queries, keys - queries) if as_array else "causal"


def narrower(a: int | None, b: int | None) -> int | None:
    return min(a, b) if a and b else a or b


class KVLayer(KVCache):
    """Keys are [1, head, slot, size], in order of position, so that undoing a draft only moves `offset`.

    A sliding window slides only when the buffer is full. Unlike mlx-lm's ring, it can always undo its last write.
    """

    keys: Any
    values: Any

    def __init__(self, shape: LayerShape) -> None:
        self.shape = shape
        self.base = self.offset = 0  # the positions of slot 0, and of the next token
        self._fetched_from = 0
        self.keys, self.values = self._allocate(0, shape.key_size), self._allocate(0, shape.value_size)

    @property
    def first_visible(self) -> int:
        """The earliest position that the next token sees."""
        return max(0, self.offset - self.shape.window + 1) if self.shape.window else 0

    @property
    def token_bytes(self) -> int:
        """The most memory that a token takes, with the buffer's room to grow."""
        return self.shape.row_bytes * 9 // 8

    @property
    def spare_bytes(self) -> int:
        """The most that it takes beside that."""
        return self.shape.row_bytes * _GROWTH

    def reserve(self, count: int) -> None:
        if self.offset + count - self.base <= self.keys.shape[2]:
            return
        first = max(self.base, self.first_visible)
        kept, slots = self.offset - first, self._slots_for(self.offset - first + count)
        keys, values = (self._allocate(slots, self.shape.key_size), self._allocate(slots, self.shape.value_size))
        if kept:
            keys[:, :, :kept], values[:, :, :kept] = self._slice(first, self.offset)
        self.keys, self.values, self.base = keys, values, first

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._fetched_from = self.first_visible
        if keys.dtype == mx.float32 and self.shape.dtype == mx.float16:
            keys, values = (mx.clip(part, -_HALF_MAX, _HALF_MAX) for part in (keys, values))
        self._append(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """What the latest update fetched. Layers that share this one's KV ask again."""
        return self._slice(self._fetched_from, self.offset)

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        keys = self.offset - self.first_visible + count
        return causal_mask(count, keys, narrower(window_size, self.shape.window), as_array=return_array)

    def visible(self) -> tuple[mx.array, mx.array]:
        keys, values = self._slice(self.first_visible, self.offset)
        return mx.array(keys), mx.array(values)

    def read(self, start: int, end: int, out: Rows) -> None:
        """Fills one row of `out` for each position: every head's key, then every head's value."""
        for part, columns in zip(self._slice(start, end), self._columns(out), strict=True):
            columns[:] = self._to_bytes(part)[0].swapaxes(0, 1)

    def write(self, rows: Rows) -> None:
        self._append(*(self._from_bytes(columns.swapaxes(0, 1)[None]) for columns in self._columns(rows)))

    def _columns(self, rows: Rows) -> tuple[Rows, Rows]:
        shape, count = self.shape, len(rows)
        key_bytes, value_bytes = shape.key_size * shape.dtype.size, shape.value_size * shape.dtype.size
        keys, values = rows[:, : shape.heads * key_bytes], rows[:, shape.heads * key_bytes :]
        return keys.reshape(count, shape.heads, key_bytes), values.reshape(count, shape.heads, value_bytes)

    def _append(self, keys: Any, values: Any) -> None:
        self.reserve(count := keys.shape[2])
        slots = slice(self.offset - self.base, self.offset - self.base + count)
        self.keys[..., slots, :], self.values[..., slots, :] = keys, values
        self.offset += count

    def _slice(self, start: int, end: int) -> tuple[Any, Any]:
        slots = slice(start - self.base, end - self.base)
        return self.keys[..., slots, :], self.values[..., slots, :]

    def _slots_for(self, needed: int) -> int:
        return (needed + needed // 8) // _GROWTH * _GROWTH + _GROWTH

    def _allocate(self, slots: int, size: int) -> Any:
        return mx.zeros((1, self.shape.heads, slots, size), self.shape.dtype)

    def _to_bytes(self, part: Any) -> Rows:
        return to_bytes(part)

    def _from_bytes(self, data: Rows) -> Any:
        return from_bytes(data, self.shape.dtype)
