"""Fixes what a model's `sanitize` gets wrong for layers that another library has quantised."""

import re
from collections.abc import Collection

import mlx.core as mx

from warmlm.models.checkpoint.formats.convert import Tensors

_FIRST_EXPERT = re.compile(r"(.+\.)experts\.0\.(\w+\.(?:scales|biases))")


def settle(tensors: Tensors, expected: Collection[str]) -> Tensors:
    """Return renamed tensors as a model with the `expected` parameters takes them, or raise `ValueError`."""
    # AutoGPTQ gives every layer a bias, which is zero where the model has none.
    surplus = [name for name in tensors if name.endswith(".bias") and name not in expected]
    zero = {name for name in surplus if not tensors[name].any()}
    tensors = _with_stacked_scales({name: tensor for name, tensor in tensors.items() if name not in zero})
    for name in tensors:
        codes = tensors.get(name.removesuffix("scales") + "weight") if name.endswith(".scales") else None
        if codes is not None and codes.dtype != mx.uint32:
            raise ValueError(f"mlx-lm rescales {name.removesuffix('.scales')} as it loads, which needs floats")
    return tensors


def _with_stacked_scales(tensors: Tensors) -> Tensors:
    """Some families stack their experts' weights, and leave each expert's scales and biases where they were."""
    for match in filter(None, map(_FIRST_EXPERT.fullmatch, list(tensors))):
        block, part = match.groups()
        stacked = tensors.get(f"{block}switch_mlp.{part.partition('.')[0]}.weight")
        if stacked is not None:
            experts = [tensors.pop(f"{block}experts.{index}.{part}") for index in range(len(stacked))]
            tensors[f"{block}switch_mlp.{part}"] = mx.stack(experts)
    return tensors
