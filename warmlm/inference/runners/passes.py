"""Builds MLX's graph for one forward pass: of one sequence, or of a batch in either of two ways.

A stacked pass keeps the batch's KV in one padded buffer for each layer, and launches attention once. A ragged pass
needs no padding, and launches attention once for each sequence.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.inference.kv.arrays import Part, join
from warmlm.inference.kv.recurrent import RecurrentLayer, close_states, open_states
from warmlm.inference.kv.stack import is_one_stack, stack_layers
from warmlm.inference.kv.state import caches_with
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.ragged import RaggedLayer
from warmlm.models.adapters import selecting

# Takes the model and the spans. Advances their states, and returns the wanted logits of each.
Pass = Callable[[nn.Module, list[Span]], list[mx.array]]


def single_pass(model: nn.Module, spans: list[Span]) -> list[mx.array]:
    """Build a pass over one span, as mlx-lm would."""
    (span,) = spans
    state = span.state
    state.unstack()
    options: dict[str, object] = {}
    substitute = _substitution(span)
    if substitute:
        options["substitute"] = substitute
    for layer in state.layers if span.blocks else ():
        if layer.shape.window or span.blocks_in_full_layers:
            layer.sees_until = _sees_until(span)
    logits = _forward(model, spans, _tokens(span)[None], state.layers, options).squeeze(0)
    for layer in state.layers if span.blocks else ():
        layer.sees_until = None
    return [logits if span.wanted == len(logits) else logits[len(logits) - span.wanted :]]


def stacked_pass(model: nn.Module, spans: list[Span]) -> list[mx.array]:
    """Build a pass in which each sequence is a row of the batch. Shorter spans are padded at their end."""
    count = max(len(span.tokens) for span in spans)
    layers = stack_layers([span.state for span in spans], count)
    tokens = _joined_tokens(spans, count).reshape(len(spans), count)
    logits = _forward(model, spans, tokens, layers, {}).flatten(0, 1)
    if layers and not any(layer.gave_mask for layer in layers):
        raise ValueError("the model makes its own attention mask")
    ends = [row * count + len(span.tokens) for row, span in enumerate(spans)]
    return [Part(logits, end - span.wanted, end) for span, end in zip(spans, ends, strict=True)]


def ragged_pass(model: nn.Module, spans: list[Span]) -> list[mx.array]:
    """Build a pass in which each token is a row of the batch. With recurrent layers, each span must be one token."""
    states = [span.state for span in spans]
    if not is_one_stack(states):
        for state in states:
            for layer in state.layers:
                layer.unstack()  # frees the rows of sequences that have left the batch
    rows = [slice(*ends) for ends in pairwise(accumulate((len(span.tokens) for span in spans), initial=0))]
    offsets = mx.array([span.state.length + index for span in spans for index in range(len(span.tokens))])
    by_layer = zip(*(state.layers for state in states), strict=True)
    layers = [RaggedLayer(list(layers), rows, offsets) for layers in by_layer]
    logits = _forward(model, spans, _joined_tokens(spans, 0)[:, None], layers, {}).squeeze(1)
    return [Part(logits, own.stop - span.wanted, own.stop) for span, own in zip(spans, rows, strict=True)]


def _forward(
    model: nn.Module, spans: list[Span], tokens: mx.array, layers: Sequence[object], options: dict[str, object]
) -> mx.array:
    """Call the model with `layers` as its attention caches, and advance the spans' states."""
    padded_to = tokens.shape[1] if tokens.size > sum(len(span.tokens) for span in spans) else 0
    by_layer = zip(*(span.state.recurrent for span in spans), strict=True)
    recurrent = [[layer for layer in own if isinstance(layer, RecurrentLayer)] for own in by_layer]
    opened = [open_states(own) for own in recurrent]
    if getattr(model, "takes_positions", False) and any(span.positions is not None for span in spans):
        positions = np.concatenate([_positions(span, padded_to) for span in spans])
        options = {**options, "positions": [mx.array(np.ascontiguousarray(section)) for section in positions.T]}
    caches = spans[0].state.foreign or caches_with(model, iter(layers), iter(opened))
    with selecting(_adapters(spans, tokens, padded_to)):
        logits: mx.array = model(tokens, cache=caches, **options)
    for own, cache in zip(recurrent, opened, strict=True):
        close_states(own, cache)
    for span in spans:
        span.state.move_to(span.state.length + len(span.tokens))
    return logits


def _tokens(span: Span) -> mx.array:
    return span.tokens if isinstance(span.tokens, mx.array) else mx.array(span.tokens, mx.uint32)


def _joined_tokens(spans: list[Span], padded_to: int) -> mx.array:
    """Return all the spans' tokens in a row, with zeros after each span that is shorter than `padded_to`."""
    pieces: list[mx.array] = []
    known: list[int] = []
    for span in spans:
        if isinstance(span.tokens, mx.array):
            pieces += [mx.array(known, mx.uint32), span.tokens] if known else [span.tokens]
            known = []
        else:
            known += span.tokens
        known += [0] * (padded_to - len(span.tokens))
    return join([*pieces, mx.array(known, mx.uint32)] if known else pieces)


def _adapters(spans: list[Span], tokens: mx.array, padded_to: int) -> mx.array | None:
    """Return each token's adapter, in the shape of `tokens`, or None if no span has one."""
    if not any(span.adapter for span in spans):
        return None
    numbers = [span.adapter for span in spans for _ in range(max(len(span.tokens), padded_to))]
    return mx.array(numbers, mx.uint32).reshape(tokens.shape)


def _positions(span: Span, padded_to: int) -> NDArray[np.int32]:
    count = len(span.tokens)
    indices = span.state.length + np.arange(max(count, padded_to), dtype=np.int32)
    positions = np.repeat(indices[:, None], 3, axis=1)
    if span.positions is not None:
        positions[:count] = span.positions
    return positions


def _sees_until(span: Span) -> list[int]:
    """Return, for each token, the end of the positions that it attends to."""
    start = span.state.length
    ends = list(range(start + 1, start + len(span.tokens) + 1))
    for block in span.blocks:
        for position in range(max(block.start, start), block.stop):
            ends[position - start] = block.stop
    return ends


def _substitution(span: Span) -> Callable[..., mx.array] | None:
    """Return a function that puts the span's image embeddings in the place of its placeholder tokens'."""
    first = span.state.length
    given = {place - first: row for place, row in span.embeddings.items() if 0 <= place - first < len(span.tokens)}

    def substitute(hidden: mx.array, start: int = 0) -> mx.array:
        rows = np.stack([row[start : start + hidden.shape[-1]] for row in given.values()])
        changed = mx.array(hidden)  # a new handle, since the model may use its own again
        changed[0, mx.array(list(given))] = mx.array(rows)
        return changed

    return substitute if given else None
