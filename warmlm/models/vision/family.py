"""Defines what warmlm must know of a family of vision models. Each module in `families/` has one subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from mlx import nn
from numpy.typing import NDArray
from PIL import Image

from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.vision.language import ImageInputs
from warmlm.models.vision.weights import load_weights

Pixels = NDArray[np.float32]
Config = SimpleNamespace  # has the attributes of the config in transformers, and so have the configs within it


@dataclass(frozen=True)
class Tile:
    """The pixels of one pass of the encoder: a row of numbers for each patch, in the order that the family has."""

    patches: Pixels
    rows: int
    columns: int


@dataclass(frozen=True)
class Prepared:
    """A picture as a model takes it."""

    tiles: list[Tile]
    tokens: list[int]  # these replace the marker in a prompt
    grid: tuple[int, int] | None = None  # the rows and columns of its placeholders, for M-RoPE


class Family(ABC):
    """Knows one checkpoint's image tokens, how its pictures are cut up, and its vision encoder."""

    placeholder: int  # the token whose embeddings the encoder gives
    marker: int | None = None  # the token that the chat template writes for an image, if it is not `placeholder`
    margin = ""  # text that goes on both sides of the marker
    bidirectional: Literal["all", "sliding"] | None = None  # the layers in which an image attends both ways
    # Where the encoder's tensors are in a checkpoint, less any leading "model.", and their place in our module.
    prefixes: tuple[tuple[str, str], ...]
    processor_class: str  # the name of its image processor in transformers
    sample: Tile  # a blank one, of the size that a small picture gives; `open_family` sets it

    def __init__(self, checkpoint: FolderCheckpoint, config: Config) -> None:
        self.checkpoint = checkpoint
        self.config = config
        folder = checkpoint.path
        nested = read_json(folder / "processor_config.json").get("image_processor")
        self._processor_options = nested or read_json(folder / "preprocessor_config.json")
        if not self._processor_options:
            raise ValueError("it has no preprocessor_config.json or processor_config.json")

    @abstractmethod
    def prepare(self, picture: Image.Image, low_detail: bool) -> Prepared:
        """Resize, normalise and cut up a picture, with the image processor that transformers has for the family."""

    @abstractmethod
    def new_encoder(self) -> nn.Module:
        """Return a module that maps a `Tile` to one row of embeddings for each of its placeholders."""

    def image_inputs(self) -> ImageInputs:
        """Return what images change in the language model, beyond its input embeddings."""
        return ImageInputs()

    def load_encoder(self) -> nn.Module:
        """Return the encoder, with the checkpoint's weights as lazy arrays."""
        encoder = self.new_encoder()
        load_weights(encoder, self.checkpoint, self.prefixes)
        return encoder

    @cached_property
    def _process(self) -> Any:
        """The image processor, with the checkpoint's settings. It needs transformers, so it waits for a picture."""
        return getattr(import_module("transformers"), self.processor_class).from_dict(self._processor_options)
