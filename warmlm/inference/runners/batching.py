"""Lets several sequences share one pass over the weights, with no padding and no copy of their caches.

Every token becomes a batch entry of length one. The linear layers take them all at once, and only
attention is done sequence by sequence. A model that looks into its keys or its mask raises here.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from warmlm.inference.kv.attention import KVLayer, LayerShape, causal_mask, narrower
from warmlm.kernels.hooks import ATTENTION, Overrides


@dataclass(frozen=True)
class Causal:
    """Stands for the mask."""

    window: int | None


class StandIn:
    """Takes the place of a layer's cache, and then of the keys and values that the model fetches from it."""

    def __init__(self, shape: LayerShape, positions: mx.array) -> None:
        self._shape, self.offset = shape, positions

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Causal:
        return Causal(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple["StandIn", "StandIn"]:
        shape, rows = self._shape, self.offset.size
        if (keys.shape, values.shape) != tuple(
            (rows, shape.heads, 1, size) for size in (shape.key_size, shape.value_size)
        ):
            raise ValueError("the model's keys are not one for each token")
        self._store(keys, values)
        return self, self

    def attend(self, queries: mx.array, scale: float, mask: object, sinks: mx.array | None) -> Any:
        if not isinstance(mask, Causal) or queries.shape[::2] != (self.offset.size, 1):
            raise ValueError("the model makes its own attention mask")
        return self._attend(queries, scale, narrower(mask.window, self._shape.window), sinks)

    def _store(self, keys: mx.array, values: mx.array) -> None:
        raise NotImplementedError

    def _attend(self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None) -> Any:
        raise NotImplementedError


class SharedLayer(StandIn):
    def __init__(self, layers: list[KVLayer], rows: list[slice], positions: mx.array) -> None:
        super().__init__(layers[0].shape, positions)
        self._layers, self._rows = layers, rows

    def _store(self, keys: mx.array, values: mx.array) -> None:
        self._fetched = [
            layer.update_and_fetch(keys[rows].swapaxes(0, 2), values[rows].swapaxes(0, 2))
            for layer, rows in zip(self._layers, self._rows, strict=True)
        ]

    def _attend(self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None) -> mx.array:
        outputs = []
        for (keys, values), rows in zip(self._fetched, self._rows, strict=True):
            own, mask = (queries[rows].swapaxes(0, 2), causal_mask(rows.stop - rows.start, keys.shape[2], window))
            output = mx.fast.scaled_dot_product_attention(own, keys, values, scale=scale, mask=mask, sinks=sinks)
            outputs.append(output.swapaxes(0, 2))
        return mx.concatenate(outputs)


def with_stand_ins(overrides: Overrides) -> Overrides:
    plain = overrides.get(ATTENTION)

    def attention(q: mx.array, k: Any, v: Any, **options: Any) -> Any:
        if isinstance(k, StandIn) and v is k:
            return k.attend(q, options["scale"], options.get("mask"), options.get("sinks"))
        return plain(q, k, v, **options) if plain else None

    return {**overrides, ATTENTION: attention}
