"""Stand-ins for attention caches, which let sequences share a pass with no padding and no copy of their KV.

Every token becomes a batch entry of length one. The linear layers take them all at once, and only attention
is done sequence by sequence. A model that looks into its keys or its mask raises here.
"""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx

from warmlm.inference.kv.attention import KVLayer, LayerShape, causal_mask, narrower
from warmlm.kernels.hooks import ATTENTION, Overrides


@dataclass(frozen=True)
class Causal:
    """Stands in for the attention mask."""

    window: int | None


class StandIn:
    """Takes the place of a layer's cache, and then of the keys and values that the model fetches from it."""

    def __init__(self, shape: LayerShape, positions: mx.array) -> None:
        self._shape = shape
        self.offset = positions

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Causal:
        return Causal(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Self, Self]:
        one_each = (self.offset.size, self._shape.heads, 1)
        if keys.shape != (*one_each, self._shape.key_size) or values.shape != (*one_each, self._shape.value_size):
            raise ValueError("the model's keys are not one for each token")
        self._store(keys, values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Self, Self]:
        return self, self

    def attend(self, queries: mx.array, scale: float, mask: object, sinks: mx.array | None) -> mx.array:
        if not isinstance(mask, Causal) or queries.shape[::2] != (self.offset.size, 1):
            raise ValueError("the model makes its own attention mask")
        return self._attend(queries, scale, narrower(mask.window, self._shape.window), sinks)

    def _store(self, keys: mx.array, values: mx.array) -> None:
        raise NotImplementedError

    def _attend(self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None) -> mx.array:
        raise NotImplementedError


class RaggedLayer(StandIn):
    """Stands in for one layer's caches of several sequences. `rows` says which tokens belong to each."""

    def __init__(self, layers: list[KVLayer], rows: list[slice], positions: mx.array) -> None:
        super().__init__(layers[0].shape, positions)
        self._sequences = list(zip(layers, rows, strict=True))

    def _store(self, keys: mx.array, values: mx.array) -> None:
        # Every write comes before any read, so a buffer that the sequences share is still written in place.
        for layer, rows in self._sequences:
            layer.append(keys[rows].swapaxes(0, 2), values[rows].swapaxes(0, 2))

    def _attend(self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None) -> mx.array:
        outputs = []
        for layer, rows in self._sequences:
            keys, values = layer.keys_and_values()
            own = queries[rows].swapaxes(0, 2)
            mask = causal_mask(rows.stop - rows.start, keys.shape[2], window)
            output = mx.fast.scaled_dot_product_attention(own, keys, values, scale=scale, mask=mask, sinks=sinks)
            outputs.append(output.swapaxes(0, 2))
        return mx.concatenate(outputs)


def with_stand_ins(overrides: Overrides) -> Overrides:
    """Return `overrides`, with an attention that hands a stand-in's queries to it."""
    plain = overrides.get(ATTENTION)

    def attention(queries: mx.array, keys: object, values: object, **options: Any) -> mx.array | None:
        if isinstance(keys, StandIn) and values is keys:
            return keys.attend(queries, options["scale"], options.get("mask"), options.get("sinks"))
        return plain(queries, keys, values, **options) if plain else None

    return {**overrides, ATTENTION: attention}
