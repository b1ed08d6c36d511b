"""Chooses each layer's format for --quantize, and rounds weights to it without calibration."""

import mlx.core as mx
from mlx import nn

BITS = (3, 4, 5, 6, 8)
GROUP_SIZE = 64

Formats = dict[str, dict[str, int]]  # the `bits` and `group_size` of each layer, by its path

_SMALL_GROUP_SIZE = 32  # for a layer whose width the usual group does not divide
# The bits that a calibrated model gives to its most sensitive layers, by the bits of the others.
_VOCABULARY_BITS = {3: 5, 4: 6, 5: 6, 6: 8}
_SENSITIVE_BITS = {"v_proj": {3: 4, 4: 5, 5: 6}, "down_proj": {3: 4, 4: 5}}


def uniform_formats(model: nn.Module, bits: int) -> Formats:
    """Return the same bits for every quantisable layer, except where the model's `quant_predicate` differs."""
    formats = {}
    for path, layer in model.named_modules():
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % _SMALL_GROUP_SIZE:
            continue
        if layer.weight.shape[-1] % GROUP_SIZE:
            formats[path] = {"group_size": _SMALL_GROUP_SIZE, "bits": bits}
            continue
        wanted = model.quant_predicate(path, layer) if getattr(model, "quant_predicate", None) else True
        if wanted:
            formats[path] = wanted if isinstance(wanted, dict) else {"group_size": GROUP_SIZE, "bits": bits}
    return formats


def mixed_formats(model: nn.Module, bits: int) -> Formats:
    """Return formats that give more bits to the layers whose errors matter most."""
    formats = uniform_formats(model, bits)
    for path, own in formats.items():
        more = _VOCABULARY_BITS if is_vocabulary(path) else _SENSITIVE_BITS.get(path.rpartition(".")[2], {})
        formats[path] = own | {"bits": more.get(own["bits"], own["bits"])}
    return formats


def is_vocabulary(path: str) -> bool:
    """Return whether a layer is the token embedding or the output layer."""
    return path.endswith(("embed_tokens", "lm_head"))


def formats_of(model: nn.Module) -> Formats:
    """Return the formats that a quantised model's layers have."""
    layers = [(path, layer) for path, layer in model.named_modules() if "scales" in layer]
    return {path: {"group_size": layer.group_size, "bits": layer.bits} for path, layer in layers}


def quantize(model: nn.Module, bits: int) -> None:
    """Round each weight to the nearest level, lazily."""
    round_to(model, uniform_formats(model, bits))


def round_to(model: nn.Module, formats: Formats) -> None:
    nn.quantize(model, class_predicate=lambda path, layer: formats.get(path, False))


def match_stored_formats(model: nn.Module, stored: dict[str, mx.array], mode: str = "affine") -> None:
    """Give each layer that is stored quantised the format that its tensors show. One with biases is always affine."""

    def format_of(path: str, layer: nn.Module) -> bool | dict[str, int | str]:
        if f"{path}.scales" not in stored:
            return False
        width = layer.weight.shape[-1]
        return {
            "bits": stored[f"{path}.weight"].shape[-1] * 32 // width,
            "group_size": width // stored[f"{path}.scales"].shape[-1],
            "mode": "affine" if f"{path}.biases" in stored else mode,
        }

    nn.quantize(model, class_predicate=format_of)
