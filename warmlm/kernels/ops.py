"""Our kernels under the signatures of MLX's functions. Each returns None for a call that it can't run."""

from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.hooks import ATTENTION, Overrides

FLOATS = (mx.float32, mx.float16, mx.bfloat16)

_ROUNDED_KEYS = 256  # with fewer, attention is too small a part of an encoder to trade precision for

# MLX's name for each activation, and its name in src/tier/elementwise.h.
_ACTIVATIONS = {
    "gelu": "GELU",
    "gelu_approx": "GELUTanh",
    "gelu_fast_approx": "GELUSigmoid",
    "silu": "SiLU",
    "swiglu": "SwiGLU",
}


def overrides_for(tier: Any, *, may_round: bool = False) -> Overrides:
    """Return the hooks for a tier. With `may_round`, unmasked attention rounds to 16 bits if that is quicker."""
    ops = _Ops(tier, may_round)
    return {
        ATTENTION: ops.attend,
        "layer_norm": ops.layer_norm,
        "rms_norm": ops.rms_norm,
        "rope": ops.rope,
        **{name: partial(ops.activate, function) for name, function in _ACTIVATIONS.items()},
    }


def _fits(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.ndim > 0 and x.size > 0


def _as_float32(x: mx.array | None) -> mx.array | None:
    return None if x is None else x.astype(mx.float32)


class _Ops:
    def __init__(self, tier: Any, may_round: bool) -> None:
        self._tier = tier
        self._may_round = may_round

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float, **_: object) -> object:
        if not _fits(x) or (weight is not None and weight.shape != x.shape[-1:]):
            return None
        return self._tier.rms_norm(x, _as_float32(weight), eps)

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, **_: object
    ) -> object:
        if not _fits(x) or any(each is not None and each.shape != x.shape[-1:] for each in (weight, bias)):
            return None
        scale = mx.ones(x.shape[-1:]) if weight is None else weight.astype(mx.float32)
        return self._tier.layer_norm(x, scale, _as_float32(bias), eps)

    def activate(self, function: str, x: mx.array, *factors: mx.array) -> object:
        operands = [x, *factors]
        if not all(_fits(each) and each.shape == x.shape for each in operands):
            return None
        return self._tier.elementwise(function, operands)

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
        **_: object,
    ) -> object:
        if not _fits(a) or a.ndim != 4 or dims % 2 or not 0 < dims <= min(a.shape[3], native().MAX_ROTATION_DIMS):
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

    def attend(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        *,
        scale: float,
        mask: str | mx.array | None = None,
        sinks: mx.array | None = None,
        **_: object,
    ) -> object:
        if not (_fits(q) and q.ndim == k.ndim == v.ndim == 4 and v.size and k.dtype in FLOATS and k.dtype == v.dtype):
            return None
        if (q.shape[0], q.shape[3], k.shape[:3]) != (k.shape[0], k.shape[3], v.shape[:3]) or q.shape[1] % k.shape[1]:
            return None
        causal = isinstance(mask, str)
        full = mx.broadcast_to(mask, (*q.shape[:3], k.shape[2])) if isinstance(mask, mx.array) else None
        may_round = self._may_round and mask is None and sinks is None and k.shape[2] >= _ROUNDED_KEYS
        has_small_scores = scale * q.shape[-1] ** 0.5 < 1.01  # Gemma 4 does not scale them down, and would lose more
        in_bf16 = may_round and has_small_scores and self._tier.has_bf16_attention
        in_int16 = may_round and not in_bf16 and k.dtype == mx.float32 and self._tier.has_int16_attention
        return self._tier.attend(q, k, v, scale, causal, full, sinks, in_bf16, in_int16).swapaxes(1, 2)


@lru_cache(maxsize=16)
def _frequencies(dims: int, base: float) -> mx.array:
    return mx.array((float(base) ** (-np.arange(0, dims, 2) / dims)).astype(np.float32))
