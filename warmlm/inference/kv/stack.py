"""Stacks the KV caches of a decoding batch in one buffer for each layer, so that attention is one launch.

Row n of the buffer belongs to sequence n, and starts at slot 0. Shorter rows are padded at their end and masked.
The stack lasts from step to step, and is copied only when its sequences change or it is full.
"""

import mlx.core as mx
import numpy as np

from warmlm.inference.kv.attention import KVLayer, narrower
from warmlm.inference.kv.state import SequenceCache


class Slots:
    """Where one pass writes in each row. Layers with the same window share one, and its masks."""

    def __init__(self, layers: list[KVLayer], count: int) -> None:
        starts = np.array([layer.offset - layer.base for layer in layers], np.int32)
        written = starts[:, None] + np.arange(count, dtype=np.int32)
        self._masks: dict[int | None, mx.array] = {}
        self.indices = mx.array(written[:, None, :, None])
        self.end = int(written.max()) + 1

    def mask(self, window: int | None) -> mx.array:
        """Return the attention mask, as [sequence, 1, query, slot]."""
        if window not in self._masks:
            slots = mx.arange(self.end)
            visible = slots <= self.indices
            if window:
                visible &= slots > self.indices - window
            self._masks[window] = visible
        return self._masks[window]


class StackedLayer:
    """Takes the place of one layer's cache in a pass over a stack. The model gets real arrays from it."""

    def __init__(self, layer: KVLayer, slots: Slots, offsets: mx.array) -> None:
        self._layer = layer
        self._buffer = layer.buffer
        self._slots = slots
        self.offset = offsets
        self.gave_mask = False

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        self.gave_mask = True
        return self._slots.mask(narrower(window_size, self._layer.shape.window))

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        parts = self._buffer.parts
        for index, new in enumerate(self._layer.encode(keys, values)):
            parts[index] = mx.put_along_axis(parts[index], self._slots.indices, new, axis=2)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._layer.decode([part[:, :, : self._slots.end] for part in self._buffer.parts])


def stack_layers(states: list[SequenceCache], count: int) -> list[StackedLayer]:
    """Return the attention caches for a pass that appends `count` tokens to each of `states`."""
    offsets = mx.array([state.length for state in states])
    slots: dict[int | None, Slots] = {}
    stacked = []
    for layers in map(list, zip(*(state.layers for state in states), strict=True)):
        shape = layers[0].shape
        if shape.heads and not (_share_a_buffer(layers) and all(layer.has_room(count) for layer in layers)):
            _restack(layers, count)
        if shape.window not in slots:
            slots[shape.window] = Slots(layers, count)
        stacked.append(StackedLayer(layers[0], slots[shape.window], offsets))
    return stacked


def stack_row(state: SequenceCache) -> int:
    """Return the row that a sequence has in its stack, or 0."""
    return next((layer.row for layer in state.layers if layer.shape.heads), 0)


def is_one_stack(states: list[SequenceCache]) -> bool:
    """Return whether these sequences, in this order, are exactly the rows of one stack."""
    by_layer = map(list, zip(*(state.layers for state in states), strict=True))
    return all(_share_a_buffer(layers) for layers in by_layer if layers[0].shape.heads)


def padding_bytes(states: list[SequenceCache]) -> int:
    """Return the memory that padding the sequences to the longest would take."""
    layout = states[0].layout
    longest = max(state.length for state in states)
    window_bytes = sum(shape.row_bytes for shape in layout.shapes if shape.window)
    full = sum(longest - state.length for state in states)
    sliding = sum(min(longest, layout.window) - min(state.length, layout.window) for state in states)
    return full * layout.row_bytes + sliding * window_bytes


def _share_a_buffer(layers: list[KVLayer]) -> bool:
    buffer = layers[0].buffer
    in_order = all(layer.buffer is buffer and layer.row == row for row, layer in enumerate(layers))
    return in_order and len(buffer.parts[0]) == len(layers)


def _restack(layers: list[KVLayer], count: int) -> None:
    buffer = layers[0].new_buffer(max(layer.slots_for(count) for layer in layers), len(layers))
    for row, layer in enumerate(layers):
        layer.move_into(buffer, row)
