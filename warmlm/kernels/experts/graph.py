"""Streams experts through MLX's graph, which is the path on a GPU. Each block waits once, for its router's choice."""

import math
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.kernels.experts.stored import Arrays, Bytes, DirectReader
from warmlm.kernels.experts.streaming import Streaming
from warmlm.kernels.packed import PARTS


def stream_in_graph(streaming: Streaming) -> None:
    """Take the experts' weights out of the model's layers. The layers give zeros until `is_running` is set."""
    slots = _Slots(streaming)
    streaming.open(slots)
    for block, layers in enumerate(streaming.blocks):
        router = _Router(streaming, block)
        for part, layer in enumerate(layers):
            experts, rows, _ = layer["weight"].shape
            vars(layer)["streamed"] = _Part(slots, router, part, experts, rows, type(layer))
            for name in PARTS:
                layer.pop(name, None)
            layer.__class__ = StreamedExperts


class _Slots:
    """A reader fills a slot with bytes. They become MLX's arrays at their first use, on the thread of the graph."""

    def __init__(self, streaming: Streaming) -> None:
        self._stored = [[streaming.stored(layer) for layer in block] for block in streaming.blocks]
        self._reader = DirectReader({path for block in self._stored for part in block for path in part.paths()})
        self._parts = max(map(len, streaming.blocks))
        self._read: dict[tuple[int, int], dict[str, Bytes]] = {}
        self._arrays: dict[tuple[int, int], Arrays] = {}
        self.slot_bytes = streaming.least_bytes // min(block[0].weight.shape[0] for block in streaming.blocks)

    def read(self, slot: int, block: int, expert: int, part: int) -> int:
        self._arrays.pop((slot, part), None)
        matrices = {name: experts[expert] for name, experts in self._stored[block][part].matrices.items()}
        self._read[slot, part] = {name: self._reader.read_rows(matrix) for name, matrix in matrices.items()}
        return sum(matrix.span for matrix in matrices.values())

    def arrays(self, slot: int, block: int, part: int) -> Arrays:
        """Return a part's arrays, as those of a layer with one expert."""
        if (slot, part) in self._read:
            stored = self._stored[block][part]
            rows = self._read.pop((slot, part))
            arrays = {name: mx.array(rows[name][None]).view(stored.matrices[name][0].dtype) for name in rows}
            self._arrays[slot, part] = stored.convert(arrays) if stored.convert else arrays
        return self._arrays[slot, part]

    def free(self, slot: int) -> None:
        for part in range(self._parts):
            self._read.pop((slot, part), None)
            self._arrays.pop((slot, part), None)


@dataclass
class _Router:
    """One block's latest choice, which its layers share."""

    streaming: Streaming
    block: int
    indices: mx.array | None = None
    uses: list[int] = field(default_factory=list)
    places: dict[int, NDArray[np.intp]] = field(default_factory=dict)  # where each chosen expert is in the flat indices

    def follow(self, indices: mx.array, experts: int) -> None:
        if indices is self.indices:
            return
        self.indices = indices
        chosen = np.array(indices).ravel()  # the block's one sync
        self.uses = np.bincount(chosen, minlength=experts).tolist()
        self.streaming.cache.request(self.block, self.uses)
        self.streaming.let_others_run()
        self.places = {int(expert): np.flatnonzero(chosen == expert) for expert in np.unique(chosen)}


@dataclass(frozen=True)
class _Part:
    slots: _Slots
    router: _Router
    part: int
    experts: int
    rows: int
    kind: type  # the layer's original class


class StreamedExperts(nn.Module):
    """Multiplies by each chosen expert in turn, with the code of the layer's original class."""

    streamed: _Part

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        own, router = self.streamed, self.streamed.router
        streaming = router.streaming
        leading = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        zeros = mx.zeros((*leading, x.shape[-2], own.rows), x.dtype)
        if not streaming.is_running:
            return zeros
        router.follow(indices if indices.shape == leading else mx.broadcast_to(indices, leading), own.experts)
        rows_of_x = np.broadcast_to(np.arange(math.prod(x.shape[:-2])).reshape(x.shape[:-2]), leading).ravel()
        x = x.reshape(-1, *x.shape[-2:])
        outputs, order = [], []
        for ready in streaming.cache.deliver(router.block, router.uses, [own.part]):
            for expert in ready:
                places = router.places[expert]
                inputs = x if len(x) == 1 else x[mx.array(rows_of_x[places])]
                first = mx.zeros(len(places), mx.uint32)
                outputs.append(own.kind.__call__(self._as_layer(expert), inputs, first, sorted_indices))
                order.append(places)
            mx.async_eval(outputs[-len(ready) :])  # the device works on these while the others are read
        if streaming.cache.error:
            return zeros
        in_order = mx.concatenate(outputs)[mx.array(np.concatenate(order).argsort())]
        return in_order.reshape(zeros.shape)

    def _as_layer(self, expert: int) -> nn.Module:
        """Return a layer that has only this expert."""
        own, block = self.streamed, self.streamed.router.block
        layer = nn.Module()
        vars(layer).update(vars(self))
        dict.update(layer, {name: array[expert : expert + 1] for name, array in self.items() if array is not None})
        dict.update(layer, own.slots.arrays(own.router.streaming.cache.slot_of(block, expert), block, own.part))
        return layer
