"""Decodes ggml's quantised blocks with MLX operations, and maps them to the formats that MLX multiplies by.

The CPU kernels read the blocks as they are. This is for a GPU, and for stock MLX.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

GROUP_SIZE = 32

# The value of each 4-bit code, in the types that look their codes up.
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_MXFP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Decoded:
    """A tensor's blocks, in which each value is `code * scale + bias`."""

    codes: mx.array  # [block, value]
    scales: mx.array  # [block, group]
    biases: mx.array  # [block, group]

    def values(self) -> mx.array:
        grouped = self.codes.reshape(*self.scales.shape, -1).astype(mx.float32)
        return grouped * self.scales[..., None] + self.biases[..., None]


@dataclass(frozen=True)
class BlockType:
    values: int  # in a block
    nbytes: int  # of a block
    decode: Callable[[mx.array], Decoded]  # takes [block, byte]
    bits: int  # of the MLX format that it is mapped to
    exact: bool  # whether that format holds the same codes. If not, the values are rounded to it, with bits to spare


def dequantize(type_name: str, data: mx.array) -> mx.array:
    """Return the float32 values of rows of blocks."""
    return BLOCK_TYPES[type_name].decode(_blocks(type_name, data)).values().reshape(*data.shape[:-1], -1)


def to_mlx_format(type_name: str, data: mx.array, dtype: mx.Dtype) -> dict[str, mx.array]:
    """Return the `weight`, `scales` and `biases` of an MLX layer, with groups of 32 and the type's `bits`."""
    block_type = BLOCK_TYPES[type_name]
    blocks = _blocks(type_name, data)
    if type_name == "MXFP4":
        parts = {"weight": _pack(_fields(blocks[:, 1:], 4, 16), 4), "scales": blocks[:, 0]}
    elif block_type.exact:
        decoded = block_type.decode(blocks)
        weight = _pack(decoded.codes, block_type.bits)
        parts = {"weight": weight, "scales": decoded.scales.astype(dtype), "biases": decoded.biases.astype(dtype)}
    else:
        values = block_type.decode(blocks).values().reshape(-1, GROUP_SIZE).astype(dtype)
        rounded = mx.quantize(values, GROUP_SIZE, block_type.bits)
        parts = dict(zip(("weight", "scales", "biases"), rounded, strict=True))
    return {name: mx.contiguous(part.reshape(*data.shape[:-1], -1)) for name, part in parts.items()}


def mlx_bytes(type_name: str, values: int) -> int:
    """Return the size of what `to_mlx_format` makes of this many values, with scales and biases of 16 bits."""
    group_bytes = 1 if type_name == "MXFP4" else 4
    return values * BLOCK_TYPES[type_name].bits // 8 + values // GROUP_SIZE * group_bytes


def bytes_of_row(type_name: str, columns: int) -> int:
    block_type = BLOCK_TYPES[type_name]
    return columns // block_type.values * block_type.nbytes


def _blocks(type_name: str, data: mx.array) -> mx.array:
    return data.reshape(-1, BLOCK_TYPES[type_name].nbytes)


