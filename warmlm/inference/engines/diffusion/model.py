"""Runs a masked-diffusion model over a canvas: the prompt, and a reply that is partly masks."""

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.kernels.backend import Backend
from warmlm.models.families.layers import attend_to_all

Canvas = NDArray[np.int32]


class BlockCache:
    """Fast-dLLM's dual cache: the keys and values around a block, as its first step saw them."""

    def __init__(self, block: slice) -> None:
        self._block = block
        self.layers: list[list[mx.array]] = []

    def attend(self, layer: int, queries: mx.array, *keys_and_values: mx.array) -> mx.array:
        if layer == len(self.layers):
            self.layers.append([mx.contiguous(part) for part in keys_and_values])
        else:
            for whole, part in zip(self.layers[layer], keys_and_values, strict=True):
                whole[:, :, self._block] = part
        return attend_to_all(layer, queries, *self.layers[layer])


class MaskedModel:
    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._model = model
        probe = np.arange(2, dtype=np.int32)
        self._slicer = Slicer(model, backend, lambda: model.logits(model(probe, probe, attend_to_all)))
        self.weight_bytes = self._slicer.weight_bytes
        self.width: int = model.logits(mx.zeros((1, model.size))).shape[-1]
        # In f32: one layer's activations, and every layer's keys and values for the block cache.
        values_per_token = 3 * model.inner_size + (10 + 2 * len(model.layers)) * model.size
        self.footprint = Footprint(4 * values_per_token, 0)

    def logits(
        self, canvas: Canvas, block: slice, masks: list[int], cache: BlockCache | None
    ) -> Sliced[NDArray[np.float32]]:
        """Compute logits for the `masks` of `block`, by their index in it. With a filled cache, only the block runs."""
        seen = block if cache and cache.layers else slice(0, len(canvas))

        def build() -> mx.array:
            positions = np.arange(seen.start, seen.stop, dtype=np.int32)
            hidden = self._model(canvas[seen], positions, cache.attend if cache else attend_to_all)
            logits: mx.array = self._model.logits(hidden[mx.array(masks) + (block.start - seen.start)])
            return logits.astype(mx.float32)

        return np.array((yield from self._slicer.run(build)))
