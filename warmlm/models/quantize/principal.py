"""The principal directions of a layer's inputs, which calibration finds and the CPU kernels use.

A few channels of a model's activations are far larger than the rest, and they rise and fall together. The kernels take
that part out of an input before they round it to int8. A layer holds its directions as `principal`. They are not
weights, so they have a file of their own, which mlx-lm does not read.
"""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.models.checkpoint.safetensors import read_tensors

_TOKENS = 512  # sampled from the inputs
_ITERATIONS = 12
_GROUP = 64  # channels that share an int8 scale

Floats = NDArray[np.float32]
Directions = NDArray[np.float16]  # [direction, channel]


@dataclass(frozen=True)
class Budget:
    """Limits on the directions, since each one slows the product."""

    most: int
    least_gain: float  # how much each direction must lower `_peak_power`


INNER_LAYER = Budget(most=4, least_gain=3)
OUTPUT_LAYER = Budget(most=8, least_gain=1)  # int8 errs the most there, and few tokens need logits
_FIRST_TOKENS = Budget(most=1, least_gain=20)


def principal_directions(inputs: Floats, budget: Budget) -> Directions:
    """Return orthogonal unit vectors along which the inputs mostly lie. `inputs` is [window, token, channel]."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    # A text's first token can be a thousand times larger than the others, and must not count for more.
    usual = _leading_directions(_unit(rows[:: max(1, len(rows) // _TOKENS)]), budget)
    # But it has outliers of its own, and its error matters, since every later token attends to it.
    first_tokens = _unit(inputs[:, 0])
    for direction in usual:
        first_tokens = _without(direction, first_tokens)
    found = usual + _leading_directions(first_tokens, _FIRST_TOKENS)
    return np.array(found, np.float16).reshape(-1, inputs.shape[-1])


def _leading_directions(rows: Floats, budget: Budget) -> list[Floats]:
    """Return the rows' first principal components, by power iteration."""
    found = []
    for _ in range(budget.most):
        direction = _unit(rows[-1])
        for _ in range(_ITERATIONS):
            amounts = np.einsum("tc,c->t", rows, direction)
            direction = _unit(np.einsum("tc,t->c", rows, amounts))
        rest = _without(direction, rows)
        if _peak_power(rows) - _peak_power(rest) < budget.least_gain:
            break
        found.append(direction)
        rows = rest
    return found


def _peak_power(rows: Floats) -> float:
    """Return what the square of int8's error is proportional to: the square of each channel's group's largest value.

    For a unit vector, that is about 7 if it has no outliers, and 64 if one channel holds all of it.
    """
    peaks = np.maximum.reduceat(np.abs(rows), range(0, rows.shape[1], _GROUP), axis=1)
    return float(_GROUP * np.square(peaks).sum(axis=1).mean())


def _without(direction: Floats, rows: Floats) -> Floats:
    rest: Floats = rows - np.outer(np.einsum("tc,c->t", rows, direction), direction)
    return rest


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled: Floats = vectors / np.maximum(lengths, np.finfo(np.float32).tiny)
    return scaled


def directions_of(model: nn.Module) -> dict[str, Directions]:
    """Return the directions that a model's layers have, by their paths."""
    return {path: layer.principal for path, layer in model.named_modules() if hasattr(layer, "principal")}


def save_directions(model: nn.Module, file: Path) -> None:
    directions = directions_of(model)
    if directions:
        mx.save_safetensors(str(file), {path: mx.array(own) for path, own in directions.items()})


def load_directions(model: nn.Module, file: Path) -> None:
    directions = read_tensors(file)
    for path, layer in model.named_modules():
        if path in directions:
            layer.principal = np.array(directions[path])
