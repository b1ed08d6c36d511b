"""Chooses a model's forward path, once, when it is loaded."""

import logging
from collections.abc import Callable

from mlx import nn

from warmlm.inference.runners.base import LocalRunner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import Backend

log = logging.getLogger("warmlm")


def choose_runner(
    model: nn.Module,
    backend: Backend,
    *,
    shares: bool = True,
    sharded: bool = False,
    between_steps: Callable[[], None] = lambda: None,
) -> LocalRunner:
    """Return the quickest runner for `model`, whose weights are read here. `GraphRunner` explains the options."""
    runner = PlanRunner(model, backend, shares=shares)
    runner.kind = "plan" if runner.plan else "graph"
    log.info("forward path: %s, on %s", runner.kind, backend.name)
    return runner
