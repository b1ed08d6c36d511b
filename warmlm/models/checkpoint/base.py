"""The one interface to a model's files, whatever their format. Importing this module is cheap."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.stamp import Stamp

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

# Slow work calls this between its steps, so that the thread that does it can also serve other models.
BetweenSteps = Callable[[], object]
# Takes the size of a model's weights in bytes, and their bits if quantised. It raises if they do not fit in memory.
CheckSize = Callable[[int, int | None], object]


@dataclass(frozen=True)
class ReadOptions:
    kind: Kind  # the job to build the model for
    trust_remote_code: bool
    own_kernels: bool  # whether our CPU kernels will run it, which take more formats than MLX does
    check_size: CheckSize
    between_steps: BetweenSteps
    on_gpu: bool = False  # whether a GPU will run it, which is quickest in 16 bits
    # Takes the unread model, and returns the bytes of its experts that will stay on disk.
    left_on_disk: Callable[["nn.Module"], int] = lambda model: 0


class Fingerprinted(Protocol):
    def fingerprint(self) -> bytes:
        """Return bytes that name this version of the files. Raise `FilesChanged` if it is no longer on disk."""


class Checkpoint(Fingerprinted, Protocol):
    """One version of a model's files: its config, tensors and tokenizer. Opening one reads no weights.

    Whoever reads from it calls `stamp.verify()` afterwards, before the result is served or stored.
    """

    name: str  # as the user gave it
    path: Path  # a folder, or a GGUF file
    format: str  # "safetensors" or "gguf"
    reads_lazily: bool  # if not, `read_model` brings the weights into memory, and so checks their size itself
    stamp: Stamp  # of its files, from before any was read
    config: ModelConfig
    modelfile: Modelfile  # empty, except for a model in Ollama's store

    @property
    def kind(self) -> Kind:
        """The job that the model was made for."""

    @property
    def weight_bytes(self) -> int:
        """The size of the weight files."""

    @property
    def parameter_count(self) -> int:
        """The number of values in the tensors. MLX's quantised weights count by their 32-bit words."""

    def contents_digest(self) -> str:
        """Return a digest that is the same for a copy of the files on another machine."""

    def tensors(self) -> dict[str, "mx.array"]:
        """Return the tensors that have transformers' names, as lazy arrays."""

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the files of the tokenizer and the chat template, by their names in the Hugging Face layout."""

    def read_model(self, options: ReadOptions) -> "nn.Module":
        """Build the model around the checkpoint's weights."""


def files_digest(parts: Iterable[Fingerprinted], overrides: Mapping[str, object] | None = None) -> str:
    """Return a digest of checkpoints, adapters and changes to the configuration.

    The disk cache and the quantised copies are named after it, so its value must never change.
    """
    digest = hashlib.sha256(json.dumps(dict(overrides or {}), sort_keys=True).encode())
    for part in parts:
        digest.update(part.fingerprint())
    return digest.hexdigest()


def do_nothing(*arguments: object) -> None:
    """Stand in for a callback that the caller has no use for."""
