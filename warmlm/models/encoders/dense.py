"""The dense layers that some embedding models apply to the pooled vector, such as EmbeddingGemma's and LaBSE's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json, read_json_list
from warmlm.models.checkpoint.safetensors import read_tensors

if TYPE_CHECKING:
    import mlx.core as mx

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Dense:
    weight: Floats
    bias: Floats | None = None
    has_tanh: bool = False

    def __call__(self, vector: Floats) -> Floats:
        output: Floats = np.einsum("oi,i->o", self.weight, vector)  # unlike a matrix product, this starts no threads
        if self.bias is not None:
            output += self.bias
        return np.tanh(output) if self.has_tanh else output


def read_dense_layers(checkpoint: Checkpoint, size: int) -> list[Dense]:
    """Return a model's dense layers, in order. `size` is the pooled vector's. Call this on the inference thread."""
    if checkpoint.format == "gguf":
        layers = [Dense(weight) for _, weight in sorted(_in_numpy(checkpoint.tensors()).items())]
    else:
        modules = read_json_list(checkpoint.path / "modules.json")
        folders = [
            checkpoint.path / str(each.get("path")) for each in modules if str(each.get("type")).endswith(".Dense")
        ]
        layers = [_read_module(checkpoint.name, folder) for folder in folders]
    for layer in layers:
        if layer.weight.shape[1:] != (size,) or (layer.bias is not None and layer.bias.shape != layer.weight.shape[:1]):
            raise StartupError(f"{checkpoint.name} has a dense layer that does not fit its vectors of {size} values.")
        size = len(layer.weight)
    return layers


def _read_module(name: str, folder: Path) -> Dense:
    file = folder / "model.safetensors"
    if not file.is_file():
        raise StartupError(f"{name} lacks {folder.name}/{file.name}, which has the weights of its Dense module.")
    config = read_json(folder / "config.json")
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    tensors = _in_numpy(read_tensors(file))
    is_plain = tensors.keys() - {"linear.bias"} == {"linear.weight"} and not config.get("use_residual")
    if activation not in ("Identity", "Tanh") or not is_plain:
        raise StartupError(f"{name} has a kind of Dense module that warmlm lacks; pick another embedding model.")
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation == "Tanh")


def _in_numpy(tensors: Mapping[str, "mx.array"]) -> dict[str, Floats]:
    import mlx.core as mx

    return {name: np.array(tensor.astype(mx.float32)) for name, tensor in tensors.items()}
