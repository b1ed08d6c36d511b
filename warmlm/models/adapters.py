"""Puts several LoRA adapters into one model, so that each token of a batch may use another.

A layer stacks the matrices of all the adapters, and a token's gate lets only its own adapter's ranks through.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten

from warmlm.models.lora import Adapter, LoRALinear, LoRAWeights

_RANK_MULTIPLE = 32  # the CPU kernels take whole groups of inputs


class _Selection(threading.local):
    adapters: mx.array | None = None


_selection = _Selection()


@contextmanager
def selecting(adapters: mx.array | None) -> Iterator[None]:
    """Give each token of the passes that are built meanwhile an adapter, numbered from 1. 0 or None is no adapter."""
    _selection.adapters = adapters
    try:
        yield
    finally:
        _selection.adapters = None


def add_adapters(model: nn.Module, adapters: Sequence[Adapter]) -> None:
    """Change the model so that `selecting` chooses among these adapters. Call it before the weights are repacked."""
    by_adapter = [adapter.layers_for(model) for adapter in adapters]
    modules = dict(model.named_modules())
    replacements = []
    for path in dict.fromkeys(path for layers in by_adapter for path in layers):
        updates = {number: layers[path] for number, layers in enumerate(by_adapter, 1) if path in layers}
        replacements.append((path, MultiLoRALinear(modules[path], updates, len(adapters))))
    model.update_modules(tree_unflatten(replacements))
    model.eval()


class MultiLoRALinear(LoRALinear):
    """A linear layer with the updates of several adapters, by their numbers."""

    def __init__(self, linear: nn.Module, updates: dict[int, LoRAWeights], count: int) -> None:
        down = mx.concatenate([update.down for update in updates.values()], axis=0)
        up = mx.concatenate([update.up for update in updates.values()], axis=1)
        padding = -len(down) % _RANK_MULTIPLE
        gates = np.zeros((1 + count, len(down) + padding), np.float32)
        start = 0
        for number, update in updates.items():
            gates[number, start : start + len(update.down)] = update.scale
            start += len(update.down)

        stacked = LoRAWeights(mx.pad(down, [(0, padding), (0, 0)]), mx.pad(up, [(0, 0), (0, padding)]), scale=1.0)
        super().__init__(linear, stacked)
        self.gates = nn.Embedding(*gates.shape)
        self.gates.weight = mx.array(gates)

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.linear(x)
        if _selection.adapters is None:
            return output
        gates = self.gates(_selection.adapters).reshape(*x.shape[:-1], -1)
        update: mx.array = self.up(self.down(x) * gates)
        return output + update.astype(output.dtype)
