"""The one place where functions of MLX and mlx-lm are replaced. Other threads, and other code, get the originals."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import activations as nn_activations
from mlx_lm.models import activations, gated_delta, ssm

Function = Callable[..., object]
# Each takes the arguments of the function that it is named for. Returning None leaves the call to the original.
Overrides = Mapping[str, Function]

ATTENTION = "scaled_dot_product_attention"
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
}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.overrides: Overrides = {}
        self.compiles = True


_thread = _ThreadState()
_installing = threading.Lock()
_installed = threading.Event()


@contextmanager
def building(device: mx.Device, overrides: Overrides) -> Iterator[None]:
    """Set this thread up to build a model's graph for `device`."""
    with uncompiled() if device == mx.cpu else nullcontext(), overriding(overrides):
        yield


@contextmanager
def overriding(overrides: Overrides) -> Iterator[None]:
    """Send this thread's calls of the hooked functions to `overrides`."""
    _install()
    outer = _thread.overrides
    _thread.overrides = {**outer, **overrides}
    try:
        yield
    finally:
        _thread.overrides = outer


@contextmanager
def uncompiled() -> Iterator[None]:
    """Make this thread's calls of `mx.compile`d functions run the plain Python function.

    On a CPU, `mx.compile` runs a C++ compiler for each new graph, which a user's machine may not have.
    `mx.disable_compile` would not do, since it is one switch for all threads.
    """
    _install()
    outer = _thread.compiles
    _thread.compiles = False
    try:
        yield
    finally:
        _thread.compiles = outer


def _install() -> None:
    with _installing:
        if not _installed.is_set():
            _hook_functions()
            _hook_compiled_calls()
            _installed.set()


def _hook_functions() -> None:
    modules = sys.modules.copy()  # in one step, since another thread may be importing
    # A module that is already imported holds its own reference to each function.
    users = [module for name, module in modules.items() if name.startswith("mlx_lm.models.")]
    for name, home in _HOMES.items():
        original = getattr(home, name)
        hooked = _hook(name, original)
        for module in (home, nn_activations, *users):
            if getattr(module, name, None) is original:
                setattr(module, name, hooked)


def _hook(name: str, original: Function) -> Function:
    def hooked(*args: object, **kwargs: object) -> object:
        override = _thread.overrides.get(name)
        result = override(*args, **kwargs) if override else None
        return original(*args, **kwargs) if result is None else result

    return hooked


def _hook_compiled_calls() -> None:
    """Hook the class of MLX's transformed functions, which reaches those that were compiled before now too."""
    kind: type = type(mx.compile(abs))
    call_transformed = kind.__call__

    def call(transformed: Function, /, *args: object, **kwargs: object) -> object:
        plain = None if _thread.compiles else _source_of_compiled(transformed)
        return plain(*args, **kwargs) if plain else call_transformed(transformed, *args, **kwargs)

    kind.__call__ = call  # type: ignore[method-assign]


def _source_of_compiled(transformed: Function) -> Function | None:
    """Return the function that `mx.compile` was given, or None for another transform, such as `mx.grad`.

    MLX has no attribute for it, but shows the garbage collector its class, captured inputs and outputs, and source.
    """
    match gc.get_referents(transformed):
        case [_, None, None, source]:
            plain: Function = source
            return plain
    return None
