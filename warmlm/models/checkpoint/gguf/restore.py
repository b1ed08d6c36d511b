"""Undoes what a converter did to a GGUF file's tensors: how it joined and split them, their order and their values."""

from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import numpy as np

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.architectures import Architecture
from warmlm.models.checkpoint.gguf.tensors import Order, Tensor

Tensors = dict[str, Tensor]  # under GGUF's names


class Restorer:
    """Gives a file's tensors the form that the model's layers take. It reads none of them."""

    def __init__(self, architecture: Architecture, config: JsonObject) -> None:
        self._architecture = architecture
        self._config = config

    def restore(self, tensors: Tensors) -> Tensors:
        if self._config["model_type"] == "granitemoehybrid":
            tensors = _with_fused_shared_experts(tensors)
        parts = {own: part for name, tensor in tensors.items() for own, part in self._split(name, tensor).items()}
        return {name: self._with_values(name, self._in_order(name, tensor)) for name, tensor in parts.items()}

    def _split(self, name: str, tensor: Tensor) -> Tensors:
        """A converter joins some layers that share their input."""
        stem = _stem(name)
        if stem == "attn_kv_b":
            return self._latent_heads(name, tensor)
        rows = tensor.shape[-2] if len(tensor.shape) > 1 else tensor.shape[0]
        sizes = self._joined_sizes(name, rows)
        if not sizes:
            return {name: tensor}
        if min(sizes.values()) < 1:
            raise ValueError(f"{name} has too few rows")
        ends = accumulate(sizes.values())
        return {
            name.replace(stem, part): tensor.rows(np.arange(end - size, end))
            for (part, size), end in zip(sizes.items(), ends, strict=True)
        }

    def _joined_sizes(self, name: str, rows: int) -> dict[str, int]:
        """Return the rows of each layer that a tensor joins, or nothing if it is one layer."""
        config = self._config
        stem = _stem(name)
        if stem == "ffn_gate_up_exps":
            return {"ffn_gate_exps": rows - rows // 2, "ffn_up_exps": rows // 2}
        if stem == "ssm_beta_alpha":
            return {"ssm_beta": rows - rows // 2, "ssm_alpha": rows // 2}
        if stem == "attn_qkv_gate":
            values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
            return {"attn_qkv": rows - values, "attn_gate": values}
        if stem == "attn_qkv" and not self._architecture.mlx_name(name):
            values = config["num_key_value_heads"] * config["head_dim"]
            return {"attn_q": rows - 2 * values, "attn_k": values, "attn_v": values}
        return {}

    def _latent_heads(self, name: str, tensor: Tensor) -> Tensors:
        """Ollama's and older DeepSeek files have one matrix for latent attention's keys and values, head by head."""
        heads = self._config["num_attention_heads"]
        key_size = self._config["qk_nope_head_dim"]
        head_size = key_size + self._config["v_head_dim"]
        if tensor.shape[:-1] != (heads * head_size,):
            raise ValueError(f"{name} has the wrong number of rows")
        by_head = replace(tensor, shape=(heads, head_size, tensor.shape[-1]), extent=None)
        return {
            name.replace("attn_kv_b", "attn_k_b"): by_head.rows(np.arange(key_size)).transposed(),
            name.replace("attn_kv_b", "attn_v_b"): by_head.rows(np.arange(key_size, head_size)),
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

    def _value_order(self, head_size: int) -> Order:
        key_heads = self._config["linear_num_key_heads"]
        size = self._config["linear_num_value_heads"] * head_size
        return np.arange(size).reshape(-1, key_heads, head_size).swapaxes(0, 1).ravel()

    def _with_values(self, name: str, tensor: Tensor) -> Tensor:
        if _stem(name) == "ssm_a":
            return tensor.mapped(lambda decays: mx.log(-decays))
        if self._config["model_type"] in ("gemma2", "gemma3_text") and name.endswith("norm.weight"):
            return tensor.mapped(lambda weights: weights - 1)  # the model adds this one itself
        if name == "cls.output.weight" and self._config["model_type"] == "qwen3" and tensor.row_count == 2:
            return _first_row_less_second(tensor)
        return tensor


def tiles_value_heads(config: JsonObject) -> bool:
    """Return whether the gated delta rule's value heads were reordered.

    The checkpoint keeps those of one key head together. The file has the first of each key head, then the second.
    """
    return config.get("linear_num_value_heads") != config.get("linear_num_key_heads")


def _with_fused_shared_experts(tensors: Tensors) -> Tensors:
    """Granite's shared expert has one layer for its gate and up projections, and the file has two."""
    fused = dict(tensors)
    for gate in [name for name in tensors if name.endswith("ffn_gate_shexp.weight")]:
        up = fused.pop(gate.replace("ffn_gate", "ffn_up"))
        fused[gate.replace("ffn_gate", "ffn_gate_up")] = fused.pop(gate).followed_by(up)
    return fused


def _first_row_less_second(tensor: Tensor) -> Tensor:
    """A Qwen3 reranker's head has the output rows of "yes" and "no". Its one logit is their difference."""
    values = tensor.in_float32()
    return Tensor("F32", (1, tensor.shape[-1]), lambda start, end: values.read(0, 1) - values.read(1, 2))


def _stem(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
