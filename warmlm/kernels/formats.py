"""Matches a layer's arrays to an entry in the kernels' table of weight formats, src/weights/formats.h."""

from dataclasses import dataclass
from functools import cache
from math import prod

import mlx.core as mx
from mlx import nn

from warmlm.kernels.backend import native

FLOAT_MODES = {mx.float32: "f32", mx.float16: "f16", mx.bfloat16: "bf16"}
# A layer in one of these modes has a single array, `weight`: the file's blocks, as bytes.
GGUF_TYPES = frozenset(
    ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "gguf_mxfp4"]
)
# An nvfp4 tensor's global scale is its largest value. This is the largest block scale times the largest code.
_NVFP4_LARGEST = 448 * 6


class UnsupportedFormat(Exception):
    """The kernels can't run a layer's weights. The message says why."""


@dataclass(frozen=True)
class Format:
    """One entry of the table."""

    index: int
    mode: str
    bits: int
    block_columns: int
    block_bytes: int


@dataclass(frozen=True)
class Source:
    """A layer's weights as its checkpoint has them: `count` matrices of `rows` by `columns`."""

    format: Format
    count: int
    rows: int
    columns: int
    weight: mx.array
    scales: mx.array | None
    biases: mx.array | None
    global_scale: mx.array | None

    def gains(self) -> list[float]:
        """Return the factor of each matrix, or nothing if they have none."""
        if self.global_scale is None:
            return []
        gains = mx.broadcast_to(self.global_scale.flatten() / _NVFP4_LARGEST, (self.count,))
        return [float(gain) for gain in gains]


@cache
def formats() -> list[Format]:
    """Return the table of src/weights/formats.h."""
    return [Format(index, *entry) for index, entry in enumerate(native().formats())]


def source_of(layer: nn.Module) -> Source:
    """Describe a layer's weights without reading them. Raise `UnsupportedFormat` if no kernel fits."""
    weight: mx.array = layer["weight"]
    entry = _format_of(layer)
    if weight.ndim < 2 or not weight.size:
        raise UnsupportedFormat(f"its weights have the shape {weight.shape}")
    *matrices, rows, stored = weight.shape
    row_bytes = stored * weight.itemsize
    columns = row_bytes * entry.block_columns // entry.block_bytes
    if entry.mode not in FLOAT_MODES.values() and row_bytes % entry.block_bytes:
        raise UnsupportedFormat(f"its rows are not whole blocks of {entry.mode}")
    scales, biases = _scales_of(layer, entry, (*matrices, rows, columns // entry.block_columns))
    return Source(entry, prod(matrices), rows, columns, weight, scales, biases, layer.get("global_scale"))


def _format_of(layer: nn.Module) -> Format:
    dtype = layer["weight"].dtype
    mode = getattr(layer, "mode", None) or FLOAT_MODES.get(dtype, str(dtype))
    candidates = [entry for entry in formats() if entry.mode == mode]
    if hasattr(layer, "mode") and mode not in GGUF_TYPES:
        size = (layer.bits, layer.group_size)
        candidates = [entry for entry in candidates if (entry.bits, entry.block_columns) == size]
        mode = f"{mode} at {layer.bits} bits in groups of {layer.group_size}"
    if not candidates:
        raise UnsupportedFormat(f"there is no kernel for {mode}")
    return candidates[0]


def _scales_of(layer: nn.Module, entry: Format, shape: tuple[int, ...]) -> tuple[mx.array | None, mx.array | None]:
    """Return the scales and biases, if the format stores them apart, after checking that they cover every block."""
    if entry.mode in GGUF_TYPES or entry.mode in FLOAT_MODES.values():
        return None, None
    scales = layer.get("scales")
    if scales is None or scales.shape != shape:
        raise UnsupportedFormat(f"its scales do not have the shape {shape}")
    if entry.mode != "affine":
        if scales.dtype != mx.uint8:
            raise UnsupportedFormat(f"its scales are {scales.dtype}, where {entry.mode} has bytes")
        return scales, None
    biases = layer.get("biases")
    if biases is None or biases.shape != shape:
        raise UnsupportedFormat(f"its biases do not have the shape {shape}")
    if scales.dtype != biases.dtype or scales.dtype not in FLOAT_MODES:
        return scales.astype(mx.float32), biases.astype(mx.float32)
    return scales, biases
