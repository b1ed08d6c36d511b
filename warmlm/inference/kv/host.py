"""The caches that a plan reads and writes in place, in host memory."""

import math
import mmap

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.cache.rows import Rows, allocate
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.attention import KVBuffer, KVLayer, PartShape
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.layer import StateCache, StoredArray
from warmlm.kernels.backend import native
from warmlm.kernels.plan.recorder import Recurrence

Floats = NDArray[np.float32]

_GROWTH = 256  # slots
_JOURNAL_ROWS = 17  # a token and the longest usual draft; a longer one makes the journal grow
_FLOAT_BYTES = 4


class HostKVLayer(KVLayer):
    """Holds keys and values for a plan: f16, or quantised as kernels/src/tier/quantized_kv.h describes.

    The buffers are numpy's, and a page is free until it is written.
    """

    _described: tuple[KVBuffer, int] | None = None  # the buffer and the base that `_for_pass` was made from
    _for_pass: object = None

    @property
    def token_bytes(self) -> int:
        return self.shape.row_bytes

    @property
    def spare_bytes(self) -> int:
        return 2 * self.shape.heads * mmap.PAGESIZE

    def visible(self) -> tuple[mx.array, mx.array]:
        keys, values = super().visible()
        return keys.view(mx.float16), values.view(mx.float16)

    def for_pass(self, count: int) -> object:
        """Make room for `count` tokens, and return the layer as an `AttentionCache` of kernels/src/plan/span.h.

        This runs for every layer at every token, so it does little unless the buffer has changed.
        """
        if self.shape.window or self.offset + count - self.base > self.buffer.parts[0].shape[2]:
            self.reserve(count)
        if self._described != (self.buffer, self.base):
            keys, values = zip(self.buffer.parts, self.shape.sizes, self.shape.bits, strict=True)
            self._for_pass = native().plan.attention_cache(keys, values, self.base)
            self._described = (self.buffer, self.base)
        return self._for_pass

    def copy_slots(self, moves: list[tuple[int, int]]) -> None:
        """Copy keys and values from the first position of each pair to the second."""
        for part in self.buffer.parts if self.shape.heads else ():
            for source, target in moves:
                part[0, :, target - self.base] = part[0, :, source - self.base]

    def _slots_for(self, needed: int) -> int:
        return needed + max(needed // 2, _GROWTH)

    def _part_shapes(self) -> list[PartShape]:
        sizes = map(self.shape.vector_bytes, self.shape.sizes, self.shape.bits)
        return [PartShape(nbytes // 2, mx.uint16) for nbytes in sizes]

    def _allocate(self, leading: tuple[int, int, int], part: PartShape) -> NDArray[np.uint16]:
        return allocate(math.prod(leading), 2 * part.size, touch=False).view(np.uint16).reshape(*leading, part.size)

    def _from_bytes(self, data: Rows, dtype: mx.Dtype) -> NDArray[np.uint16]:
        return data.view(np.uint16)


class _Slot:
    """One recurrence's state, and a journal of the inputs that are not yet applied to it."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence
        self.state = _floats(1, recurrence.state_size).reshape(-1)
        self.state[:] = 0
        self.journal = _floats(0, recurrence.journal_width)

    def settled(self, journaled: int) -> Floats:
        """Return the state after the journal's first tokens, and leave the slot as it is."""
        if not journaled:
            return self.state
        state = self.state.copy()
        self.recurrence.apply(state, self.journal[:journaled])
        return state


class HostRecurrentLayer(StateCache):
    """A `StateCache` for a plan, which can roll back to any token since its mark.

    A state can't go backwards, and a copy for each token of a draft would cost more than the draft saves. So after
    a mark the kernels leave the state as it is, and write their inputs in a journal. A rollback shortens the
    journal, and the next pass applies what is left of it.
    """

    def __init__(self, recurrences: list[Recurrence | None]) -> None:
        """There is one recurrence for each slot of the model's own cache, or None for a slot that stays empty."""
        self._places = [_Slot(recurrence) if recurrence else None for recurrence in recurrences]
        self._slots = [slot for slot in self._places if slot]
        self._length = 0
        self._journaled = 0
        self._undoable = False  # whether there is a mark
        self._settles = True  # whether the journal is final, so that the next pass applies it

    @property
    def nbytes(self) -> int:
        return sum(slot.state.nbytes + slot.journal.nbytes for slot in self._slots)

    def footprint(self, max_rows: int) -> Footprint:
        with_snapshot = sum(2 * slot.recurrence.state_size for slot in self._slots)
        journals = sum(_JOURNAL_ROWS * slot.recurrence.journal_width for slot in self._slots)
        return Footprint(0, _FLOAT_BYTES * (with_snapshot + journals))

    def arrays(self) -> list[mx.array]:
        return []

    def reserve(self, count: int) -> None:
        if not self._undoable:
            return
        needed = count if self._settles else self._journaled + count
        for slot in self._slots:
            if len(slot.journal) < needed:
                longer = _floats(needed, slot.recurrence.journal_width)
                longer[: self._journaled] = slot.journal[: self._journaled]
                slot.journal = longer

    def for_pass(self, count: int) -> list[tuple[Floats, Floats, int, bool, bool]]:
        """Make room for `count` tokens, and return each slot as a `RecurrentCache`. `finish_pass` must follow."""
        self.reserve(count)
        return [(slot.state, slot.journal, self._journaled, self._settles, self._undoable) for slot in self._slots]

    def finish_pass(self, count: int) -> None:
        """Note what a pass over `count` tokens has done to the journal."""
        earlier = 0 if self._settles else self._journaled
        self._journaled = earlier + count if self._undoable else 0
        self._settles = not self._undoable

    def move_to(self, length: int) -> None:
        self._length = length

    def mark(self) -> int:
        self._undoable = True
        self._settles = True
        return self._length

    def roll_back(self, length: int, mark: object) -> int:
        """Undo the tokens past `length`, and end the mark."""
        undone = self._length - length
        if undone > (0 if self._settles else self._journaled):
            raise ValueError(f"the recurrent state can't go back to token {length}, which is before its mark")
        self._journaled -= undone
        self._undoable = False
        self._settles = True
        return length

    def export_state(self) -> list[Array | None]:
        return [slot.settled(self._journaled) if slot else None for slot in self._places]

    def import_state(self, arrays: list[StoredArray | None]) -> None:
        for slot, stored in zip(self._places, arrays, strict=True):
            if slot and stored:
                slot.state.view(np.uint8)[:] = stored.data
        self._journaled = 0
        self._undoable = False
        self._settles = True


def _floats(rows: int, width: int) -> Floats:
    return allocate(rows, _FLOAT_BYTES * width, touch=False).view(np.float32)
