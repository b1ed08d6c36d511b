"""A model of mlx-vlm's as two halves: a language model like mlx-lm's, and an image encoder."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import KVCache
from mlx_vlm.utils import load_model
from numpy.typing import NDArray
from PIL import Image

from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.kernels.backend import Backend
from warmlm.models.hub import read_json
from warmlm.models.vision.processor import Inputs, Processor

Features = NDArray[np.float32]  # one embedding for each of an image's placeholders


def read_vision_model(folder: Path, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    model = load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
    return model, read_json(folder / "config.json")


class LanguageHalf(nn.Module):
    takes_embeddings = True

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.language_model = whole.language_model
        self._embed = whole.get_input_embeddings  # a method, so that the encoder is not among our modules

    def make_cache(self) -> list[Any]:
        return [KVCache() for _ in self.language_model.layers]

    def __call__(self, tokens: mx.array, cache: list[Any], substitute: Callable[[Any], Any] | None = None) -> Any:
        embeddings = self._embed(tokens, None).inputs_embeds
        embeddings = substitute(embeddings) if substitute else embeddings
        return self.language_model(tokens, inputs_embeds=embeddings, cache=cache).logits


class ImageHalf:
    def __init__(self, whole: Any, processor: Processor, backend: Backend) -> None:
        self._whole, self.processor = whole, processor
        tower = nn.Sequential(*(part for name, part in whole.children().items() if name != "language_model"))
        file = io.BytesIO()
        Image.new("RGB", (64, 64), "red").save(file, "PNG")
        sample = processor.inputs_for(processor.read(file.getvalue(), low_detail=True))
        self._slicer = Slicer(tower, backend, lambda: self._graph(sample))
        self.weight_bytes = self._slicer.weight_bytes

    def encode(self, inputs: Inputs) -> Sliced[Features]:
        parts = []
        for tile in self._tiles(inputs):
            parts.append(np.array((yield from self._slicer.run(partial(self._graph, tile)))))
        return np.concatenate(parts)

    def _tiles(self, inputs: Inputs) -> Iterator[Inputs]:
        """Apart, they take less memory, and a stream waits for less."""
        count = inputs["pixel_values"].shape[1]
        tokens = inputs["input_ids"][inputs["input_ids"] == self.processor.placeholder].reshape(count, 1, -1)
        for index in range(count):
            pixels = {name: value[:, index : index + 1] for name, value in inputs.items() if name.startswith("pixel_")}
            yield {"input_ids": tokens[index], **pixels}

    def _graph(self, inputs: Inputs) -> Any:
        embeddings = self._whole.get_input_embeddings(**{name: mx.array(value) for name, value in inputs.items()})
        places = np.flatnonzero(inputs["input_ids"][0] == self.processor.placeholder)
        return embeddings.inputs_embeds[0, mx.array(places)].astype(mx.float32)
