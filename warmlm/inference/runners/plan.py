"""Runs a model by replaying a plan: its pass over one token, recorded once from mlx-lm's own definition."""

from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.errors import one_line
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.host import HostKVLayer, HostRecurrentLayer
from warmlm.inference.kv.layer import StoredArray
from warmlm.inference.kv.state import SequenceCache, caches_with
from warmlm.inference.runners.base import LocalRunner, RunnerKind, Span
from warmlm.inference.runners.graph import MISUSE, GraphRunner
from warmlm.kernels import hooks
from warmlm.kernels.backend import native
from warmlm.kernels.plan import trace
from warmlm.kernels.plan.nodes import PlanRefused
from warmlm.kernels.plan.record import record_plan
from warmlm.models.adapters import selecting


class PlanRunner(LocalRunner):
    kind: RunnerKind = "plan"

    def __init__(self, graph: GraphRunner) -> None:
        """Record a plan of the model that `graph` has loaded, or raise `PlanRefused`."""
        if graph.backend.tier is None:
            raise PlanRefused("plans need our CPU kernels")
        if not graph.layout.known:
            raise PlanRefused("it has a kind of cache that warmlm does not know")
        self._graph = graph
        self.model = graph.model
        self.layout = graph.layout
        self.width = graph.width
        self.max_rows = graph.max_rows
        self.takes_trees = not graph.layout.recurrent
        recorded = record_plan(graph.backend.tier, *self._trace())
        if recorded.has_scan and not self._starts_from_zeros():
            raise PlanRefused("it treats a sequence's first token differently")
        self._plan = recorded.plan
        self._recurrences = recorded.recurrences
        self.arithmetic = f"{graph.arithmetic} plan"
        self.weight_bytes = graph.weight_bytes + recorded.packed_bytes

    def new_state(self) -> SequenceCache:
        recurrences = iter(self._recurrences)
        return SequenceCache(
            self.model,
            self.layout,
            HostKVLayer,
            lambda shape: HostRecurrentLayer([next(recurrences) if slot else None for slot in shape.slots]),
        )

    def run(self, spans: list[Span]) -> list[Array]:
        ends = list(accumulate((span.wanted for span in spans), initial=0))
        logits = np.empty((ends[-1], self.width), np.float32)
        self.replay(spans, logits)
        return [logits[start:end] for start, end in pairwise(ends)]

    def replay(self, spans: list[Span], logits: NDArray[np.float32] | None) -> None:
        """Advance the spans and fill `logits`, which is None on every rank but the root."""
        self._plan.run([_native_span(span) for span in spans], logits)
        self._graph.check_weights()
        for span in spans:
            for layer in _recurrent_layers(span):
                layer.finish_pass(len(span.tokens))
            span.state.move_to(span.state.length + len(span.tokens))

    def keep_branch(self, state: SequenceCache, start: int, rows: list[int]) -> None:
        moves = [(start + row, start + depth) for depth, row in enumerate(rows) if row != depth]
        for layer in cast("list[HostKVLayer]", state.layers) if moves else ():
            layer.copy_slots(moves)

    def building(self) -> AbstractContextManager[None]:
        return self._graph.building()

    def _trace(self) -> tuple[mx.array, list[mx.array], list[mx.array]]:
        """Call the model on stand-ins. Return its logits, its writes to the KV cache and its new recurrent states."""
        layers = [trace.TracedAttention(index, shape.window) for index, shape in enumerate(self.layout.shapes)]
        slot_shapes = [[slot.shape if slot else None for slot in shape.slots] for shape in self.layout.states]
        states = trace.traced_states(slot_shapes)
        options: dict[str, object] = {}
        if getattr(self.model, "takes_embeddings", False):
            options["substitute"] = trace.substitute
        if getattr(self.model, "takes_positions", False):
            options["positions"] = trace.sections()
        caches = caches_with(self.model, iter(layers), iter(states))
        try:
            with self.building(), hooks.overriding(trace.OVERRIDES), selecting(trace.adapter()):
                logits = self.model(trace.token(), cache=caches, **options)
        except MISUSE as error:
            raise PlanRefused(f"it can't be traced ({one_line(error)})") from error
        stores = [layer.stored for layer in layers if layer.stored is not None]
        return logits, stores, [slot for state in states for slot in state.cache if slot is not None]

    def _starts_from_zeros(self) -> bool:
        """Return whether the model treats an empty recurrent state as zeros, as a plan does."""
        zeroed = self._graph.new_state()
        for layer, shape in zip(zeroed.recurrent, self.layout.states, strict=True):
            layer.import_state([_zeros(slot.shape) if slot else None for slot in shape.slots])
        logits = [self._graph.run([Span(state, [1], 1)])[0] for state in (self._graph.new_state(), zeroed)]
        return np.allclose(logits[0], logits[1], atol=1e-3)


def _zeros(shape: tuple[int, ...]) -> StoredArray:
    return StoredArray("float32", shape, np.zeros(shape, np.float32).reshape(-1).view(np.uint8))


def _recurrent_layers(span: Span) -> list[HostRecurrentLayer]:
    return cast("list[HostRecurrentLayer]", span.state.recurrent)


def _native_span(span: Span) -> object:
    """Return the `Span` of kernels/src/plan/span.h. It points into the arrays of `span`."""
    start = span.state.length
    count = len(span.tokens)
    attention = [layer.for_pass(count) for layer in cast("list[HostKVLayer]", span.state.layers)]
    recurrent = [slot for layer in _recurrent_layers(span) for slot in layer.for_pass(count)]
    converted = native().plan.span(span.tokens, start, span.wanted, attention, recurrent)
    converted.adapter = span.adapter
    for position, embedding in span.embeddings.items():
        converted.set_embedding(position - start, embedding)
    if span.positions is not None:
        converted.set_sections(span.positions)
    if span.blocks:
        converted.set_blocks([(block.start, block.stop) for block in span.blocks], span.blocks_in_full_layers)
    if span.depths:
        converted.set_depths(span.depths)
    return converted
