"""A KV cache at 4 or 8 bits on the graph path, in MLX's affine format.

Each group of a vector is first rotated by a Hadamard matrix, which spreads its few large channels over all of them.
"""

import mlx.core as mx

from warmlm.inference.kv.attention import KVLayer, Mask, PartShape, Storage, group_size

_FEW_QUERIES = 16  # with more, it is quicker to dequantise the cache for MLX's fused attention


class Dequantized(mx.array):
    """Dequantised keys or values. They are lazy, so `attend` can read the codes without computing them."""

    def __init__(self, parts: list[mx.array], bits: int) -> None:
        size = parts[0].shape[-1] * 32 // bits
        self.parts = parts
        self.format = (group_size(size), bits)
        codes, scales, biases = parts
        super().__init__(_rotated(mx.dequantize(codes, scales, biases, *self.format)))


class QuantizedKVLayer(KVLayer):
    """Its buffer has the codes, scales and biases of the keys, and then those of the values."""

    def encode(self, keys: mx.array, values: mx.array) -> list[Storage]:
        parts: list[Storage] = []
        for vectors, bits in zip(super().encode(keys, values), self.shape.bits, strict=True):
            parts += mx.quantize(_rotated(vectors.astype(self.shape.dtype)), group_size(vectors.shape[-1]), bits)
        return parts

    def decode(self, parts: list[Storage]) -> tuple[mx.array, mx.array]:
        key_bits, value_bits = self.shape.bits
        return Dequantized(parts[:3], key_bits), Dequantized(parts[3:], value_bits)

    def _part_shapes(self) -> list[PartShape]:
        shapes = []
        for size, bits in zip(self.shape.sizes, self.shape.bits, strict=True):
            for_each_group = PartShape(size // group_size(size), self.shape.dtype)
            shapes += [PartShape(size * bits // 32, mx.uint32), for_each_group, for_each_group]
        return shapes


def attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    *,
    scale: float,
    mask: Mask = None,
    sinks: mx.array | None = None,
    **_: object,
) -> mx.array | None:
    """Attend to a quantised cache without decoding it. Return None where MLX's own attention is the better way."""
    batch, heads, count, size = queries.shape
    if not (isinstance(keys, Dequantized) and isinstance(values, Dequantized)):
        return None
    if sinks is not None or count > _FEW_QUERIES:
        return None
    # The queries that share a head of the cache become rows of one product, so that the head is read once.
    rows = _rotated(queries * scale).reshape(batch, keys.shape[1], -1, size)
    scores = _product(rows, keys, transpose=True).reshape(batch, heads, count, -1)
    weights = mx.softmax(_masked(scores, mask), axis=-1, precise=True)
    outputs = _product(weights.reshape(*rows.shape[:3], -1), values, transpose=False)
    return _rotated(outputs).reshape(batch, heads, count, -1)


def _product(x: mx.array, cached: Dequantized, *, transpose: bool) -> mx.array:
    codes, scales, biases = cached.parts
    return mx.quantized_matmul(x, codes, scales, biases, transpose, *cached.format)


def _masked(scores: mx.array, mask: Mask) -> mx.array:
    if isinstance(mask, str):
        count, length = scores.shape[-2:]
        mask = mx.arange(length - count, length)[:, None] >= mx.arange(length)
    if mask is None:
        return scores
    return mx.where(mask, scores, mx.finfo(scores.dtype).min) if mask.dtype == mx.bool_ else scores + mask


def _rotated(vectors: mx.array) -> mx.array:
    """Rotate each group. A second rotation undoes the first."""
    if not vectors.size:
        return vectors
    return mx.hadamard_transform(vectors.reshape(-1, group_size(vectors.shape[-1]))).reshape(vectors.shape)
