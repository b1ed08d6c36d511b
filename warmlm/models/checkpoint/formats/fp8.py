"""Decodes FP8 weights to floats, lazily. MLX reads them as bytes, and has no product for them."""

import math

import mlx.core as mx

_EXPONENT_BIAS = 127


def decode(codes: mx.array, scale: mx.array, block: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Return E4M3 codes times their scales: one for all, or one for each expert, row, group or block.

    `block` is the rows and columns that the configuration says share a scale. Raise `ValueError` if none fit.
    """
    if scale.dtype == mx.uint8:  # an exponent alone (E8M0)
        scale = mx.power(2.0, scale.astype(mx.float32) - _EXPONENT_BIAS)
    grid = _as_grid(scale, codes.shape)
    *experts, rows, columns = codes.shape
    stated_rows, stated_columns = block or (0, 0)
    block_rows = block_length(rows, grid.shape[-2], stated_rows)
    block_columns = block_length(columns, grid.shape[-1], stated_columns)
    padding = [(0, 0)] * len(experts) + [(0, -rows % block_rows), (0, -columns % block_columns)]
    padded = mx.pad(codes, padding) if any(after for _, after in padding) else codes
    blocks = padded.reshape(*experts, grid.shape[-2], block_rows, grid.shape[-1], block_columns)
    # Each product is rounded once either way, and 16 bits take half the memory.
    product_type = dtype if grid.dtype == dtype else mx.float32
    products = mx.from_fp8(blocks, product_type) * grid[..., None, :, None].astype(product_type)
    return mx.contiguous(products.astype(dtype).reshape(padded.shape)[..., :rows, :columns])


def block_length(length: int, scales: int, stated: int) -> int:
    """Return how many of an axis's `length` weights share each of its scales. The last block may be shorter."""
    if stated and math.ceil(length / stated) == scales:
        return min(stated, length)
    if not scales or length % scales:
        raise ValueError(f"{scales} scales do not fit {length} weights")
    return length // scales


def _as_grid(scale: mx.array, shape: tuple[int, ...]) -> mx.array:
    """Give the scales as many axes as the weights have."""
    if len(shape) < 2 or not math.prod(shape):
        raise ValueError(f"weights of the shape {shape} are no matrix")
    if scale.size == 1:
        return scale.reshape([1] * len(shape))
    if scale.shape == shape[:1]:
        return scale.reshape(-1, *[1] * (len(shape) - 1))
    if scale.ndim == 2 * len(shape) and set(scale.shape[1::2]) == {1}:  # ModelOpt's blocks
        return scale.reshape(scale.shape[::2])
    if scale.ndim != len(shape) or scale.shape[:-2] != shape[:-2]:
        raise ValueError(f"scales of the shape {scale.shape} do not fit weights of the shape {shape}")
    return scale
