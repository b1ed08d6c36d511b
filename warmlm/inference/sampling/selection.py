"""Picks a token from each row of logits: temperature, top-k, top-p and min-p, in that order.

The draw is Gumbel-max: each token has noise of its own, and the largest weight over noise wins. A drafter that knows
the noise and has a rough idea of the weights therefore tends to pick the same token.
"""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmlm.errors import RequestError
from warmlm.inference.request import Sampling

Tensor = Any  # an array of `xp`, which is numpy or mlx.core; the two have no common type

NoiseKey = tuple[int, int]  # two random numbers of 32 bits, which decide the noise of every token at one position

_ALMOST_ONE = 1 - 2.0**-23
_SELECT_BLOCK = 64  # tokens
_NEGLIGIBLE = 2.0**-25  # adding this to a float32 of at least 1 changes nothing


def refuse_if_not_finite(largest_logit: float) -> None:
    """Raise if a row of logits has a NaN or an overflow, both of which its maximum shows."""
    if not math.isfinite(largest_logit):
        raise RequestError(
            "the model's logits are NaN or infinite: its weights are damaged, or its activations overflow their type",
            status=500,
        )


def pick_tokens(xp: ModuleType, logits: Tensor, samplings: Sequence[Sampling], keys: Sequence[NoiseKey]) -> Tensor:
    """Return a token for each row of `logits`, by that row's parameters and noise."""
    if all(each.is_greedy for each in samplings):
        return logits.argmax(axis=1)
    codes = _token_codes(xp, logits.shape[1])
    if xp is np and len(logits) == 1:
        tokens = _contenders(logits[0], samplings[0])
        if tokens is not None:
            return tokens[_pick_columns(np, logits[:, tokens], codes[tokens], samplings, keys)]
    return _pick_columns(xp, logits, codes, samplings, keys)


def gumbel_noise(tokens: NDArray[np.intp], width: int, key: NoiseKey) -> NDArray[np.float32]:
    """Return what `pick_tokens` in effect adds to these tokens' logits, once they are divided by the temperature."""
    noise: NDArray[np.float32] = -np.log(-_negative_noise(np, _token_codes(np, width)[tokens], [key])[0])
    return noise


def at_least_largest(row: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Return the places of a row's `count` largest values, of their ties, and of a few more, in order of place."""
    columns = len(row) // _SELECT_BLOCK
    if columns < 2 * count:
        return np.arange(len(row))
    maxima = row[: columns * _SELECT_BLOCK].reshape(_SELECT_BLOCK, columns).max(axis=0)
    return np.flatnonzero(~(row < np.partition(maxima, -count)[-count]))


def top_indices(xp: ModuleType, values: Tensor, count: int) -> Tensor:
    """Return the places of each row's `count` largest values, in no order, without sorting whole rows."""
    rows, width = values.shape
    if xp is np or 2 * count * _SELECT_BLOCK > width:
        return xp.argpartition(-values, count - 1, axis=1)[:, :count]
    # Metal's partition is a full sort. The largest values lie in the blocks with the largest maxima, so only
    # those maxima and then those blocks are sorted.
    blocks = _in_blocks(xp, values)
    chosen = xp.argsort(xp.max(blocks, axis=2), axis=1)[:, -count:]
    candidates = xp.take_along_axis(blocks, chosen[:, :, None], axis=1).reshape(rows, -1)
    places = (chosen[:, :, None] * _SELECT_BLOCK + xp.arange(_SELECT_BLOCK, dtype=chosen.dtype)).reshape(rows, -1)
    best = xp.take_along_axis(places, xp.argsort(candidates, axis=1)[:, -count:], axis=1)
    return xp.minimum(best, width - 1) if width % _SELECT_BLOCK else best  # padding can tie with a masked token


def _contenders(row: NDArray[np.float32], sampling: Sampling) -> NDArray[np.intp] | None:
    """Return a few tokens that include all that may be sampled, or None. Only the host can look without a wait."""
    if sampling.top_k:
        return at_least_largest(row, sampling.top_k)
    if sampling.top_p < 1:
        return np.flatnonzero(~(row < row.max() + sampling.temperature * math.log(_NEGLIGIBLE)))
    return None


def _pick_columns(
    xp: ModuleType, logits: Tensor, codes: Tensor, samplings: Sequence[Sampling], keys: Sequence[NoiseKey]
) -> Tensor:
    greedy = [each.is_greedy for each in samplings]
    samplings = [Sampling() if each.is_greedy else each for each in samplings]
    logits = logits.astype(xp.float32)
    temperatures = _column(xp, [each.temperature for each in samplings])
    weights = xp.exp((logits - xp.max(logits, axis=1, keepdims=True)) / temperatures)
    columns = xp.argmin(_truncate(xp, weights, samplings) / _negative_noise(xp, codes, keys), axis=1)
    return xp.where(xp.array(greedy), xp.argmax(logits, axis=1), columns) if any(greedy) else columns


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
    return xp.sort(weights, axis=1)[:, ::-1]


def _negative_noise(xp: ModuleType, codes: Tensor, keys: Sequence[NoiseKey]) -> Tensor:
    """Return minus an exponential variate for each key and token, from a multiply-add hash of the token's code."""
    multipliers = xp.array([[first | 1] for first, _ in keys], xp.uint32)
    offsets = xp.array([[second] for _, second in keys], xp.uint32)
    bits = codes * multipliers + offsets
    # An unlikely token wins only with noise near 0, so that end gets all 32 bits.
    return xp.log1p((bits.astype(xp.float32) + 0.5) * (-_ALMOST_ONE / 2**32))


@cache
def _token_codes(xp: ModuleType, width: int) -> Tensor:
    """Return a different number for each token, scrambled so that no arithmetic relates one to another."""
    codes = np.arange(width, dtype=np.uint32)
    for _ in range(3):
        codes = (codes ^ (codes >> 16)) * np.uint32(0x9E3779B1) + np.uint32(1)
    return xp.array(codes ^ (codes >> 16))


def _in_blocks(xp: ModuleType, values: Tensor) -> Tensor:
    missing = -values.shape[1] % _SELECT_BLOCK
    if missing:
        values = xp.pad(values, ((0, 0), (0, missing)), constant_values=-math.inf)
    return values.reshape(len(values), -1, _SELECT_BLOCK)


def _column(xp: ModuleType, values: Sequence[float]) -> Tensor:
    return xp.array([[float(value)] for value in values], xp.float32)
