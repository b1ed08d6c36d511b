"""Keeps MLX's own use of memory in step with the memory limit."""

import gc

import mlx.core as mx

from warmlm import machine
from warmlm.kernels.backend import Backend

_BUFFER_CACHE_SHARE = 1 / 32  # of the limit, which is half of the margin that the budget leaves


def limit_memory(backend: Backend, limit: int) -> int:
    """Return the memory limit within what the device can hold, and bound MLX's cache of freed buffers by it."""
    if not backend.on_gpu:
        return limit
    limit = backend.memory_within(limit)
    if backend.name == "metal":
        mx.set_wired_limit(limit)  # keeps the weights resident, as mlx-lm does
    mx.set_cache_limit(int(limit * _BUFFER_CACHE_SHARE))
    return limit


def release_memory() -> None:
    """Hand everything that is no longer used back to the system. Collecting garbage makes this slow."""
    gc.collect()
    release_freed_memory()


def release_freed_memory() -> None:
    """Hand back what MLX and the C library keep of memory that has been freed."""
    mx.clear_cache()
    machine.return_freed_memory()
