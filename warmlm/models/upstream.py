"""Imports mlx-lm without its side effect on the process."""

import resource
from importlib import import_module


def import_mlx_lm() -> None:
    """Import mlx-lm, which would otherwise set the process's open-file limit, and raise if it may not."""
    real = resource.setrlimit
    resource.setrlimit = lambda *_: None
    try:
        import_module("mlx_lm")
    finally:
        resource.setrlimit = real
