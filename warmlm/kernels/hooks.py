"""Replaces functions of MLX and mlx-lm, for the calling thread only. Other threads get the originals.

A function is hooked when a back end first overrides it, so a GPU keeps all but attention as they are.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import activations as nn_activations
from mlx_lm.models import activations, gated_delta, ssm

from warmlm.upstream import UnsupportedVersion, source_of_compiled

Function = Callable[..., object]
# Each takes the arguments of the function that it is named for. Returning None leaves the call to the original.
Overrides = Mapping[str, Function]

ATTENTION = "scaled_dot_product_attention"
_COMPILED_CALLS = "compile"
_HOMES = {
    ATTENTION: mx.fast,
    "layer_norm": mx.fast,
    "rms_norm": mx.fast,
    "rope": mx.fast,
    "gelu": nn,
    "gelu_approx": nn,
    "gelu_fast_approx": nn,
    "silu": nn,
    "swiglu": activations,
    "gated_delta_ops": gated_delta,
    "ssm_attn": ssm,
    "contiguous": mx,
    "split": mx,
    "stack": mx,
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.overrides: Overrides = {}
        self.compiles = True


_thread = _ThreadState()
_installing = threading.Lock()
_installed: set[str] = set()


@contextmanager
def building(device: mx.Device, overrides: Overrides) -> Iterator[None]:
    """Set this thread up to build a model's graph for `device`."""
    with uncompiled() if device == mx.cpu else nullcontext(), overriding(overrides):
        yield


@contextmanager
def overriding(overrides: Overrides) -> Iterator[None]:
    """Send this thread's calls of the hooked functions to `overrides`."""
    _install(overrides)
    outer = _thread.overrides
    _thread.overrides = {**outer, **overrides}
    try:
        yield
    finally:
        _thread.overrides = outer


@contextmanager
def suspended() -> Iterator[None]:
    """Set this thread's hooks aside, so that another model can run in the middle of a pass."""
    outer = (_thread.overrides, _thread.compiles)
    _thread.overrides, _thread.compiles = {}, True
    try:
        yield
    finally:
        _thread.overrides, _thread.compiles = outer


@contextmanager
def uncompiled() -> Iterator[None]:
    """Make this thread's calls of `mx.compile`d functions run the plain Python function.

    On a CPU, `mx.compile` runs a C++ compiler for each new graph, which a user's machine may not have.
    `mx.disable_compile` would not do, since it is one switch for all threads.
    """
    _install([_COMPILED_CALLS])
    outer = _thread.compiles
    _thread.compiles = False
    try:
        yield
    finally:
        _thread.compiles = outer


def _install(names: Iterable[str]) -> None:
    with _installing:
        for name in set(names) - _installed:
            if name == _COMPILED_CALLS:
                _hook_compiled_calls()
            else:
                _hook_function(name)
            _installed.add(name)


def _hook_function(name: str) -> None:
    original = getattr(_HOMES[name], name)

    def hooked(*args: object, **kwargs: object) -> object:
        override = _thread.overrides.get(name)
        result = override(*args, **kwargs) if override else None
        return original(*args, **kwargs) if result is None else result

    modules = sys.modules.copy()  # in one step, since another thread may be importing
    # A module that is already imported holds its own reference to the function.
    users = [module for path, module in modules.items() if path.startswith("mlx_lm.models.")]
    for module in (_HOMES[name], nn_activations, *users):
        if getattr(module, name, None) is original:
            setattr(module, name, hooked)


def _hook_compiled_calls() -> None:
    """Hook the class of MLX's transformed functions, which reaches those that were compiled before now too."""
    compiled = mx.compile(abs)
    if source_of_compiled(compiled) is not abs:
        raise UnsupportedVersion("mlx", "way to reach the source of a compiled function")
    kind: type = type(compiled)
    call_transformed = kind.__call__

    def call(transformed: Function, /, *args: object, **kwargs: object) -> object:
        plain = None if _thread.compiles else source_of_compiled(transformed)
        return plain(*args, **kwargs) if plain else call_transformed(transformed, *args, **kwargs)

    kind.__call__ = call  # type: ignore[method-assign]
