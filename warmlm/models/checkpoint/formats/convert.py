"""Turns a folder's tensors into ones that MLX computes with, or says why they can't be."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

import mlx.core as mx

from warmlm.models.checkpoint.formats import fp8, integers
from warmlm.models.checkpoint.formats.integers import Affine, Parts
from warmlm.models.checkpoint.formats.scheme import Scheme

Tensors = dict[str, mx.array]

_FP8 = "F8_E4M3"
_FLOATS = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}
# Activations and the KV cache are not rounded here, so their scales are of no use.
_ACTIVATION_SCALE = re.compile(r"(\.|_proj_)(activation|input|output|prob|q|k|v|kv)_(scale|zero_point)(_ub)?$")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_COMPRESSED_PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
_QUANTIZED_NAME = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|absmax|SCB)$|_proj_scale_inv$")
# mlx-lm splits this layer of latent attention, and would round the halves again.
_SPLIT_LAYER = "kv_b_proj"


def convert(tensors: Tensors, types: Mapping[str, str], scheme: Scheme | None) -> Tensors:
    """Return lazy tensors that are floats, or in MLX's formats. `types` has each tensor's type in its file.

    Raise `ValueError` with the name of a tensor that can't be read.
    """
    remaining = dict(tensors)
    converted: Tensors = {}
    if scheme:
        remaining = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALE.search(name)}
        dtype = _float_type(tensors, types)
        for name in list(remaining):
            try:
                converted |= _take_layer(remaining, name, types[name], scheme, dtype) if name in remaining else {}
            except KeyError as error:
                raise ValueError(f"{name} has no {error.args[0]} beside it") from None
            except (ValueError, IndexError, TypeError) as error:
                raise ValueError(f"{name} does not map, since {error}") from None
    for name in remaining:
        is_bytes = types[name] == _FP8 or (types[name] in ("I8", "U8") and name.endswith(".weight"))
        if is_bytes or _QUANTIZED_NAME.search(name):
            unexplained = "does not belong to that format" if scheme else "needs a quantization_config in config.json"
            raise ValueError(f"{name} is part of a quantised layer ({types[name]}), and {unexplained}")
    return remaining | converted


def _take_layer(tensors: Tensors, name: str, stored_type: str, scheme: Scheme, dtype: mx.Dtype) -> Tensors:
    """If `name` holds a layer's codes, take the layer's tensors out of `tensors`, and return them converted."""
    layer, _, part = name.rpartition(".")

    def take(parts: tuple[str, ...]) -> Parts:
        return {part: tensors.pop(f"{layer}.{part}") for part in parts if f"{layer}.{part}" in tensors}

    def affine(read: Callable[[Parts, Scheme], Affine], parts: tuple[str, ...]) -> Tensors:
        stored = read(take(parts), scheme)
        ours = stored.to_mlx(scheme.group_size, dtype)
        if layer.endswith(_SPLIT_LAYER):
            group_size = ours["weight"].shape[1] * 32 // stored.bits // ours["scales"].shape[1]
            ours = {"weight": mx.dequantize(ours["weight"], ours["scales"], ours["biases"], group_size, stored.bits)}
        return {f"{layer}.{part}": tensor for part, tensor in ours.items()}

    if scheme.layout != "scaled":
        read = integers.from_gptq if scheme.layout == "gptq" else integers.from_awq
        return affine(read, _GPTQ_PARTS) if part == "qweight" else {}
    scale = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors), None)
    if stored_type == _FP8 and scale:
        return {name: fp8.decode(tensors.pop(name), tensors.pop(scale), scheme.block, dtype)}
    if stored_type == _FP8 and part == "weight":
        raise KeyError("scale")
    if (part, stored_type) == ("weight_packed", "U8") and scheme.bits == 4:
        parts = take(_COMPRESSED_PARTS)  # MXFP4, which MLX has too
        return {f"{layer}.weight": parts["weight_packed"].view(mx.uint32), f"{layer}.scales": parts["weight_scale"]}
    if part == "weight_packed":
        return affine(integers.from_packed, _COMPRESSED_PARTS)
    if (part, stored_type) == ("weight", "I8") and scheme.bits:
        return affine(integers.from_int8, _COMPRESSED_PARTS)
    return {}


def _float_type(tensors: Tensors, types: Mapping[str, str]) -> mx.Dtype:
    """Return the type of the weights that are not quantised. With two types, MLX would compute in float32."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if types[name] in _FLOATS and name.endswith(".weight"):
            sizes[types[name]] += tensor.size
    return _FLOATS[sizes.most_common(1)[0][0]] if sizes else mx.bfloat16
