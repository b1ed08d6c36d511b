"""Runs a BERT encoder by replaying a plan, which spares a short input most of MLX's cost for each operation."""

import logging
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.kernels.backend import Backend, native
from warmlm.kernels.plan import trace
from warmlm.kernels.plan.nodes import PlanRefused
from warmlm.kernels.plan.record import record_plan
from warmlm.models.encoders.dense import Floats
from warmlm.models.families.bert import Bert, BertCrossEncoder

log = logging.getLogger("warmlm")


class EncoderPlan:
    def __init__(self, model: Bert, tier: Any) -> None:
        self._layers = len(model.layers)
        self._scores = isinstance(model, BertCrossEncoder)
        positions, type_ids, _ = trace.sections().reshape(3, 1)
        output = model.encode(model.embed(trace.token().reshape(1), positions, type_ids), trace.attend_within_span)
        if isinstance(model, BertCrossEncoder):
            output = model.score_of(output)
        self._width = output.shape[-1]
        self._plan = record_plan(tier, output.astype(mx.float32), [], []).plan

    def run(self, inputs: list[list[int]], type_ids: list[list[int]] | None, *, whole: bool) -> Sliced[Floats]:
        """Compute a row for each token, or a cross-encoder's for each input. Without `whole`, do a layer at a time."""
        spans = [self._span(tokens, type_ids[index] if type_ids else 0) for index, tokens in enumerate(inputs)]
        output = np.empty((len(inputs) if self._scores else sum(map(len, inputs)), self._width), np.float32)
        parts = 1 if whole else self._layers
        for part in range(parts):
            if part:
                yield
            self._plan.run(spans, output, part, parts)
        return output

    def _span(self, tokens: list[int], type_ids: list[int] | int) -> object:
        # A plan finishes only a span's last rows, and a score is the first token's. So the rows go in backwards.
        order = slice(None, None, -1 if self._scores else 1)
        sections = np.zeros((len(tokens), 3), np.int32)
        sections[order, 0] = np.arange(len(tokens))
        sections[order, 1] = type_ids
        span = native().plan.span(tokens[order], 0, 1 if self._scores else len(tokens), [], [])
        span.set_sections(sections)
        return span


def plan_for(model: nn.Module, backend: Backend, slicer: Slicer) -> EncoderPlan | None:
    """Return a plan of a BERT or RoBERTa model that `slicer` has packed. Any other runs through MLX's graph."""
    if not (backend.tier and isinstance(model, Bert) and "positions" not in model):
        return None
    try:
        with slicer.building():
            return EncoderPlan(model, backend.tier)
    except PlanRefused as refusal:
        log.warning("the encoder has no plan, which is quicker, because %s", refusal)
        return None
