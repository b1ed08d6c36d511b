"""Runs a model by replaying a plan: its pass over one token, recorded once from mlx-lm's own definition."""

import logging
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.errors import one_line
from warmlm.inference.kv.attention import LayerShape
from warmlm.inference.kv.host import HostKVLayer
from warmlm.inference.kv.state import SequenceCache, caches_with
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.batching import StandIn
from warmlm.inference.runners.graph import Runner
from warmlm.kernels.backend import Backend, native
from warmlm.kernels.ops import takes_heads

log = logging.getLogger(__name__)


class PlanRunner(Runner):
    """A model with an operation that plans lack (`plan` is then None) runs as `Runner` would run it."""

    def __init__(self, model: Any, backend: Backend, *, shares: bool = True) -> None:
        super().__init__(model, backend, shares=shares)
        self.plan = None
        if backend.tier and self.shares_passes:
            try:
                self.plan = self._record()
            except Exception as error:
                log.debug("no plan for this model: %s", one_line(error))

    def new_state(self) -> SequenceCache:
        return SequenceCache(self.model, self.layout, HostKVLayer) if self.plan else super().new_state()

    def run(self, spans: list[Span]) -> list[Any]:
        if not self.plan:
            return super().run(spans)
        ends = list(accumulate((span.wanted for span in spans), initial=0))
        logits = np.empty((ends[-1], self.width), np.float32)
        self.replay(spans, logits)
        return [logits[start:end] for start, end in pairwise(ends)]

    def replay(self, spans: list[Span], logits: Any) -> None:
        """`logits` is None on a machine that only helps another to get them."""
        assert self.plan
        arguments = []
        for span in spans:
            span.state.reserve(len(span.tokens))
            layers = [(layer.keys, layer.values, layer.base) for layer in span.state.layers]
            given = [(place - span.state.length, row) for place, row in span.embeddings.items()]
            arguments.append((span.tokens, span.state.length, span.wanted, layers, given))
        self.plan.run(arguments, logits)
        for span in spans:
            span.state.move_to(span.state.length + len(span.tokens))

    def _record(self) -> Any:
        tier, position = self.backend.tier, native().position()
        layers = [_RecordedLayer(shape, position, tier, index) for index, shape in enumerate(self.layout.shapes)]
        options = {"substitute": native().substitute} if getattr(self.model, "takes_embeddings", False) else {}
        with self.building():
            logits = self.model(native().token(), cache=caches_with(self.model, iter(layers)), **options)
        return native().Plan(tier, [layer.stored for layer in layers if layer.stored is not None], logits)


class _RecordedLayer(StandIn):
    def __init__(self, shape: LayerShape, position: mx.array, tier: Any, index: int) -> None:
        super().__init__(shape, position)
        self._tier, self._index = tier, index
        self.stored: mx.array | None = None

    def _store(self, keys: mx.array, values: mx.array) -> None:
        if not takes_heads(keys.shape[3], values.shape[3]):
            raise ValueError(f"heads of size {keys.shape[3]}")
        self.stored = self._tier.store(self._index, keys.astype(mx.float32), values.astype(mx.float32))

    def _attend(self, queries: mx.array, scale: float, window: int | None, sinks: mx.array | None) -> Any:
        shape = self._shape
        if queries.shape[1] % shape.heads or queries.shape[3] != shape.key_size or queries.dtype != mx.float32:
            raise ValueError("queries that don't match their keys")
        return self._tier.attend_stored(self._index, self.stored, queries, sinks, shape.value_size, window or 0, scale)
