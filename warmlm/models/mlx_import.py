"""Imports mlx-lm without its side effect on the process."""

import resource
from collections.abc import Callable
from importlib import import_module
from typing import Any


def import_mlx_lm() -> None:
    """Importing it sets the process's open-file limit, and raises if it may not."""
    real: Callable[..., Any] = resource.setrlimit
    resource.setrlimit = lambda *_: None
    try:
        import_module("mlx_lm")
    finally:
        resource.setrlimit = real
