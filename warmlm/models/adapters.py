"""Puts LoRA adapters into a model: one for every request, or several of which each token of a batch picks one.

Call `apply_adapter` and `add_adapters` before the model's weights are repacked for the CPU kernels.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten

from warmlm.errors import one_line
from warmlm.models.lora import Adapter, LoRAWeights
from warmlm.models.weights import weights_of
from warmlm.upstream import import_mlx_lm_utils

_RANK_MULTIPLE = 32  # the CPU kernels take whole groups of inputs


class _Selection(threading.local):
    adapters: mx.array | None = None


_selection = _Selection()


@contextmanager
def selecting(adapters: mx.array | None) -> Iterator[None]:
    """Set each token's adapter for the forward passes in the block. Adapters count from 1, and 0 or None is none."""
    outer, _selection.adapters = _selection.adapters, adapters
    try:
        yield
    finally:
        _selection.adapters = outer


class LoRALinear(nn.Module):
    """A linear layer plus a low-rank update. Its matrices are linear layers too, so that the CPU kernels run them.

    With `gates`, the matrices stack several adapters. Row n of the gates has adapter n's scale at that adapter's
    ranks, and 0 at the others.
    """

    def __init__(self, linear: nn.Module, weights: LoRAWeights, gates: mx.array | None = None) -> None:
        super().__init__()
        self.linear = linear
        self.down = _with_weight(nn.Linear(1, 1, bias=False), weights.down)
        self.up = _with_weight(nn.Linear(1, 1, bias=False), weights.up)
        self.scale = weights.scale
        self.gates = None if gates is None else _with_weight(nn.Embedding(*gates.shape), gates)

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.linear(x)
        if self.gates is None:
            update: mx.array = self.scale * self.up(self.down(x))
        elif _selection.adapters is None:
            return output
        else:
            gates = self.gates(_selection.adapters).reshape(*x.shape[:-1], -1)
            update = self.up(self.down(x) * gates)
        return output + update.astype(output.dtype)


def apply_adapter(model: nn.Module, adapter: Adapter) -> None:
    """Change the model so that every request gets this adapter."""
    if adapter.from_mlx_lm and adapter.extra:
        _apply_with_mlx_lm_layers(model, adapter)
    else:
        modules = dict(model.named_modules())
        adapted = [(path, LoRALinear(modules[path], weights)) for path, weights in adapter.layers_for(model).items()]
        model.update_modules(tree_unflatten(adapted))
    model.eval()


def add_adapters(model: nn.Module, adapters: Sequence[Adapter]) -> None:
    """Change the model so that `selecting` chooses among these adapters."""
    by_adapter = [adapter.layers_for(model) for adapter in adapters]
    modules = dict(model.named_modules())
    adapted = []
    for path in dict.fromkeys(path for layers in by_adapter for path in layers):
        updates = {number: layers[path] for number, layers in enumerate(by_adapter, 1) if path in layers}
        adapted.append((path, LoRALinear(modules[path], *_stacked(updates, len(adapters)))))
    model.update_modules(tree_unflatten(adapted))
    model.eval()


def _stacked(updates: dict[int, LoRAWeights], count: int) -> tuple[LoRAWeights, mx.array]:
    """Return one layer's updates as a single pair of matrices, and the gates for adapters 0 to `count`."""
    down = mx.concatenate([update.down for update in updates.values()], axis=0)
    up = mx.concatenate([update.up for update in updates.values()], axis=1)
    padding = -len(down) % _RANK_MULTIPLE
    gates = np.zeros((1 + count, len(down) + padding), np.float32)
    start = 0
    for number, update in updates.items():
        gates[number, start : start + len(update.down)] = update.scale
        start += len(update.down)
    stacked = LoRAWeights(mx.pad(down, [(0, padding), (0, 0)]), mx.pad(up, [(0, 0), (0, padding)]), scale=1.0)
    return stacked, mx.array(gates)


def _apply_with_mlx_lm_layers(model: nn.Module, adapter: Adapter) -> None:
    """Apply what else mlx-lm trains: DoRA, LoRA on experts or embeddings, or a full fine-tune."""
    import_mlx_lm_utils()  # which the tuner would import, with its change to the open-file limit
    from mlx_lm.tuner.utils import linear_to_lora_layers  # slow to import

    config = adapter.config
    method = config.get("fine_tune_type", "lora")
    try:
        if method != "full":
            linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"], use_dora=method == "dora")
    except Exception as error:  # mlx-lm checks nothing in the config
        raise adapter.misfit(one_line(error)) from None
    weights = weights_of(model)
    for name, tensor in adapter.tensors.items():
        is_trained = method == "full" or name.endswith((".lora_a", ".lora_b", ".m"))
        if not (is_trained and name in weights and weights[name].shape == tensor.shape):
            raise adapter.misfit(f"it has {name} of the shape {tensor.shape}, and the model does not")
    model.load_weights(list(adapter.tensors.items()), strict=False)


def _with_weight(layer: nn.Module, weight: mx.array) -> nn.Module:
    layer.weight = weight
    return layer
