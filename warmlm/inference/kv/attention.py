"""The KV cache of one attention layer for one sequence: full, sliding-window, chunked or latent."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache

from warmlm.cache.rows import Rows
from warmlm.inference.kv.arrays import Array, from_bytes
from warmlm.inference.kv.footprint import Footprint

Mask = mx.array | str | None  # as MLX's attention takes it
Storage = Any  # an MLX array, or numpy's in a subclass whose buffers our CPU kernels write in place

_GROWTH = 256  # slots
_FLOAT16_MAX = 65504


@dataclass(frozen=True)
class LayerShape:
    """What an attention layer caches. Latent attention has one head, with the RoPE key in the place of a value."""

    heads: int  # 0 for a layer that the model never fills
    key_size: int
    value_size: int
    dtype: mx.Dtype
    window: int | None
    bits: tuple[int, int] = (0, 0)  # of the keys and of the values, if they are quantised

    @property
    def sizes(self) -> tuple[int, int]:
        return self.key_size, self.value_size

    @property
    def is_quantized(self) -> bool:
        return any(self.bits)

    @property
    def row_bytes(self) -> int:
        return self.heads * sum(map(self.vector_bytes, self.sizes, self.bits))

    def vector_bytes(self, size: int, bits: int) -> int:
        if not bits:
            return size * self.dtype.size
        return size * bits // 8 + size // group_size(size) * 2 * self.dtype.size


class PartShape(NamedTuple):
    """What one array of a buffer holds for each head and token."""

    size: int
    dtype: mx.Dtype


@dataclass(eq=False)
class KVBuffer:
    """Arrays of [sequence, head, slot, size]. Sequences that decode in one batch may share a buffer."""

    parts: list[Storage]  # the keys and the values, or what they are quantised to


def group_size(size: int) -> int:
    """Return how many numbers of a quantised vector share a scale."""
    return 32 if size % 64 else 64


def causal_mask(queries: int, keys: int, window: int | None, *, as_array: bool = False) -> Mask:
    """Return the mask for queries that are the last of the keys."""
    mask: Mask = None
    if window and keys > window:
        mask = create_causal_mask(queries, keys - queries, window_size=window)
    elif queries > 1:
        mask = create_causal_mask(queries, keys - queries) if as_array else "causal"
    return mask


def narrower(a: int | None, b: int | None) -> int | None:
    """Return the smaller of two windows, where None is no window."""
    return min(a, b) if a and b else a or b


class KVLayer(KVCache):
    """A `TokenCache` with the interface of mlx-lm's `KVCache`.

    Slots are in order of position, so undoing a draft only moves `offset`. A sliding window slides only when
    the buffer is full, so unlike mlx-lm's ring buffer it can always undo its last write.
    """

    def __init__(self, shape: LayerShape) -> None:
        self.shape = shape
        self._parts = self._part_shapes()
        self.buffer = self.new_buffer(0)
        self.row = 0  # this sequence's place in the buffer
        self.base = 0  # the position of slot 0
        self.offset = 0  # the position of the next token
        self.sees_until: list[int] | None = None  # each token's last visible position + 1, for bidirectional images
        self._fetched_from = 0
        self._reserved = range(0)  # the positions to keep, so that reserved tokens can be undone

    @property
    def keys(self) -> Storage:
        return self.buffer.parts[0]

    @keys.setter
    def keys(self, keys: Storage) -> None:
        self.buffer.parts[0] = keys

    @property
    def values(self) -> Storage:
        return self.buffer.parts[-1]

    @values.setter
    def values(self, values: Storage) -> None:
        self.buffer.parts[-1] = values

    @property
    def first_visible(self) -> int:
        """Return the earliest position that the next token attends to."""
        return max(0, self.offset - self.shape.window + 1) if self.shape.window else 0

    @property
    def is_stacked(self) -> bool:
        return len(self.keys) > 1

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in self.buffer.parts) // len(self.keys)

    @property
    def token_bytes(self) -> int:
        """Return the most memory that a token takes, with its share of the buffer's room to grow."""
        return self.shape.row_bytes * 9 // 8

    @property
    def spare_bytes(self) -> int:
        """Return the most memory that the buffer takes beside its tokens'."""
        return self.shape.row_bytes * _GROWTH

    def footprint(self, max_rows: int) -> Footprint:
        if not self.shape.window:
            return Footprint(self.token_bytes, self.spare_bytes)
        with_slide_and_snapshot = self.shape.row_bytes * 5 // 2
        return Footprint(0, self.spare_bytes, with_slide_and_snapshot, self.shape.window + max_rows)

    def arrays(self) -> list[mx.array]:
        return list(self.buffer.parts) if isinstance(self.keys, mx.array) else []

    def has_room(self, count: int) -> bool:
        return bool(self.offset + count - self.base <= self.keys.shape[2])

    def reserve(self, count: int) -> None:
        """Make room for `count` tokens. They can all be undone, even if they come in several passes."""
        if self.offset + count > self._reserved.stop:
            self._reserved = range(self.first_visible, self.offset + count)
        if not self.has_room(count):
            self.move_into(self.new_buffer(self.slots_for(count)), 0)

    def slots_for(self, count: int) -> int:
        """Return the size of a new buffer for what is visible and `count` more tokens."""
        return self._slots_for(self.offset - self._first_needed() + count)

    def new_buffer(self, slots: int, sequences: int = 1) -> KVBuffer:
        return KVBuffer([self._allocate((sequences, self.shape.heads, slots), part) for part in self._parts])

    def move_into(self, buffer: KVBuffer, row: int) -> None:
        """Copy what is still visible to the start of a row of `buffer`, and use that from now on."""
        first = self._first_needed()
        if self.offset > first and self.shape.heads:
            for target, part in zip(buffer.parts, self._slice(first, self.offset), strict=True):
                target[row : row + 1, :, : self.offset - first] = part
        self.buffer = buffer
        self.row = row
        self.base = first

    def unstack(self) -> None:
        if self.is_stacked:
            self.move_into(self.new_buffer(self.slots_for(0)), 0)

    def move_to(self, length: int) -> None:
        self.offset = length

    def mark(self) -> None:
        """Return nothing, since attention undoes tokens by moving its offset."""

    def roll_back(self, length: int, mark: object) -> int:
        self.offset = length
        return length

    def restart_at(self, position: int) -> None:
        """Forget everything, so that the next token appended is at `position`."""
        self.base = position
        self.offset = position
        self._reserved = range(0)

    def export_rows(self, start: int, end: int) -> list[Array]:
        return [part[0].swapaxes(0, 1) for part in self._slice(start, end)]

    def import_rows(self, rows: Rows) -> None:
        heads = self.shape.heads
        parts = []
        column = 0
        for size, dtype in self._parts:
            width = size * dtype.size
            by_head = rows[:, column : column + heads * width].reshape(len(rows), heads, width).swapaxes(0, 1)
            parts.append(self._from_bytes(by_head[None], dtype))
            column += heads * width
        self._append(parts)

    def visible(self) -> tuple[mx.array, mx.array]:
        """Return the keys and values that the next token attends to."""
        return self.decode([mx.array(part) for part in self._slice(self.first_visible, self.offset)])

    def encode(self, keys: mx.array, values: mx.array) -> list[Storage]:
        """Return what the buffer's arrays hold of these keys and values."""
        if keys.dtype == mx.float32 and self.shape.dtype == mx.float16:
            return [mx.clip(vectors, -_FLOAT16_MAX, _FLOAT16_MAX) for vectors in (keys, values)]
        return [keys, values]

    def decode(self, parts: list[Storage]) -> tuple[mx.array, mx.array]:
        keys, values = parts
        return keys, values

    # The rest of the public methods are those that mlx-lm's models call.

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.append(keys, values)
        return self.keys_and_values()

    def append(self, keys: mx.array, values: mx.array) -> None:
        self._fetched_from = self.first_visible
        self._append(self.encode(keys, values))

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """Return what the latest tokens attend to. Layers that share this one's KV ask for it again."""
        return self.decode(self._slice(self._fetched_from, self.offset))

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        window = narrower(window_size, self.shape.window)
        if self.sees_until is None:
            return causal_mask(count, self.offset - self.first_visible + count, window, as_array=return_array)
        keys = mx.arange(self.first_visible, self.offset + count)
        mask = keys < mx.array(self.sees_until)[:, None]
        if window:
            mask &= keys > mx.arange(self.offset, self.offset + count)[:, None] - window
        return mask

    @property
    def start_position(self) -> int:
        """Return where the next fetch starts. Llama 4 builds the mask of its chunked attention from this."""
        return self.first_visible

    def maybe_trim_front(self) -> None:
        """Do nothing when Llama 4 asks for a trim, since a chunk is kept as a sliding window of its size."""

    def _first_needed(self) -> int:
        first = self.first_visible
        if self.offset < self._reserved.stop:
            first = min(first, self._reserved.start)
        return max(self.base, first)

    def _append(self, parts: list[Storage]) -> None:
        count = parts[0].shape[2]
        self.reserve(count)
        place = self._place(self.offset, self.offset + count)
        for target, part in zip(self.buffer.parts, parts, strict=True):
            target[place] = part
        self.offset += count

    def _slice(self, start: int, end: int) -> list[Storage]:
        place = self._place(start, end)
        return [part[place] for part in self.buffer.parts]

    def _place(self, start: int, end: int) -> tuple[slice, ...]:
        return slice(self.row, self.row + 1), slice(None), slice(start - self.base, end - self.base)

    def _slots_for(self, needed: int) -> int:
        return (needed + needed // 8) // _GROWTH * _GROWTH + _GROWTH

    def _part_shapes(self) -> list[PartShape]:
        return [PartShape(size, self.shape.dtype) for size in self.shape.sizes]

    def _allocate(self, leading: tuple[int, int, int], part: PartShape) -> Storage:
        return mx.zeros((*leading, part.size), part.dtype)

    def _from_bytes(self, data: Rows, dtype: mx.Dtype) -> Storage:
        return from_bytes(data, dtype)
