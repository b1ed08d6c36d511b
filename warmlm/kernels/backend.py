"""Chooses where the model runs: a GPU, one tier of our kernels, or stock MLX."""

import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx

from warmlm.errors import StartupError, one_line
from warmlm.origin import Origin

_MODULE = "warmlm.kernels._native"
GPUS = ("metal", "cuda")  # values of `Backend.name`
_REINSTALL = "reinstall warmlm with uv's --reinstall --no-cache, or pip's --force-reinstall --no-cache-dir"
_REBUILD = f"install a C++ compiler and Python's headers, then {_REINSTALL}"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightsKey:
    """Says where one model's packed weights may be kept, so that they can be mapped."""

    folder: Path
    digest: str  # changes whenever the model's weights do
    origin: Origin | None = None
    verify: Callable[[], None] = lambda: None  # raises if the model's files have changed since it was opened


@dataclass(frozen=True)
class Backend:
    name: str  # as /health gives it
    device: mx.Device
    tier: Any = None  # our kernels for one instruction set
    advice: str | None = None  # why this is the slow path, and how to get the fast one
    weights_key: WeightsKey | None = None  # for one model; without it, packed weights are private memory

    @property
    def on_gpu(self) -> bool:
        return self.name in GPUS

    def memory_within(self, limit: int) -> int:
        """Return a memory limit, cut to what the device can hold. Past its recommended working set, Metal pages."""
        if not self.on_gpu:
            return limit
        return min(limit, metal_working_set() or int(mx.device_info()["total_memory"]))


def metal_working_set() -> int | None:
    return int(mx.device_info()["max_recommended_working_set_size"]) if mx.metal.is_available() else None


class KernelsUnavailable(Exception):
    pass


@cache
def native() -> Any:
    """The compiled module."""
    spec = find_spec(_MODULE)  # in an editable install it is not beside this file
    if not (spec and spec.origin and (stamp := Path(spec.origin).with_name("_native.mlx-version")).exists()):
        raise KernelsUnavailable(f"the CPU kernels were not built; {_REBUILD}")
    built_for = stamp.read_text().strip()
    # Checked first: beside another mlx the module may load, and then crash.
    if built_for != (installed := mx.__version__):  # type: ignore[attr-defined]
        raise KernelsUnavailable(
            f"the CPU kernels need mlx {built_for}, not {installed}; run pip install 'mlx[cpu]=={built_for}'"
        )
    try:
        return importlib.import_module(_MODULE)
    except ImportError as error:
        raise KernelsUnavailable(f"the CPU kernels did not load ({one_line(error)}); {_REBUILD}") from None


_spare_cpu_streams: list[mx.Stream] = []


@contextmanager
def own_stream(device: mx.Device) -> Iterator[None]:
    """Give this thread its own CPU stream. MLX never ends a stream's thread, so streams are pooled and reused."""
    try:
        stream = _spare_cpu_streams.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.Device(mx.cpu))
    mx.set_default_stream(stream)  # for this thread only
    try:
        with mx.stream(device):
            yield
    finally:
        mx.synchronize(stream)
        mx.clear_streams()
        _spare_cpu_streams.append(stream)


_models = 0  # how many are loaded in this process
_models_lock = threading.Lock()


@contextmanager
def worker_threads(count: int) -> Iterator[None]:
    """Size the thread pool that all models share. The pool ends when the last model unloads."""

    def change(by: int, threads: int) -> None:
        global _models
        with _models_lock, suppress(KernelsUnavailable):
            _models += by
            if by > 0 or not _models:
                native().set_threads(threads)

    change(1, count)
    try:
        yield
    finally:
        change(-1, 1)


@cache  # to warn once
def _warn_if_built_elsewhere(variant: str) -> None:
    fastest = native().cpu_variants()[0]
    if variant != fastest:
        log.warning(
            "the kernels were built for another CPU, so %s runs in place of the faster %s; %s. "
            "With WARMLM_VARIANTS=all set, that builds them for every CPU",
            variant,
            fastest,
            _REINSTALL,
        )


def choose_backend(device: str) -> Backend:
    gpu = "metal" if mx.metal.is_available() else "cuda" if mx.cuda.is_available() else None
    if device == "gpu" and not gpu:
        raise StartupError("MLX finds no GPU on this machine; use --device cpu.")
    if gpu and device != "cpu":
        return Backend(gpu, mx.Device(mx.gpu))
    cpu, forced = mx.Device(mx.cpu), os.environ.get("WARMLM_KERNELS")
    if forced == "stock" or (gpu == "metal" and not forced):
        return Backend("stock", cpu)
    try:
        tiers = {tier.name: tier for tier in native().tiers()} | {tier.variant: tier for tier in native().variants()}
        advice = "the CPU kernels need AVX2 or 64-bit Arm, and this CPU has neither"
    except KernelsUnavailable as error:
        tiers, advice = {}, str(error)
    if forced and forced not in tiers:
        refusal = f"WARMLM_KERNELS is {forced!r}, but this install runs only {', '.join([*tiers, 'stock'])}."
        if tiers and forced in native().cpu_variants():
            refusal += f" To build every variant, set WARMLM_VARIANTS=all and {_REINSTALL}."
        raise StartupError(refusal)
    if not tiers:
        return Backend("stock", cpu, advice=advice)
    tier = tiers[forced or next(iter(tiers))]
    if not forced:
        _warn_if_built_elsewhere(tier.variant)
    return Backend(tier.name, cpu, tier)
