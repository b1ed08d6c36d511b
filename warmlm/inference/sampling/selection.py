"""Picks a token from each row of logits: temperature, top-k, top-p and min-p, in that order."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from warmlm.errors import RequestError
from warmlm.inference.request import Sampling

Tensor = Any  # an array of `xp`, which is numpy or mlx.core; the two have no common type

_GREEDY_BELOW = 1e-5  # a lower temperature is greedy, since dividing by it would overflow
_DRAW_BLOCK = 256  # tokens
_SELECT_BLOCK = 64  # tokens
_NEGLIGIBLE = 2.0**-25  # adding this to a float32 of at least 1 changes nothing


def refuse_if_not_finite(largest_logit: float) -> None:
    """Raise if a row of logits has a NaN or an overflow, both of which its maximum shows."""
    if not math.isfinite(largest_logit):
        raise RequestError(
            "the model's logits are NaN or infinite: its weights are damaged, or its activations overflow their type",
            status=500,
        )


def pick_tokens(
    xp: ModuleType, logits: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[tuple[float, float]]
) -> Tensor:
    """Return a token for each row of `logits`, by that row's parameters and random numbers."""
    greedy = [each.temperature < _GREEDY_BELOW or each.top_k == 1 for each in samplings]
    if all(greedy):
        return logits.argmax(axis=1)
    samplings = [Sampling() if is_greedy else each for each, is_greedy in zip(samplings, greedy, strict=True)]
    logits = logits.astype(xp.float32)
    temperatures = _column(xp, [each.temperature for each in samplings])
    weights = xp.exp((logits - xp.max(logits, axis=1, keepdims=True)) / temperatures)
    tokens = _draw(xp, _truncate(xp, weights, samplings), uniforms)
    return xp.where(xp.array(greedy), xp.argmax(logits, axis=1), tokens) if any(greedy) else tokens


def top_indices(xp: ModuleType, values: Tensor, count: int) -> Tensor:
    """Return the places of each row's `count` largest values, in no order, without sorting whole rows."""
    rows, width = values.shape
    if xp is np or 2 * count * _SELECT_BLOCK > width:
        return xp.argpartition(-values, count - 1, axis=1)[:, :count]
    # Metal's partition is a full sort. The largest values lie in the blocks with the largest maxima, so only
    # those maxima and then those blocks are sorted.
    blocks = _in_blocks(xp, values, _SELECT_BLOCK, -math.inf)
    chosen = xp.argsort(xp.max(blocks, axis=2), axis=1)[:, -count:]
    candidates = xp.take_along_axis(blocks, chosen[:, :, None], axis=1).reshape(rows, -1)
    places = (chosen[:, :, None] * _SELECT_BLOCK + xp.arange(_SELECT_BLOCK, dtype=chosen.dtype)).reshape(rows, -1)
    best = xp.take_along_axis(places, xp.argsort(candidates, axis=1)[:, -count:], axis=1)
    return xp.minimum(best, width - 1) if width % _SELECT_BLOCK else best  # padding can tie with a masked token


def _truncate(xp: ModuleType, weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Zero the weights that top-k, top-p and min-p rule out. Each row's largest is 1, and ties stay in."""
    floors = _column(xp, [each.min_p for each in samplings])
    if any(_ranks(each) for each in samplings):
        floors = xp.maximum(_rank_floors(xp, weights, samplings), floors)
    elif not any(each.min_p for each in samplings):
        return weights
    return weights * (weights >= floors)


def _ranks(sampling: Sampling) -> bool:
    return bool(sampling.top_k) or sampling.top_p < 1


def _rank_floors(xp: ModuleType, weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Return the smallest weight in each row that top-k and top-p let in."""
    best = _best_weights(xp, weights, [each for each in samplings if _ranks(each)])
    count = best.shape[1]
    last = xp.array([[min(each.top_k or count, count) - 1] for each in samplings])
    if any(each.top_p < 1 for each in samplings):
        running = xp.cumsum(best, axis=1)
        top_p = _column(xp, [each.top_p for each in samplings])
        enough = running >= xp.take_along_axis(running, last, axis=1) * top_p
        last = xp.where(xp.array([[each.top_p < 1] for each in samplings]), xp.argmax(enough, axis=1)[:, None], last)
    floors = xp.take_along_axis(best, last.astype(xp.int32), axis=1)
    return floors if all(map(_ranks, samplings)) else floors * _column(xp, [_ranks(each) for each in samplings])


def _best_weights(xp: ModuleType, weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Return, in descending order, as many of each row's largest weights as any of `samplings` can let in."""
    width = weights.shape[1]
    count = max(min(each.top_k or width, width) for each in samplings)
    if count < width:
        weights = xp.take_along_axis(weights, top_indices(xp, weights, count), axis=1)
    elif xp is np and all(each.top_p < 1 for each in samplings):
        # How many tokens top-p needs depends on the values, which only the host can look at without a wait.
        weights = weights[:, ~(weights < _NEGLIGIBLE).all(axis=0)]
    return xp.sort(weights, axis=1)[:, ::-1]


def _draw(xp: ModuleType, weights: Tensor, uniforms: Sequence[tuple[float, float]]) -> Tensor:
    """Draw a block and then a token in it, since one running sum over a vocabulary would swallow small weights."""
    blocks = _in_blocks(xp, weights, _DRAW_BLOCK, 0)
    block = _draw_index(xp, xp.sum(blocks, axis=2), [first for first, _ in uniforms])
    inside = xp.take_along_axis(blocks, block[:, None, None], axis=1).squeeze(1)
    return block * _DRAW_BLOCK + _draw_index(xp, inside, [second for _, second in uniforms])


def _draw_index(xp: ModuleType, weights: Tensor, uniforms: list[float]) -> Tensor:
    running = xp.cumsum(weights, axis=1)
    return xp.argmax((running > running[:, -1:] * _column(xp, uniforms)) & (weights > 0), axis=1)


def _in_blocks(xp: ModuleType, values: Tensor, size: int, padding: float) -> Tensor:
    missing = -values.shape[1] % size
    if missing:
        values = xp.pad(values, ((0, 0), (0, missing)), constant_values=padding)
    return values.reshape(len(values), -1, size)


def _column(xp: ModuleType, values: Sequence[float]) -> Tensor:
    return xp.array([[float(value)] for value in values], xp.float32)