def _pack(codes: mx.array, bits: int) -> mx.array:
    """Pack codes as MLX does: one stream of bits, lowest first. Eight codes fill a whole number of bytes."""
    eights = codes.reshape(-1, 8).astype(mx.uint8)
    columns = []
    for byte in range(bits):
        column = mx.zeros(eights.shape[:1], mx.uint8)
        for index in range(8 * byte // bits, (8 * byte + 7) // bits + 1):
            shift = index * bits - 8 * byte
            column |= eights[:, index] << shift if shift >= 0 else eights[:, index] >> -shift
        columns.append(column)
    return mx.stack(columns, axis=1).reshape(-1).view(mx.uint32)


def _fields(data: mx.array, bits: int, run: int) -> mx.array:
    """Unpack bit fields. Each run of bytes gives its lowest fields first, then the next higher ones, and so on."""
    runs = data.reshape(data.shape[0], -1, 1, run)
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    fields: mx.array = (runs >> shifts) & ((1 << bits) - 1)
    return fields.reshape(data.shape[0], -1)


def _half(blocks: mx.array, offset: int) -> mx.array:
    return mx.contiguous(blocks[:, offset : offset + 2]).view(mx.float16).astype(mx.float32)


def _centered(codes: mx.array, scales: mx.array, zero: int) -> Decoded:
    return Decoded(codes, scales, -zero * scales)


def _looked_up(table: tuple[int, ...], data: mx.array, scales: mx.array) -> Decoded:
    return _centered(mx.array(table, mx.int8)[_fields(data, 4, 16)], scales, 0)


def _five_bit_codes(data: mx.array) -> mx.array:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q2_k(blocks: mx.array) -> Decoded:
    scales = _half(blocks, 80) * (blocks[:, :16] & 15)
    minimums = _half(blocks, 82) * (blocks[:, :16] >> 4)
    return Decoded(_fields(blocks[:, 16:80], 2, 32), scales, -minimums)


def _q3_k(blocks: mx.array) -> Decoded:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _centered(codes, _half(blocks, 108) * (scales.astype(mx.float32) - 32), 4)


def _with_six_bit_scales(blocks: mx.array, codes: mx.array) -> Decoded:
    """Q4_K and Q5_K pack eight scales and eight minimums into twelve bytes."""

    def unpack(first_four: mx.array, low_bits_of_the_rest: mx.array) -> mx.array:
        return mx.concatenate([first_four & 63, low_bits_of_the_rest | (first_four >> 6) << 4], axis=1)

    scales = _half(blocks, 0) * unpack(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minimums = _half(blocks, 2) * unpack(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return Decoded(codes, scales, -minimums)


def _q4_k(blocks: mx.array) -> Decoded:
    return _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: mx.array) -> Decoded:
    return _with_six_bit_scales(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: mx.array) -> Decoded:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centered(codes, _half(blocks, 208) * blocks[:, 192:208].view(mx.int8), 32)


def _iq4_xs(blocks: mx.array) -> Decoded:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _looked_up(_IQ4_VALUES, blocks[:, 8:], _half(blocks, 0) * (scales.astype(mx.float32) - 32))


def _mxfp4(blocks: mx.array) -> Decoded:
    scales = mx.power(2.0, blocks[:, :1].astype(mx.float32) - 128)  # the table holds twice each value
    return _looked_up(_MXFP4_VALUES, blocks[:, 1:], scales)


# MLX has neither groups of 16 nor a table of values, so the types that use those have no exact form in it.
BLOCK_TYPES = {
    "Q4_0": BlockType(
        32, 18, lambda blocks: _centered(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8), 4, exact=True
    ),
    "Q4_1": BlockType(
        32, 20, lambda blocks: Decoded(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)), 4, exact=True
    ),
    "Q5_0": BlockType(
        32, 22, lambda blocks: _centered(_five_bit_codes(blocks[:, 2:]), _half(blocks, 0), 16), 5, exact=True
    ),
    "Q5_1": BlockType(
        32,
        24,
        lambda blocks: Decoded(_five_bit_codes(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)),
        5,
        exact=True,
    ),
    "Q8_0": BlockType(32, 34, lambda blocks: _centered(blocks[:, 2:] ^ 128, _half(blocks, 0), 128), 8, exact=True),
    "Q2_K": BlockType(256, 84, _q2_k, 4, exact=False),
    "Q3_K": BlockType(256, 110, _q3_k, 5, exact=False),
    "Q4_K": BlockType(256, 144, _q4_k, 4, exact=True),
    "Q5_K": BlockType(256, 176, _q5_k, 5, exact=True),
    "Q6_K": BlockType(256, 210, _q6_k, 8, exact=False),
    "IQ4_NL": BlockType(
        32, 18, lambda blocks: _looked_up(_IQ4_VALUES, blocks[:, 2:], _half(blocks, 0)), 6, exact=False
    ),
    "IQ4_XS": BlockType(256, 136, _iq4_xs, 6, exact=False),
    "MXFP4": BlockType(32, 17, _mxfp4, 4, exact=True),
}
