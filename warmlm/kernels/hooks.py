"""The one place where MLX's functions are replaced. Other threads, and other code, get the originals."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import activations

# Each takes the arguments of the function that it is named for. Returning None leaves the call to MLX.
Overrides = Mapping[str, Callable[..., mx.array | None]]

ATTENTION = "scaled_dot_product_attention"
_HOMES = {
    ATTENTION: mx.fast,
    "rms_norm": mx.fast,
    "rope": mx.fast,
    "silu": nn,
    "gelu_approx": nn,
    "swiglu": activations,
}


class _Active(threading.local):
    def __init__(self) -> None:
        self.overrides: Overrides = {}


_active = _Active()


@contextmanager
def building(device: mx.Device, overrides: Overrides) -> Iterator[None]:
    with uncompiled() if device == mx.cpu else nullcontext(), overriding(overrides):
        yield


@contextmanager
def overriding(overrides: Overrides) -> Iterator[None]:
    _install()
    outer = _active.overrides
    _active.overrides = {**outer, **overrides}
    try:
        yield
    finally:
        _active.overrides = outer


@contextmanager
def uncompiled() -> Iterator[None]:
    """On a CPU, `mx.compile` runs a C++ compiler for each new graph, which a user's machine may not have.

    The switch is global, so it is off only while we build a graph. Results don't depend on it.
    """
    calls: list[None] = []
    probe = mx.compile(lambda x: (calls.append(None), x)[1])  # type: ignore[func-returns-value]
    for _ in range(2):
        probe(mx.array(0))
    mx.disable_compile()
    try:
        yield
    finally:
        if len(calls) == 1:  # it was on: MLX has no other way to ask
            mx.enable_compile()


@cache
def _install() -> None:
    models = [module for name, module in list(sys.modules.items()) if name.startswith("mlx_lm.models.")]
    for name, home in _HOMES.items():
        original = getattr(home, name)
        hooked = _hook(name, original)
        for module in (home, *models):  # a model that is already imported holds its own reference
            if getattr(module, name, None) is original:
                setattr(module, name, hooked)


def _hook(name: str, original: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def hooked(*args: Any, **kwargs: Any) -> mx.array:
        override = _active.overrides.get(name)
        result = override(*args, **kwargs) if override else None
        return original(*args, **kwargs) if result is None else result

    return hooked
