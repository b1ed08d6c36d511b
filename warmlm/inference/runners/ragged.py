"""Stand-ins for attention caches, which let sequences share a pass with no padding and no copy of their KV.

Every token becomes a batch entry of length one. The linear layers take them all at once, and only attention
is done sequence by sequence. A model that looks into its keys or its mask raises here.
"""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx

from warmlm.inference.kv.attention import KVLayer, causal_mask, narrower
from warmlm.kernels.hooks import ATTENTION, Overrides


@dataclass(frozen=True)
class Causal:
    """Stands in for the attention mask."""

    window: int | None


class RaggedLayer:
    """Takes the place of one layer's caches, and then of the keys and values that the model fetches from them."""

    def __init__(self, layers: list[KVLayer], rows: list[slice], positions: mx.array) -> None:
        """`rows` says which of the pass's tokens belong to each of `layers`."""
        self._shape = layers[0].shape
        self._sequences = list(zip(layers, rows, strict=True))
        self.offset = positions

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Causal:
        return Causal(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Self, Self]:
        one_each = (self.offset.size, self._shape.heads, 1)
        if keys.shape != (*one_each, self._shape.key_size) or values.shape != (*one_each, self._shape.value_size):
            raise ValueError("the model's keys are not one for each token")
        # Every write comes before any read, so a buffer that the sequences share is still written in place.
        for layer, rows in self._sequences:
            layer.append(keys[rows].swapaxes(0, 2), values[rows].swapaxes(0, 2))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Self, Self]:
        return self, self

    def attend(self, queries: mx.array, scale: float, mask: object, sinks: mx.array | None) -> mx.array:
        if not isinstance(mask, Causal) or queries.shape[::2] != (self.offset.size, 1):
            raise ValueError("the model makes its own attention mask")
        window = narrower(mask.window, self._shape.window)
        outputs = []
        for layer, rows in self._sequences:
            keys, values = layer.keys_and_values()
            own = queries[rows].swapaxes(0, 2)
            own_mask = causal_mask(rows.stop - rows.start, keys.shape[2], window)
            output = mx.fast.scaled_dot_product_attention(own, keys, values, scale=scale, mask=own_mask, sinks=sinks)
            outputs.append(output.swapaxes(0, 2))
        return mx.concatenate(outputs)


def with_stand_ins(overrides: Overrides) -> Overrides:
    """Return `overrides`, with an attention that hands a stand-in's queries to it."""
    plain = overrides.get(ATTENTION)

    def attention(queries: mx.array, keys: object, values: object, **options: Any) -> object:
        if isinstance(keys, RaggedLayer) and values is keys:
            return keys.attend(queries, options["scale"], options.get("mask"), options.get("sinks"))
        return plain(queries, keys, values, **options) if plain else None

    return {**overrides, ATTENTION: attention}
