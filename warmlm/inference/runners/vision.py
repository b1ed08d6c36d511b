"""Runs a vision encoder in slices, on the CPU kernels where there are any."""

from functools import partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.kernels.backend import Backend
from warmlm.models.vision.family import Tile
from warmlm.models.vision.processor import Processor

Features = NDArray[np.float32]  # one row for each of an image's placeholders


class VisionEncoder:
    def __init__(self, processor: Processor, backend: Backend) -> None:
        self.processor = processor
        self._model = processor.family.load_encoder()
        self._slicer = Slicer(self._model, backend, partial(self._graph, processor.family.sample), may_round=True)
        self.weight_bytes = self._slicer.weight_bytes

    def encode(self, tiles: list[Tile]) -> Sliced[Features]:
        """Encode an image one tile at a time, which takes less memory and keeps streams waiting for less."""
        parts = []
        for tile in tiles:
            features = yield from self._slicer.run(partial(self._graph, tile))
            parts.append(np.array(features))
        return np.concatenate(parts)

    def _graph(self, tile: Tile) -> mx.array:
        features: mx.array = self._model(tile)
        return features.astype(mx.float32)
