"""Reads a GGUF file's tensors, and undoes what llama.cpp's converter did to their order and their values.

Quantised tensors are only ever cut or reordered by whole rows, so their blocks stay as the file has them.
"""

import math
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.models.files import Json
from warmlm.models.gguf import blocks
from warmlm.models.gguf.architectures import Architecture
from warmlm.models.gguf.header import TensorInfo

FLOAT_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}

_Order = NDArray[np.int64]


@dataclass(frozen=True)
class Tensor:
    type: str
    columns: int
    data: mx.array  # floats, or for each row the bytes of its blocks

    @classmethod
    def of_floats(cls, values: mx.array) -> "Tensor":
        return cls("F32", values.shape[-1], values)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns)

    def floats(self) -> mx.array:
        return self.data if self.type in FLOAT_TYPES else blocks.dequantize(self.type, self.data)

    def rows(self, order: _Order) -> "Tensor":
        """Return the tensor with these rows, in this order. A vector's rows are its values."""
        if self.data.ndim == 1:
            return Tensor.of_floats(self.floats()[mx.array(order)])
        return replace(self, data=mx.take(self.data, mx.array(order), axis=-2))


def read_tensor(info: TensorInfo, *, placeholder: bool) -> Tensor:
    """Read a tensor. A placeholder has its shape, and takes no memory."""
    shape = (*info.shape[:-1], info.nbytes // math.prod(info.shape[:-1]))
    if placeholder:
        data = mx.zeros(shape, mx.uint8)
    else:
        data = mx.array(np.fromfile(info.path, np.uint8, info.nbytes, offset=info.offset).reshape(shape))
    return Tensor(info.type, info.shape[-1], data.view(FLOAT_TYPES[info.type]) if info.type in FLOAT_TYPES else data)


class Restorer:
    """Takes a file's tensors one at a time, and gives them back in the form that the original checkpoint had."""

    def __init__(self, architecture: Architecture, config: Json) -> None:
        self._architecture = architecture
        self._config = config
        self._waiting: dict[str, Tensor] = {}  # for the other half of a fused layer

    def restore(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return what one tensor becomes, still under GGUF's names: usually itself."""
        parts = self._fused(name, tensor) if self._config["model_type"] == "granitemoehybrid" else {name: tensor}
        split = {own: part for name, tensor in parts.items() for own, part in self._split(name, tensor).items()}
        return {name: self._with_values(name, self._in_order(name, tensor)) for name, tensor in split.items()}

    def _fused(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Granite's shared expert has one layer for its gate and up projections, and the file has two."""
        if not name.endswith(("ffn_gate_shexp.weight", "ffn_up_shexp.weight")):
            return {name: tensor}
        self._waiting[name] = tensor
        layer = name.rsplit(".", 2)[0]
        halves = [f"{layer}.ffn_{part}_shexp.weight" for part in ("gate", "up")]
        if not all(half in self._waiting for half in halves):
            return {}
        gate, up = map(self._waiting.pop, halves)
        if gate.type == up.type:
            whole = replace(gate, data=mx.concatenate([gate.data, up.data]))
        else:
            whole = Tensor.of_floats(mx.concatenate([gate.floats(), up.floats()]))
        return {f"{layer}.ffn_gate_up_shexp.weight": whole}

    def _split(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """The converter joins some layers that share their input."""
        stem = _stem(name)
        if stem == "ffn_gate_up_exps":
            first, second = "ffn_gate_exps", "ffn_up_exps"
        elif stem == "ssm_beta_alpha":
            first, second = "ssm_beta", "ssm_alpha"
        elif stem == "attn_qkv_gate":
            first, second = "attn_qkv", "attn_gate"
        else:
            return {name: tensor}
        rows = tensor.shape[-2]
        last = len(self._value_order(self._config["linear_value_head_dim"])) if second == "attn_gate" else rows // 2
        return {
            name.replace(stem, first): tensor.rows(np.arange(rows - last)),
            name.replace(stem, second): tensor.rows(np.arange(rows - last, rows)),
        }

    def _in_order(self, name: str, tensor: Tensor) -> Tensor:
        stem = _stem(name)
        config = self._config
        rows = tensor.shape[0]
        if self._architecture.interleaves_rope and stem in ("attn_q", "attn_k"):
            return tensor.rows(np.arange(rows).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).ravel())
        if not tiles_value_heads(config):
            return tensor
        if stem in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            order = self._value_order(config["linear_value_head_dim"])
        elif stem in ("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            order = self._value_order(1)
        else:
            return tensor
        before = rows - len(order)  # the rows of the queries and the keys
        if before < 0:
            raise ValueError(f"{name} has too few rows")
        return tensor.rows(np.concatenate([np.arange(before), before + order]))

    def _value_order(self, head_size: int) -> _Order:
        key_heads = self._config["linear_num_key_heads"]
        size = self._config["linear_num_value_heads"] * head_size
        return np.arange(size).reshape(-1, key_heads, head_size).swapaxes(0, 1).ravel()

    def _with_values(self, name: str, tensor: Tensor) -> Tensor:
        if _stem(name) == "ssm_a":
            return Tensor.of_floats(mx.log(-tensor.floats()))
        if self._config["model_type"] in ("gemma2", "gemma3_text") and name.endswith("norm.weight"):
            return Tensor.of_floats(tensor.floats() - 1)  # the model adds this one itself
        return tensor


def tiles_value_heads(config: Json) -> bool:
    """Return whether the gated delta rule's value heads were reordered.

    The checkpoint keeps those of one key head together. The file has the first of each key head, then the second.
    """
    return config.get("linear_num_value_heads") != config.get("linear_num_key_heads")


def _stem(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
