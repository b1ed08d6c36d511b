"""Chooses a model's forward path, once, when it is loaded."""

import logging
from collections.abc import Callable

from mlx import nn

from warmlm.inference.runners.base import LocalRunner
from warmlm.inference.runners.graph import GraphRunner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import Backend
from warmlm.kernels.experts.streaming import Streaming
from warmlm.kernels.plan.nodes import PlanRefused

log = logging.getLogger("warmlm")


def choose_runner(
    model: nn.Module,
    backend: Backend,
    *,
    shares: bool = True,
    sharded: bool = False,
    kv_bits: int | None = None,
    between_steps: Callable[[], None] = lambda: None,
    streaming: Streaming | None = None,
) -> LocalRunner:
    """Return the quickest runner for `model`, whose weights are read here. `GraphRunner` explains the options."""
    graph = GraphRunner(
        model,
        backend,
        shares=shares,
        sharded=sharded,
        kv_bits=kv_bits,
        between_steps=between_steps,
        streaming=streaming,
    )
    if backend.tier is None:
        log.info("forward path: graph, on %s", backend.name)
        return _warn_if_unbatched(graph)
    try:
        if not shares:
            raise PlanRefused("its ranks form a pipeline")
        runner = PlanRunner(graph)
    except PlanRefused as refusal:
        log.warning("forward path: graph, on %s; it has no plan, which is quicker, because %s", backend.name, refusal)
        return _warn_if_unbatched(graph)
    log.info("forward path: plan, on %s", backend.name)
    return runner


def _warn_if_unbatched(graph: GraphRunner) -> GraphRunner:
    if graph.why_no_batching:
        log.warning("requests to this model take turns, since it can't be batched: %s", graph.why_no_batching)
    return graph
