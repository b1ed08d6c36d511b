"""Reads LoRA adapters from the folders that mlx-lm and PEFT write."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.safetensors import folder_fingerprint, read_tensors

_MLX_FILE = "adapters.safetensors"
_PEFT_FILE = "adapter_model.safetensors"
_MLX_TENSOR = re.compile(r"(.+)\.lora_([ab])")
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# With any of these, a PEFT adapter computes something other than base(x) + scale * up(down(x)).
_PEFT_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


@dataclass(frozen=True)
class LoRAWeights:
    """One layer's update, which adds `scale * x @ down.T @ up.T` to its output."""

    down: mx.array  # [rank, inputs]
    up: mx.array  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    path: Path
    config: JsonObject
    tensors: dict[str, mx.array]
    layers: dict[str, LoRAWeights]  # by the layer's path in the model that was trained
    from_mlx_lm: bool
    extra: str | None  # what it holds besides low-rank updates of linear layers

    def fingerprint(self) -> bytes:
        return folder_fingerprint(self.path)

    def layers_for(self, model: nn.Module) -> dict[str, LoRAWeights]:
        """Return the updates by the paths of this model's linear layers."""
        if self.extra:
            raise StartupError(f"the adapter in {self.path} has {self.extra}; merge it into the model, and serve that.")
        # transformers and mlx-lm nest the language model of a multimodal checkpoint in different ways.
        modules = {_WRAPPERS.sub("", path): (path, module) for path, module in model.named_modules()}
        fitted = {}
        for trained, weights in self.layers.items():
            path, layer = modules.get(_WRAPPERS.sub("", trained), ("", None))
            if not isinstance(layer, nn.Linear | nn.QuantizedLinear):
                raise self.misfit(f"the model has no linear layer {trained}")
            shape = (weights.up.shape[0], weights.down.shape[1])
            if shape != _shape_of(layer):
                raise self.misfit(f"{trained} is {shape} in the adapter, and {_shape_of(layer)} in the model")
            fitted[path] = weights
        return fitted

    def misfit(self, reason: str) -> StartupError:
        return StartupError(f"the adapter in {self.path} does not fit this model: {reason}.")


def read_adapter(folder: Path) -> Adapter:
    """Read an adapter's folder. Its tensors stay lazy."""
    config = read_json(folder / "adapter_config.json")
    try:
        if config and (folder / _MLX_FILE).is_file():
            return _read_mlx_lm(folder, config)
        if config and (folder / _PEFT_FILE).is_file():
            return _read_peft(folder, config)
    except (KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"the adapter in {folder} lacks a valid {one_line(error)}.") from None
    raise StartupError(
        f"{folder} is not an adapter: it needs adapter_config.json, and mlx-lm's {_MLX_FILE} or PEFT's {_PEFT_FILE}."
    )


def _read_mlx_lm(folder: Path, config: JsonObject) -> Adapter:
    tensors = read_tensors(folder / _MLX_FILE)
    layers = {}
    extra = None
    for name, tensor in tensors.items():
        match = _MLX_TENSOR.fullmatch(name)
        if not match or tensor.ndim != 2 or "embed" in name:
            extra = f"the tensor {name}"
        elif match[2] == "a":
            scale = float(config["lora_parameters"]["scale"])
            layers[match[1]] = _checked(match[1], tensor.T, tensors[f"{match[1]}.lora_b"].T, scale)
    return Adapter(folder, config, tensors, layers, from_mlx_lm=True, extra=extra)


def _read_peft(folder: Path, config: JsonObject) -> Adapter:
    tensors = read_tensors(folder / _PEFT_FILE)
    layers = {}
    extra = next((f"the option {name}" for name in _PEFT_VARIANTS if config.get(name)), None)
    for name, tensor in tensors.items():
        match = _PEFT_TENSOR.fullmatch(name)
        if not match or tensor.ndim != 2:
            extra = extra or f"the tensor {name}"
        elif match[2] == "A":
            scale = _peft_scale(config, match[1], rank=tensor.shape[0])
            layers[match[1]] = _checked(match[1], tensor, tensors[name.replace(".lora_A", ".lora_B")], scale)
    return Adapter(
        folder, config, tensors, layers, from_mlx_lm=False, extra=extra or (None if layers else "no tensors")
    )


def _peft_scale(config: JsonObject, path: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha = float(next(matching, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _checked(path: str, down: mx.array, up: mx.array, scale: float) -> LoRAWeights:
    if up.ndim != 2 or up.shape[1] != down.shape[0]:
        raise ValueError(f"pair of matrices for {path}")
    return LoRAWeights(down, up, scale)


def _shape_of(layer: nn.Module) -> tuple[int, int]:
    """Return a linear layer's outputs and inputs."""
    outputs, stored = layer.weight.shape
    return outputs, getattr(layer, "gguf_columns", stored * 32 // getattr(layer, "bits", 32))
