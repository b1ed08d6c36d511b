"""Holds the operations that the vision encoders share. They work on [patch, width] arrays, with no batch axis."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_approx", "gelu_new": "gelu_approx", "silu": "silu"}


def activation(name: str) -> Callable[[mx.array], mx.array]:
    """Return the function that a configuration names."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation {name} is not supported")
    # It is looked up at each call, since the CPU kernels replace MLX's functions.
    return lambda x: getattr(nn, _ACTIVATIONS[name])(x)


def attend(queries: mx.array, keys: mx.array, values: mx.array, scale: float, windows: int = 1) -> mx.array:
    """Attend both ways within each of several equal runs of patches. The arrays are [patch, head, size]."""
    count = queries.shape[0]
    by_head = [part.reshape(windows, -1, *part.shape[1:]).swapaxes(1, 2) for part in (queries, keys, values)]
    output = mx.fast.scaled_dot_product_attention(*by_head, scale=scale)
    return output.swapaxes(1, 2).reshape(count, -1)


def rotate(x: mx.array, positions: mx.array, periods: mx.array) -> mx.array:
    """Apply RoPE to [row, head, size], with a position for each row. Pair i turns by position / periods[i]."""
    turned = mx.fast.rope(
        x[:, :, None], x.shape[-1], traditional=False, base=None, scale=1.0, offset=positions, freqs=periods
    )
    return turned.squeeze(2)


def rope_periods(size: int, base: float) -> mx.array:
    """Return the periods of the pairs in `size` numbers."""
    return base ** (mx.arange(0, size, 2, dtype=mx.float32) / size)


def average_pool(x: mx.array, rows: int, columns: int, side: int) -> mx.array:
    """Average each square of side x side patches, in 32 bits."""
    squares = x.astype(mx.float32).reshape(rows // side, side, columns // side, side, -1)
    return squares.mean(axis=(1, 3)).flatten(0, 1)
