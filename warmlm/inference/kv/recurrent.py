"""The state of one recurrent layer for one sequence, as MLX's arrays."""

import copy
import math
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from warmlm.inference.kv.arrays import Array, dtype_named, from_bytes
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.layer import StoredArray

Slots = tuple[mx.array | None, ...]  # the contents of an `ArraysCache`


@dataclass(frozen=True)
class SlotShape:
    shape: tuple[int, ...]  # with the batch axis
    dtype: mx.Dtype


@dataclass(frozen=True)
class StateShape:
    """What a recurrent layer holds after one token. A slot that the model leaves empty is None."""

    slots: tuple[SlotShape | None, ...]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(slot.shape) * slot.dtype.size for slot in self.slots if slot)


@dataclass(frozen=True, eq=False)
class StateView:
    """A state that is never changed: all of `slots`, or one row of them if they hold a whole batch."""

    slots: Slots
    row: int | None = None

    def handles(self) -> list[mx.array | None]:
        """Return new handles on the state's arrays, which a model may assign into."""
        if self.row is None:
            return [copy.copy(slot) for slot in self.slots]
        return [None if slot is None else slot[self.row : self.row + 1] for slot in self.slots]


class RecurrentLayer:
    """A `StateCache` for the graph runner. It undoes a draft by going back to the state from before the pass."""

    def __init__(self, shape: StateShape) -> None:
        self.shape = shape
        self.view = StateView((None,) * len(shape.slots))
        self._length = 0

    @property
    def nbytes(self) -> int:
        return self.shape.nbytes

    @property
    def is_stacked(self) -> bool:
        return self.view.row is not None

    def footprint(self, max_rows: int) -> Footprint:
        return Footprint(0, 3 * self.shape.nbytes)  # with a mark and a snapshot

    def arrays(self) -> list[mx.array]:
        return [slot for slot in self.view.slots if slot is not None]

    def reserve(self, count: int) -> None:
        """Do nothing, since the state does not grow."""

    def move_to(self, length: int) -> None:
        self._length = length

    def mark(self) -> StateView:
        return self.view

    def roll_back(self, length: int, mark: object) -> int | None:
        if length == self._length:
            return length
        assert isinstance(mark, StateView)
        self.view = mark
        return None

    def unstack(self) -> None:
        if self.is_stacked:
            self.view = StateView(tuple(None if slot is None else mx.contiguous(slot) for slot in self.view.handles()))

    def export_state(self) -> list[Array | None]:
        return list(self.view.handles())

    def import_state(self, arrays: list[StoredArray | None]) -> None:
        self.view = StateView(tuple(None if stored is None else _load(stored) for stored in arrays))


def open_states(layers: list[RecurrentLayer]) -> ArraysCache:
    """Return mlx-lm's cache for one layer of these sequences, for a pass to advance. `close_states` must follow."""
    views = [layer.view for layer in layers]
    first = views[0]
    cache = ArraysCache(len(first.slots))
    if len(views) == 1:
        cache.cache = first.handles()
    elif _is_whole_batch(views):
        cache.cache = StateView(first.slots).handles()
    else:
        by_slot = zip(*(view.handles() for view in views), strict=True)
        cache.cache = [None if rows[0] is None else mx.concatenate(list(rows)) for rows in by_slot]
    return cache


def close_states(layers: list[RecurrentLayer], cache: ArraysCache) -> None:
    """Give each sequence its row of what a pass left in `cache`. Nothing is copied."""
    slots = tuple(cache.cache)
    for row, layer in enumerate(layers):
        layer.view = StateView(slots, row if len(layers) > 1 else None)


def _is_whole_batch(views: list[StateView]) -> bool:
    slots = views[0].slots
    in_order = all(view.slots is slots and view.row == row for row, view in enumerate(views))
    return in_order and all(slot is None or len(slot) == len(views) for slot in slots)


def _load(stored: StoredArray) -> mx.array:
    return from_bytes(stored.data, dtype_named(stored.dtype)).reshape(stored.shape)
