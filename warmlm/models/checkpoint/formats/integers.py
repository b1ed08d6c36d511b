"""Rearranges integer weights into MLX's affine format, lazily. No weight is rounded again.

Every format here means `(code - zero) * scale`, and MLX's means `code * scale + bias`. Each function raises
`ValueError` for a layer that does not map.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from warmlm.models.checkpoint.formats.fp8 import block_length
from warmlm.models.checkpoint.formats.scheme import PACKED_BITS, Scheme

Parts = dict[str, mx.array]  # one layer's tensors, by the last part of their names

_WORD_BITS = 32
_MLX_GROUP_SIZES = (128, 64, 32)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of 8 neighbouring codes is within its word


@dataclass(frozen=True)
class Affine:
    """One layer, whose rows are its outputs."""

    words: mx.array  # each row's codes, as a little-endian stream of bits
    bits: int
    scales: mx.array  # [row, group]
    zeros: mx.array | int
    group_of_column: mx.array | None = None  # as the file states it

    def to_mlx(self, stated_group_size: int, dtype: mx.Dtype) -> Parts:
        """Return the layer's `weight`, `scales` and `biases`. A group that MLX lacks becomes several of MLX's."""
        if self.words.ndim != 2 or self.scales.ndim != 2 or len(self.scales) != len(self.words):
            raise ValueError(f"its scales have the shape {self.scales.shape}")
        columns = self.words.shape[1] * _WORD_BITS // self.bits
        group_size = block_length(columns, self.scales.shape[1], stated_group_size)
        stated_groups = self.group_of_column
        if stated_groups is not None and not mx.array_equal(stated_groups, mx.arange(columns) // group_size):
            raise ValueError("its columns are grouped in activation order")
        size = next((size for size in _MLX_GROUP_SIZES if math.gcd(group_size, columns) % size == 0), None)
        if size is None:
            raise ValueError(f"it has {columns} columns in groups of {group_size}, and MLX needs multiples of 32")

        def for_mlx_groups(values: mx.array) -> mx.array:
            return mx.contiguous(mx.repeat(values.astype(dtype), group_size // size, axis=1)[:, : columns // size])

        scales = self.scales.astype(dtype).astype(mx.float32)  # the biases have to match the scales as rounded
        return {
            "weight": self.words,
            "scales": for_mlx_groups(scales),
            "biases": for_mlx_groups(-(scales * self.zeros)),
        }


def from_gptq(parts: Parts, scheme: Scheme) -> Affine:
    """GPTQ packs the codes along the inputs, and the zero points along the outputs. Layers may differ in bits."""
    words = _words(parts["qweight"])
    bits = _bits(parts["qzeros"].shape[-1], words.shape[1])
    zeros = (_unpack(parts["qzeros"], bits) + scheme.zero_offset) & (2**bits - 1)
    return Affine(mx.contiguous(words.T), bits, parts["scales"].T, zeros.T, parts.get("g_idx"))


def from_awq(parts: Parts, scheme: Scheme) -> Affine:
    """AWQ packs both along the outputs, 8 to a word, in an order of its own."""

    def unpack_transposed(words: mx.array) -> mx.array:
        by_word = _unpack(words, 4).reshape(len(words), -1, len(_AWQ_PLACES))
        return by_word[..., mx.array(_AWQ_PLACES)].flatten(1).T

    codes = unpack_transposed(parts["qweight"])
    words = mx.contiguous(codes[:, 0::2] | (codes[:, 1::2] << 4)).view(mx.uint32)
    zeros = unpack_transposed(parts["qzeros"]) if "qzeros" in parts else 8
    return Affine(words, 4, parts["scales"].T, zeros)


def from_packed(parts: Parts, scheme: Scheme) -> Affine:
    """compressed-tensors packs the codes as MLX does. It adds half their range to them, and to packed zero points."""
    words = _words(parts["weight_packed"])
    bits = _bits(words.shape[1], int(parts["weight_shape"][-1]))
    return _with_signed_zeros(words, bits, parts)


def from_int8(parts: Parts, scheme: Scheme) -> Affine:
    """compressed-tensors' int-quantized has a signed byte for each weight. Flipping its top bit adds 128."""
    return _with_signed_zeros((parts["weight"].view(mx.uint8) ^ 128).view(mx.uint32), 8, parts)


def _with_signed_zeros(words: mx.array, bits: int, parts: Parts) -> Affine:
    def by_row(values: mx.array) -> mx.array:
        return mx.broadcast_to(values.reshape(-1, 1), (len(words), 1)) if values.ndim < 2 else values

    stated = parts.get("weight_zero_point")
    zeros: mx.array | int = 2 ** (bits - 1)
    if stated is not None and stated.dtype == mx.int32:
        zeros = _unpack(stated.T, bits).T[: len(words)]
    elif stated is not None:
        zeros = by_row(stated).astype(mx.float32) + zeros
    return Affine(words, bits, by_row(parts["weight_scale"]), zeros, parts.get("weight_g_idx"))


def _words(packed: mx.array) -> mx.array:
    if packed.dtype != mx.int32 or packed.ndim != 2:
        raise ValueError("its codes are not a matrix of 32-bit words")
    return packed.view(mx.uint32)


def _bits(words: int, codes: int) -> int:
    """Return the bits of each code, where this many words hold this many codes."""
    for bits in PACKED_BITS:
        if words * _WORD_BITS == codes * bits:
            return bits
    raise ValueError(f"it has {codes} codes in {words} words, which is not 2, 4 or 8 bits each")


def _unpack(words: mx.array, bits: int) -> mx.array:
    """Return a byte for each code of a matrix, with the lowest bits of a word first."""
    packed = mx.contiguous(_words(words)).view(mx.uint8)
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)
    codes: mx.array = (packed[..., None] >> shifts) & (2**bits - 1)
    return codes.flatten(1)
