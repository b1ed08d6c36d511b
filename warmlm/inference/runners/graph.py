"""Runs a model of mlx-lm's over spans of tokens, by building MLX's graph for each pass."""

from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from warmlm.inference.kv.attention import KVLayer
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.state import Layout, SequenceCache, arrays_in, caches_with, find_layout
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.batching import SharedLayer, with_stand_ins
from warmlm.kernels import hooks
from warmlm.kernels.backend import Backend
from warmlm.kernels.layers import repack
from warmlm.kernels.ops import overrides_for

SHARED_TOKENS = 64  # a longer span is a prefill chunk, and gets a pass of its own


class Runner:
    def __init__(self, model: Any, backend: Backend, *, shares: bool = True) -> None:
        """`model` may be lazily loaded. Its weights are read here."""
        self.model, self.backend = model, backend
        self.lazy = backend.tier is None  # whether logits are MLX's arrays, not yet computed, or numpy's
        self.xp: Any = mx if self.lazy else np
        self.max_rows = 2048 if backend.device == mx.gpu else 256
        self._overrides = with_stand_ins({} if self.lazy else overrides_for(backend.tier))
        packed = 0 if self.lazy else repack(model, backend.tier, self._rehearse)
        mx.eval(model.parameters())
        self.weight_bytes = packed + sum(array.nbytes for array in arrays_in(model.parameters()))
        self.width, caches = self._rehearse()
        self.layout = find_layout(caches, None if self.lazy else mx.float16)
        self.shares_passes = shares and self.layout.known and not self.layout.recurrent
        if not self._works([2]):
            self.layout = Layout()
        self.shares_passes = self.shares_passes and self.layout.known and self._works([2, 1])

    def new_state(self) -> SequenceCache:
        return SequenceCache(self.model, self.layout, KVLayer)

    def footprint(self, probe: SequenceCache) -> Footprint:
        """`probe` has run a few tokens."""
        if not self.layout.known:  # what has an axis as long as the probe is taken to grow with it
            growing = sum(each.nbytes for each in probe.arrays() if probe.length in each.shape[1:])
            return Footprint(2 * growing // probe.length, 2 * sum(each.nbytes for each in probe.arrays()))
        windows = [layer for layer in probe.layers if layer.shape.window]
        full = [layer for layer in probe.layers if not layer.shape.window]
        return Footprint(
            sum(layer.token_bytes for layer in full),
            sum(layer.spare_bytes for layer in probe.layers) + 3 * probe.recurrent_bytes,  # with a mark and a snapshot
            sum(layer.shape.row_bytes for layer in windows) * 5 // 2,  # with the room to slide, and a snapshot
            max((layer.shape.window or 0 for layer in windows), default=0) + self.max_rows,
        )

    def run(self, spans: list[Span]) -> list[Any]:
        """Advances each span's state, and gives its logits as [wanted, width]. If `lazy`, `launch` must follow."""
        logits = self._graph(spans)
        if self.lazy:
            return logits
        mx.eval(logits, [span.state.arrays() for span in spans])
        return [np.asarray(each) for each in logits]

    def launch(self, spans: list[Span], outputs: list[Any]) -> list[Any]:
        """Starts computing `outputs` and the spans' states. Returns what `wait` needs."""
        if not self.lazy:
            return []
        states = [array for span in spans for array in span.state.arrays()]
        mx.async_eval(outputs, states)
        # Holding a cache's array would make the next pass copy it, where it could write in place.
        return outputs if all(span.wanted for span in spans) else outputs + states

    def wait(self, launched: list[Any]) -> None:
        if launched:
            mx.eval(launched)

    def building(self) -> AbstractContextManager[None]:
        """Calls into the model belong in here."""
        return hooks.building(self.backend.device, self._overrides)

    def _graph(self, spans: list[Span]) -> list[Any]:
        with self.building():
            tails = []
            for span in spans:
                # Tokens that need no logits go first and apart: evaluating only the cache skips the LM head.
                if unwanted := len(span.tokens) - span.wanted:
                    self._alone(replace(span, tokens=span.tokens[:unwanted]))
                if span.wanted:
                    tails.append(replace(span, tokens=span.tokens[unwanted:]) if unwanted else span)
            short = [span for span in tails if span.wanted <= SHARED_TOKENS and not span.embeddings]
            logits = self._together(short) if len(short) > 1 and self.shares_passes else {}
            logits |= {span.state: self._alone(span) for span in tails if span.state not in logits}
            return [logits[span.state] if span.wanted else mx.zeros((0, self.width)) for span in spans]

    def _alone(self, span: Span) -> Any:
        state, tokens = span.state, span.tokens
        given = {
            place - state.length: row
            for place, row in span.embeddings.items()
            if 0 <= place - state.length < len(tokens)
        }

        def substitute(embeddings: mx.array) -> mx.array:
            embeddings[0, mx.array(list(given))] = mx.array(np.stack(list(given.values())))
            return embeddings

        logits = self.model(
            _as_array(tokens)[None], cache=state.caches, **({"substitute": substitute} if given else {})
        )
        state.move_to(state.length + len(tokens))
        return logits.squeeze(0)

    def _together(self, spans: list[Span]) -> dict[SequenceCache, mx.array]:
        rows = [slice(*ends) for ends in pairwise(accumulate((span.wanted for span in spans), initial=0))]
        positions = mx.array([span.state.length + index for span in spans for index in range(span.wanted)])
        by_layer = zip(*(span.state.layers for span in spans), strict=True)
        caches = caches_with(self.model, (SharedLayer(list(layers), rows, positions) for layers in by_layer))
        logits = self.model(mx.concatenate([_as_array(span.tokens) for span in spans])[:, None], cache=caches)
        for span in spans:
            span.state.move_to(span.state.length + span.wanted)
        return {span.state: logits[own, 0] for span, own in zip(spans, rows, strict=True)}

    def _rehearse(self) -> tuple[int, list[Any]]:
        """Builds a prefill and a step with mlx-lm's own caches. Gives the logits' width, and the step's caches."""
        with self.building():
            for count in (2, 1):
                caches = make_prompt_cache(self.model)
                logits = self.model(mx.zeros((1, count), mx.int32), cache=caches)
        return logits.shape[-1], caches

    def _works(self, lengths: list[int]) -> bool:
        """Whether the model accepts our caches for spans of these lengths. Nothing is computed."""
        try:
            states = [SequenceCache(self.model, self.layout, KVLayer) for _ in lengths]
            for counts in (lengths, [1] * len(lengths)):
                self._graph([Span(state, [0] * count, count) for state, count in zip(states, counts, strict=True)])
        except Exception:
            return False
        return True


def _as_array(tokens: list[int] | mx.array) -> mx.array:
    return tokens if isinstance(tokens, mx.array) else mx.array(tokens, mx.uint32)
