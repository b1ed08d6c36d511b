"""Our kernels under the signatures of MLX's functions. Each gives None for what its kernel lacks."""

from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.hooks import ATTENTION, Overrides

FLOATS = (mx.float32, mx.float16, mx.bfloat16)


def overrides_for(tier: Any) -> Overrides:
    ops = _Ops(tier)
    return {name: getattr(ops, name) for name in (ATTENTION, "rms_norm", "rope", "silu", "gelu_approx", "swiglu")}


def takes_heads(*sizes: int) -> bool:
    return all(size and size % native().HEAD_MULTIPLE == 0 for size in sizes)


def _fits(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.ndim > 0 and x.size > 0


class _Ops:
    def __init__(self, tier: Any) -> None:
        self._tier, self._native = tier, native()

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float, **_: Any) -> Any:
        if not _fits(x) or (weight is not None and weight.shape != x.shape[-1:]):
            return None
        return self._tier.rms_norm(x, None if weight is None else weight.astype(mx.float32), eps)

    def silu(self, x: mx.array) -> Any:
        return self._tier.activate(self._native.Activation.silu, x, None) if _fits(x) else None

    def gelu_approx(self, x: mx.array) -> Any:
        return self._tier.activate(self._native.Activation.gelu_tanh, x, None) if _fits(x) else None

    def swiglu(self, gate: mx.array, x: mx.array) -> Any:
        if not (_fits(gate) and _fits(x) and gate.shape == x.shape):
            return None
        return self._tier.activate(self._native.Activation.silu, gate, x)

    def rope(
        self,
        a: mx.array,
        dims: int,
        *,
        traditional: bool,
        base: float | None,
        scale: float,
        offset: int | mx.array,
        freqs: mx.array | None = None,
        **_: Any,
    ) -> Any:
        if not _fits(a) or a.ndim != 4 or dims % 2 or not 0 < dims <= min(a.shape[3], self._native.MAX_ROTATION_DIMS):
            return None
        batch, heads, length, size = a.shape
        if (freqs is None) == (base is None) or (freqs is not None and freqs.shape != (dims // 2,)):
            return None
        positions = (offset if isinstance(offset, mx.array) else mx.array(offset)).astype(mx.int32).reshape(-1, 1)
        if length > 1:
            positions = positions + mx.arange(length, dtype=mx.int32)
        positions = mx.broadcast_to(positions, (batch, length))[..., None]
        frequencies = _frequencies(dims, base) if freqs is None else mx.reciprocal(freqs.astype(mx.float32))
        # A token's heads share their angles. Models have just made the opposite transpose, so this copies nothing.
        rows = a.swapaxes(1, 2).reshape(batch, length, heads * size)
        turned = self._tier.rope(rows, positions, frequencies, size, traditional, scale)
        return turned.reshape(batch, length, heads, size).swapaxes(1, 2)

    def scaled_dot_product_attention(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        *,
        scale: float,
        mask: str | mx.array | None = None,
        sinks: mx.array | None = None,
        **_: Any,
    ) -> Any:
        if not (_fits(q) and q.ndim == k.ndim == v.ndim == 4 and k.size and k.dtype in FLOATS and k.dtype == v.dtype):
            return None
        if (q.shape[0], q.shape[3], k.shape[:3]) != (k.shape[0], k.shape[3], v.shape[:3]) or q.shape[1] % k.shape[1]:
            return None
        if not takes_heads(k.shape[3], v.shape[3]):
            return None
        causal = isinstance(mask, str)
        full = mx.broadcast_to(mask, (*q.shape[:3], k.shape[2])) if isinstance(mask, mx.array) else None
        return self._tier.attend(q, k, v, scale, causal, full, sinks).swapaxes(1, 2)


@lru_cache(maxsize=16)
def _frequencies(dims: int, base: float) -> mx.array:
    return mx.array((float(base) ** (-np.arange(0, dims, 2) / dims)).astype(np.float32))
