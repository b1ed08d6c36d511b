"""Runs a model of mlx-lm's by building MLX's graph for each pass. It is the path on a GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache

from warmlm.errors import StartupError, one_line
from warmlm.inference.kv import quantized
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.state import Layout, SequenceCache, find_layout
from warmlm.inference.runners.base import LocalRunner, RunnerKind, Span, WeightsLost
from warmlm.inference.runners.grouping import Batching
from warmlm.inference.runners.passes import Pass, ragged_pass, single_pass, stacked_pass
from warmlm.inference.runners.ragged import with_stand_ins
from warmlm.kernels import hooks
from warmlm.kernels.backend import Backend, native
from warmlm.kernels.experts.graph import stream_in_graph
from warmlm.kernels.experts.streaming import Streaming
from warmlm.kernels.layers import repack
from warmlm.kernels.ops import overrides_for
from warmlm.models.families.patching import modules_with
from warmlm.models.weights import bytes_of, read_weights
from warmlm.version import ARITHMETIC_VERSION

SHARED_TOKENS = 64  # a longer span is a prefill chunk, and gets a pass of its own

_UNSPLIT_TOKENS = 16  # on a GPU, the logits of this many tokens cost less than a second pass over the weights
_MEASURED_TOKENS = 256  # an unknown cache is measured after this many tokens, and after twice as many
_FUSED_HEAD_SIZES = (64, 72, 80, 96, 128)  # for others, Metal's prefill attention stores every query's scores
_SCORES = 2**28  # the most attention scores that one layer may store: 512 MB in bfloat16
_FEWEST_PREFILL_ROWS = 256
# What a model raises when it asks one of our caches for something that only mlx-lm's has.
MISUSE = (AttributeError, LookupError, TypeError, ValueError)


class GraphRunner(LocalRunner):
    """At load, it builds one pass of each kind without evaluating it, to learn which kinds the model accepts."""

    kind: RunnerKind = "graph"

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        *,
        shares: bool = True,
        sharded: bool = False,
        kv_bits: int | None = None,
        between_steps: Callable[[], None] = lambda: None,
        streaming: Streaming | None = None,
    ) -> None:
        """Read the weights of `model`, calling `between_steps` after each tensor. `streaming` has its experts.

        Without `shares`, sequences are never batched. The ranks of a `sharded` model must all build the same passes,
        so its batching does not depend on free memory.
        """
        self.model = model
        self.backend = backend
        self.lazy = backend.tier is None
        self.xp = mx if self.lazy else np
        self.max_rows = 2048 if backend.on_gpu else streaming.chunk_tokens if streaming else 256
        self._streaming = streaming
        self.arithmetic = _arithmetic_of(model, backend)
        self._sharded = sharded
        self._overrides = with_stand_ins(_lazy_overrides(kv_bits) if self.lazy else overrides_for(backend.tier))
        self._unfused_heads = 0  # the most heads in a layer whose attention stores its scores
        self._lost_mappings = 0 if self.lazy else native().lost_mappings()
        self.weight_bytes = self._read_weights(between_steps)
        self.width, caches = self._rehearse()
        self.layout = find_layout(caches, None if self.lazy else mx.float16, kv_bits)
        if self.layout.known and self._refusal(single_pass, [2]):
            self.layout = Layout()
        if kv_bits:
            _require_quantized(self.layout)
        self.why_no_batching = ""
        self.batching = self._find_batching() if shares and self.layout.known else Batching()
        if streaming:
            streaming.is_running = True

    @property
    def shares_passes(self) -> bool:
        """Return whether decoding sequences can be batched in one pass."""
        return self.batching.ragged or self.batching.stacked

    def new_state(self) -> SequenceCache:
        return SequenceCache(self.model, self.layout)

    def footprint(self, probe: SequenceCache) -> Footprint:
        return probe.footprint(self.max_rows) if self.layout.known else self._measure_footprint()

    def run(self, spans: list[Span]) -> list[Array]:
        logits = self._build(spans)
        if not self.lazy:
            mx.eval(logits, _state_arrays(spans))
        self.check_weights()
        return list(logits) if self.lazy else [np.asarray(each) for each in logits]

    def check_weights(self) -> None:
        """Raise `WeightsLost` if the latest pass may have read zeros in place of weights."""
        if self._streaming:
            self._streaming.cache.finish_pass()
            if self._streaming.cache.error:
                raise WeightsLost(self._streaming.cache.error)
        if not self.lazy and native().lost_mappings() != self._lost_mappings:
            raise WeightsLost("a file of packed weights was cut short, or can't be read")

    def launch(self, spans: list[Span], outputs: Sequence[Array]) -> list[Array]:
        if not self.lazy:
            return []
        states = _state_arrays(spans)
        mx.async_eval(list(outputs), states)
        # Holding a cache's array would make the next pass copy it, where it could write in place.
        return list(outputs) if all(span.wanted for span in spans) else [*outputs, *states]

    def wait(self, launched: list[Array]) -> None:
        if launched:
            mx.eval(launched)

    def building(self) -> AbstractContextManager[None]:
        return hooks.building(self.backend.device, self._overrides)

    def _build(self, spans: list[Span]) -> list[mx.array]:
        """Build the graphs for a step, and return each span's logits."""
        with self.building():
            tails = [self._prefill_head(span) for span in spans]
            short = [span for span in tails if self._may_share(span)]
            groups = self.batching.group(short, self.free_bytes)
            groups += [(single_pass, [span]) for span in tails if span.wanted and not self._may_share(span)]
            logits: dict[SequenceCache, mx.array] = {}
            for build, members in groups:
                logits.update(zip((span.state for span in members), build(self.model, members), strict=True))
            return [logits[span.state] if span.wanted else mx.zeros((0, self.width)) for span in spans]

    def _prefill_head(self, span: Span) -> Span:
        """Build a pass for the tokens that need no logits, and return the rest of the span.

        Only that pass's cache is evaluated, which skips the LM head.
        """
        count = len(span.tokens) - span.wanted
        is_short = self.lazy and not self._sharded and span.state.length and len(span.tokens) <= _UNSPLIT_TOKENS
        cuts_a_block = any(block.stop > span.state.length + count for block in span.blocks)
        if not count or (span.wanted and is_short) or cuts_a_block:
            return span
        size = count if span.blocks else self._prefill_rows(span.state.length + count)
        for start in range(0, count, size):
            end = min(start + size, count)
            single_pass(self.model, [replace(_part(span, slice(start, end)), wanted=0)])
            if self.lazy and end < len(span.tokens):
                # In one graph, the next pass might write to a cache before this one has read it, and so copy it.
                mx.async_eval(span.state.arrays())
        return replace(_part(span, slice(count, None)), blocks=())

    def _prefill_rows(self, context: int) -> int:
        """Return how many tokens a prefill pass may have, so that attention's scores stay small if they are stored."""
        if not self._unfused_heads or self._sharded:
            return context
        return max(_FEWEST_PREFILL_ROWS, _SCORES // (self._unfused_heads * context))

    def _may_share(self, span: Span) -> bool:
        has_no_state = self.layout.recurrent and not span.state.length
        is_plain = not (span.embeddings or span.blocks or has_no_state)
        return is_plain and span.wanted > 0 and len(span.tokens) <= SHARED_TOKENS

    def _read_weights(self, between_steps: Callable[[], None]) -> int:
        packed_bytes = 0
        if self.backend.tier:
            key = self.backend.weights_key
            packed_bytes = repack(
                self.model, self.backend.tier, self._rehearse, between_steps, key, streaming=self._streaming
            )
        elif self._streaming:
            stream_in_graph(self._streaming)
        read_weights(self.model, between_steps)
        return packed_bytes + bytes_of(self.model)

    def _rehearse(self) -> tuple[int, list[object]]:
        """Build a prefill and a decode step with mlx-lm's own caches. Return the logits' width and those caches."""

        def note_heads(queries: mx.array, keys: mx.array, values: mx.array, **_: object) -> None:
            if queries.shape[-1] not in _FUSED_HEAD_SIZES or queries.shape[-1] != values.shape[-1]:
                self._unfused_heads = max(self._unfused_heads, queries.shape[1])

        with self.building(), hooks.overriding({hooks.ATTENTION: note_heads} if self.lazy else {}):
            for count in (2, 1):
                caches = make_prompt_cache(self.model)
                logits = self.model(mx.zeros((1, count), mx.int32), cache=caches)
        return logits.shape[-1], caches

    def _find_batching(self) -> Batching:
        slots = [slot for state in self.layout.states for slot in state.slots if slot]
        if any(slot.shape[:1] != (1,) for slot in slots):
            self.why_no_batching = "its recurrent state has no batch axis"
            return Batching()
        no_ragged = self._refusal(ragged_pass, [1, 1] if self.layout.recurrent else [2, 1])
        # With our CPU kernels a row's result must not depend on the other rows, and padding would change its sums.
        stacked = self.lazy and not self._sharded and not self._refuses_stacks()
        # Some models' recurrent layers take padding into their state without any error, as Nemotron-H's do.
        padded = stacked and not self.layout.recurrent and not self._refusal(stacked_pass, [3, 1])
        self.why_no_batching = "" if stacked else no_ragged
        return Batching(not no_ragged, stacked, padded)

    def _refuses_stacks(self) -> bool:
        # Gemma 2 applies the mask's batch axis to its heads, which raises only when their numbers differ.
        return any(self._refusal(stacked_pass, [1] * sequences) for sequences in (2, 3))

    def _refusal(self, build: Pass, counts: list[int]) -> str:
        """Return why the model refuses a pass over spans of these lengths, or "" if it accepts the pass."""
        states = [SequenceCache(self.model, self.layout) for _ in counts]
        try:
            with self.building():
                for index, state in enumerate(states):
                    single_pass(self.model, [Span(state, [0] * (index + 1), 1)])
                build(self.model, [Span(state, [0] * n, n) for state, n in zip(states, counts, strict=True)])
        except MISUSE as error:
            return one_line(error)
        return ""

    def _measure_footprint(self) -> Footprint:
        """Measure a cache of an unknown class by the shapes of its arrays. Nothing is computed."""
        state = self.new_state()
        sizes = []
        with self.building():
            for _ in range(2):
                single_pass(self.model, [Span(state, [0] * _MEASURED_TOKENS, 0)])
                sizes.append(state.nbytes)
        per_token = -(-max(0, sizes[1] - sizes[0]) // _MEASURED_TOKENS)
        return Footprint(2 * per_token, 2 * sizes[0])  # twice, since it may grow by copying itself


def _arithmetic_of(model: nn.Module, backend: Backend) -> str:
    parts = [str(ARITHMETIC_VERSION)]
    if backend.tier and backend.tier.has_bf16_attention:  # the one variant whose bits differ from its tier's
        parts.append("bf16")
    if modules_with(model, "has_short_factors"):
        parts.append("short-rope")
    return " ".join(parts)


def _lazy_overrides(kv_bits: int | None) -> hooks.Overrides:
    return {hooks.ATTENTION: quantized.attend} if kv_bits else {}


def _require_quantized(layout: Layout) -> None:
    """Raise `StartupError` if --kv-bits would do nothing for a model that has a KV cache."""
    if not layout.known:
        raise StartupError("--kv-bits can't apply to this model, whose kind of KV cache is unknown; drop it.")
    if layout.shapes and not any(shape.is_quantized for shape in layout.shapes):
        raise StartupError("--kv-bits can't apply to this model, whose head size is not a multiple of 32; drop it.")


def _part(span: Span, part: slice) -> Span:
    return replace(span, tokens=span.tokens[part], positions=None if span.positions is None else span.positions[part])


def _state_arrays(spans: list[Span]) -> list[mx.array]:
    """Return the spans' cache arrays, each once even if the sequences share it."""
    return list({id(array): array for span in spans for array in span.state.arrays()}.values())
