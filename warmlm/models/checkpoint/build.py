"""Builds a model from a configuration and safetensors that are already read.

These are the steps of mlx-lm's `load_model`, which takes only a folder and picks the files in it by itself.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.formats.convert import Tensors
from warmlm.models.checkpoint.formats.layers import settle
from warmlm.models.checkpoint.formats.scheme import Scheme
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families.table import ArgsClass, classes_for
from warmlm.models.weights import weights_of

# MLX's formats whose scales are bytes, by their bits and group size.
_FLOAT_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


def build_model(config: JsonObject, tensors: Tensors, scheme: Scheme | None, kind: Kind, folder: Path) -> nn.Module:
    """Return the model, with lazy weights. A config that names a `model_file` runs that code from `folder`.

    The model's class may change `config` in place.
    """
    is_converted = scheme is not None and scheme.layout != "mlx-lm"
    if is_converted:
        config["quantization_config"] = None
    elif "quantization_config" in (config.get("text_config") or {}):
        config.setdefault("quantization_config", config["text_config"]["quantization_config"])
    model, tensors = sanitized(config, tensors, kind, folder)
    if is_converted:
        tensors = settle(tensors, weights_of(model))

    if scheme and scheme.name == "bitnet":
        from mlx_lm.models.bitlinear_layers import bitnet_quantize

        bitnet_quantize(model, config["quantization_config"])
    elif scheme or config.get("quantization"):
        _quantize_layers(model, tensors, config.get("quantization") or {})
    if config.get("quantize_activations"):
        _quantize_activations(model)
    model.eval()
    model.load_weights(list(tensors.items()))
    return model


def sanitized(config: JsonObject, tensors: Tensors, kind: Kind, folder: Path) -> tuple[nn.Module, Tensors]:
    """Return a model that has no weights yet, and the tensors under the names that it has for them."""
    model_file = config.get("model_file")
    build, args_class = _classes_in(folder / model_file) if model_file else classes_for(config, kind)
    model = build(args_class.from_dict(config))
    return model, model.sanitize(tensors) if hasattr(model, "sanitize") else tensors


def _classes_in(path: Path) -> tuple[Callable[..., nn.Module], ArgsClass]:
    spec = importlib.util.spec_from_file_location("custom_model", path)
    if not (spec and spec.loader):
        raise ValueError(f"its model_file, {path.name}, is not a Python file")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs


def _quantize_layers(model: nn.Module, tensors: Tensors, stated: JsonObject) -> None:
    """Replace each layer whose tensors are quantised. Its format is stated under its path, or shown by its tensors."""

    def format_of(path: str, layer: nn.Module) -> JsonObject | bool:
        if path in stated:
            own: JsonObject | bool = stated[path]
            return own
        if not hasattr(layer, "to_quantized") or f"{path}.scales" not in tensors:
            return False
        inferred = _format_shown(path, layer.weight.shape[-1], tensors)
        return inferred | {"global_scale": True} if f"{path}.global_scale" in tensors else inferred

    usual = {key: stated[key] for key in ("group_size", "bits", "mode") if key in stated}
    nn.quantize(model, class_predicate=format_of, **usual)


def _format_shown(path: str, inputs: int, tensors: Tensors) -> JsonObject:
    """Return the format that the tensors of a quantised layer show. The layer has `inputs` columns."""
    scales = tensors[f"{path}.scales"]
    bits = 32 * tensors[f"{path}.weight"].shape[-1] // inputs
    group_size = inputs // scales.shape[-1]
    mode = _FLOAT_MODES.get((bits, group_size)) if scales.dtype == mx.uint8 else "affine"
    if not mode:
        raise ValueError(f"{path} has {bits} bits in groups of {group_size}, which is no format of MLX's")
    return {"group_size": group_size, "bits": bits, "mode": mode}


def _quantize_activations(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        if not isinstance(layer, nn.QuantizedLinear):
            continue
        if layer.mode not in ("nvfp4", "mxfp8") or "bias" in layer:
            raise ValueError(f"quantize_activations needs nvfp4 or mxfp8 layers without a bias, and {path} is not one")
        outputs, words = layer.weight.shape
        replacement = nn.QQLinear(words * 32 // layer.bits, outputs, layer.group_size, layer.bits, layer.mode)
        model.update_modules(tree_unflatten([(path, replacement)]))
