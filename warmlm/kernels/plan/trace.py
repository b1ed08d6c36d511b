"""Placeholders for a model's inputs and caches. One call of the model on them gives the graph that a plan records."""

from collections.abc import Sequence
from itertools import count

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache
from mlx_lm.models.ssm import compute_dt

from warmlm.kernels.backend import native
from warmlm.kernels.hooks import ATTENTION, Overrides
from warmlm.kernels.plan.nodes import KEYS, PlanRefused

# The columns of `TokenInput` in src/plan/span.h.
_TOKEN_ID = 0
_POSITION = 1
_ADAPTER = 2
_SECTIONS = 3


def token() -> mx.array:
    return _placeholder("Input", [], (1, 1), [_TOKEN_ID], mx.int32)


def adapter() -> mx.array:
    """Return the number of the token's LoRA adapter, or 0 for none."""
    return _placeholder("Input", [], (1, 1), [_ADAPTER], mx.int32)


def sections() -> mx.array:
    """Return the token's time, row and column, for multi-section RoPE."""
    return _placeholder("Input", [], (3, 1, 1), [_SECTIONS], mx.int32)


def substitute(x: mx.array, start: int = 0) -> mx.array:
    """Return `x`, or for a token that comes with an embedding, that embedding's columns from `start` on."""
    return _placeholder("Substitute", [x], x.shape, [start])


def attend_within_span(layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    """Stand in for an encoder's attention, in which a token sees its whole input and nothing is cached."""
    return _placeholder("SpanAttention", [queries, keys, values], values.shape)


class TracedAttention:
    """Takes the place of one layer's KV cache."""

    def __init__(self, index: int, window: int | None) -> None:
        self.offset = _placeholder("Input", [], (1,), [_POSITION], mx.int32)
        self.stored: mx.array | None = None
        self._parameters = [index, window or 0]
        self._fetched: list[mx.array] = []

    def make_mask(self, tokens: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        return _mask(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.stored is not None or keys.shape[::2] != (1, 1):
            raise PlanRefused("it does not cache one key for each token")
        self.stored = _placeholder("Store", [keys, values], (1,), self._parameters)
        for name, new in (("Keys", keys), ("Values", values)):
            shape = (1, new.shape[1], KEYS, new.shape[3])
            self._fetched.append(_placeholder(name, [self.stored], shape, self._parameters))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        keys, values = self._fetched
        return keys, values


def traced_states(layers: list[list[tuple[int, ...] | None]]) -> list[ArraysCache]:
    """Return a cache for each recurrent layer, from the shapes of its slots. Empty slots stay None."""
    numbers = count()
    caches = []
    for shapes in layers:
        cache = ArraysCache(len(shapes))
        cache.cache = [_placeholder("State", [], shape, [next(numbers)]) if shape else None for shape in shapes]
        caches.append(cache)
    return caches


def _attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    **_: object,
) -> mx.array:
    if k.shape[2] != KEYS or q.shape[::2] != (1, 1):
        raise PlanRefused("it attends to something other than its KV cache")
    inputs = [q, k, v, mask if isinstance(mask, mx.array) else _mask(None)]
    if sinks is not None:
        inputs.append(sinks)
    return _placeholder("Attention", inputs, (*q.shape[:3], v.shape[3]), [scale])


def _gated_delta_rule(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array, mask: None = None
) -> tuple[mx.array, mx.array]:
    return _linear_attention(state, q, k, v, g, beta)


def _mamba2(
    x: mx.array,
    a_log: mx.array,
    b: mx.array,
    c: mx.array,
    d: mx.array,
    dt: mx.array,
    dt_bias: mx.array,
    state: mx.array,
    time_step_limit: tuple[float, float],
    **_: None,
) -> tuple[mx.array, mx.array]:
    """Mamba 2 is linear attention, with C for the queries and B for the keys."""
    step = compute_dt(dt, dt_bias, time_step_limit)
    output, new_state = _linear_attention(state, c, b, step[..., None] * x, mx.exp(step * -mx.exp(a_log)))
    return output + x * d.reshape(-1, 1), new_state


def _linear_attention(
    state: mx.array, queries: mx.array, keys: mx.array, values: mx.array, *gates: mx.array
) -> tuple[mx.array, mx.array]:
    output = _placeholder("LinearAttention", [state, queries, keys, values, *gates], values.shape)
    return output, _placeholder("NextState", [output], state.shape)


# The functions of MLX and mlx-lm that become one node while a model is traced.
OVERRIDES: Overrides = {ATTENTION: _attention, "gated_delta_ops": _gated_delta_rule, "ssm_attn": _mamba2}


def _mask(window: int | None) -> mx.array:
    return _placeholder("Mask", [], (1, KEYS), [window or 0], mx.bool_)


def _placeholder(
    name: str,
    inputs: list[mx.array],
    shape: tuple[int, ...],
    parameters: Sequence[float] = (),
    dtype: mx.Dtype = mx.float32,
) -> mx.array:
    node: mx.array = native().plan.placeholder(name, inputs, shape, dtype, parameters)
    return node
