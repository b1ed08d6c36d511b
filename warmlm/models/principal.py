"""The principal directions of a layer's inputs, which calibration finds and the CPU kernels use.

A few channels of a model's activations are far larger than the rest, and they rise and fall together. The kernels take
that part out of an input before they round it to int8. A layer holds its directions as `principal`. They are no
weights, so they have a file of their own, which mlx-lm does not read.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.models.folder import read_tensors

_TOKENS = 512  # that are looked at
_ITERATIONS = 12
_LEAST_SHARE = 0.1  # of the energy that is left in the inputs. Taking out less is not worth its time

Directions = NDArray[np.float16]  # [direction, channel]


def principal_directions(inputs: NDArray[np.float32], most: int) -> Directions:
    """Return at most `most` unit vectors along which the inputs mostly lie. `inputs` has one row for each token."""
    # A text's first token can be a thousand times larger than the others, and must not count for more.
    rows = _unit(inputs[:: max(1, len(inputs) // _TOKENS)])
    found = []
    for _ in range(most):
        direction = _unit(rows[-1])
        for _ in range(_ITERATIONS):
            amounts = np.einsum("tc,c->t", rows, direction)
            direction = _unit(np.einsum("tc,t->c", rows, amounts))
        if np.square(amounts).sum() <= _LEAST_SHARE * np.square(rows).sum():
            break
        found.append(direction)
        rows -= np.outer(amounts, direction)
    return np.array(found, np.float16).reshape(-1, inputs.shape[1])


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled: NDArray[np.float32] = vectors / np.maximum(lengths, np.finfo(np.float32).tiny)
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
