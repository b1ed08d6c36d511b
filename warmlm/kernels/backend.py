"""Chooses where the model runs: a GPU as MLX has it, one tier of our kernels, or stock MLX."""

import importlib
import os
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from warmlm.errors import StartupError, one_line

_REBUILD = "install a C++ compiler and Python's headers, then reinstall warmlm with pip's --no-cache-dir"


@dataclass(frozen=True)
class Backend:
    name: str  # as /health gives it
    device: mx.Device
    tier: Any = None  # our kernels for one instruction set
    advice: str | None = None  # why this is the slow path, and how to get the fast one


class KernelsUnavailable(Exception):
    pass


@cache
def native() -> Any:
    """The compiled module."""
    try:
        built_for = Path(__file__).with_name("_native.mlx-version").read_text().strip()
    except OSError:
        raise KernelsUnavailable(f"the CPU kernels were not built; {_REBUILD}") from None
    # Checked first: beside another mlx the module may load, and then crash.
    if built_for != (installed := version("mlx")):
        raise KernelsUnavailable(
            f"the CPU kernels need mlx {built_for}, not {installed}; run pip install 'mlx[cpu]=={built_for}'"
        )
    try:
        return importlib.import_module("warmlm.kernels._native")
    except ImportError as error:
        raise KernelsUnavailable(f"the CPU kernels did not load ({one_line(error)}); {_REBUILD}") from None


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
        tiers = {tier.name: tier for tier in native().tiers()}
        advice = "the CPU kernels need AVX2 or 64-bit Arm, and this CPU has neither"
    except KernelsUnavailable as error:
        tiers, advice = {}, str(error)
    if forced and forced not in tiers:
        raise StartupError(f"WARMLM_KERNELS is {forced!r}, but this install runs only {', '.join([*tiers, 'stock'])}.")
    if not tiers:
        return Backend("stock", cpu, advice=advice)
    name = forced or next(iter(tiers))
    return Backend(name, cpu, tiers[name])
