"""Writes a float checkpoint again as other libraries quantise it, and as the floats that those weights stand for."""

import json
import re
import shutil

import numpy as np
from safetensors.numpy import load_file

from support.loaded import change_json

_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64", "int8": "I8", "uint8": "U8"}
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(127), 8)
_E4M3 = np.where(_EXPONENTS, (8 + _MANTISSAS) * 2.0 ** (_EXPONENTS - 10), _MANTISSAS * 2.0**-9)


def save_typed(path, tensors):
    """A tensor is an array, or a type's name and an array of its bytes."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        stored_type, array = tensor if isinstance(tensor, tuple) else (_TYPES[tensor.dtype.name], tensor)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": stored_type, "shape": list(array.shape), "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def requantized(folder, encode, config, layers=r"_proj(_with_mqa)?\.weight$"):
    """Quantise `folder` in place, and return a copy that has the same values as floats.

    `encode` turns a weight into its layer's tensors, by the last part of their names, and their values.
    """
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-floats"))
    floats = load_file(folder / "model.safetensors")
    stored = dict(floats)
    for name in [name for name in floats if re.search(layers, name)]:
        parts, values = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        floats[name] = values.astype(np.float32)
    save_typed(plain / "model.safetensors", floats)
    save_typed(folder / "model.safetensors", stored)
    change_json(folder / "config.json", quantization_config=config)
    return plain


def fp8(scale_name="weight_scale_inv", block=(10**6, 10**6), scale_shape=None, stored_type="F8_E4M3", **more):
    def encode(weight):
        grid = [-(-size // length) for size, length in zip(weight.shape, block, strict=True)]
        scales = np.random.default_rng(0).uniform(0.002, 0.02, grid).astype(np.float32)
        rows, columns = np.indices(weight.shape)
        spread = scales[rows // block[0], columns // block[1]]
        codes = np.searchsorted(_E4M3, abs(weight) / spread).clip(0, 126)
        stored = (codes + 128 * (weight < 0)).astype(np.uint8)
        shaped = scales if scale_shape is None else scales.reshape(scale_shape)
        parts = {"weight": (stored_type, stored), **({scale_name: shaped} if scale_name else {}), **more}
        return parts, np.where(weight < 0, -1, 1) * _E4M3[codes] * spread

    return encode


def _integers(weight, bits, group_size, symmetric):
    """Return the codes, as [output, input], the zero points and scales, as [output, group], and their values."""
    random = np.random.default_rng(0)
    group_of = np.arange(weight.shape[1]) // group_size
    shape = (len(weight), group_of[-1] + 1)
    scales = (random.uniform(1, 2, shape) * abs(weight).max() / 2**bits).astype(np.float16)
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, shape)
    codes = (np.round(weight / scales[:, group_of]) + zeros[:, group_of]).clip(0, 2**bits - 1).astype(int)
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales[:, group_of].astype(np.float32)


def _pack(codes, bits, order=None):
    """Pack each row into words. `order` says which code of a word goes in each place, from the lowest."""
    by_word = codes.reshape(len(codes), -1, 32 // bits).astype(np.int64)
    by_word = by_word[..., order] if order else by_word
    return (by_word << np.arange(0, 32, bits)).sum(-1).astype(np.uint32).view(np.int32)


def gptq(bits=4, group_size=32, zero_offset=1, shuffled=False, zero_bias=False):
    def encode(weight):
        codes, zeros, scales, values = _integers(weight, bits, group_size, symmetric=False)
        groups = np.arange(weight.shape[1], dtype=np.int32) // group_size
        parts = {
            "qweight": _pack(codes, bits).T,
            "qzeros": _pack((zeros.T - zero_offset) % 2**bits, bits),
            "scales": scales.T,
            "g_idx": groups[::-1] if shuffled else groups,
        }
        return parts | ({"bias": np.zeros(len(weight), np.float16)} if zero_bias else {}), values

    return encode


def awq(group_size=64):
    def encode(weight):
        codes, zeros, scales, values = _integers(weight, 4, group_size, symmetric=False)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _pack(codes.T, 4, order), "qzeros": _pack(zeros.T, 4, order), "scales": scales.T}, values

    return encode


def pack_quantized(bits=4, group_size=32, symmetric=True):
    def encode(weight):
        codes, zeros, scales, values = _integers(weight, bits, group_size, symmetric)
        parts = {"weight_packed": _pack(codes, bits), "weight_scale": scales, "weight_shape": np.array(weight.shape)}
        return parts | ({} if symmetric else {"weight_zero_point": _pack(zeros.T, bits).T}), values

    return encode


def int8(weight):
    codes, zeros, scales, values = _integers(weight, 8, 10**6, symmetric=True)
    return {"weight": (codes - zeros).astype(np.int8), "weight_scale": scales}, values


def mxfp4(weight):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, weight.shape)
    exponents = random.integers(120, 123, (len(weight), weight.shape[1] // 32))
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    parts = {"weight_packed": _pack(codes, 4).view(np.uint8), "weight_scale": exponents.astype(np.uint8)}
    return parts, values * np.repeat(2.0 ** (exponents - 127), 32, axis=1)


def compressed(name, **weights):
    """Return compressed-tensors' configuration."""
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"} | weights}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": {"group_0": group}}
