"""Reads the hidden states inside a model, without changing its definition."""

import mlx.core as mx
from mlx import nn


class Taps:
    """Records the outputs of some modules. It is no list or dict, which a module would take for parameters."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._outputs: dict[int, mx.array] = {}
        self._order = [id(module) for module in modules]
        for module in {id(module): module for module in modules}.values():
            self._tap(module)

    def take(self) -> list[mx.array]:
        """Return each module's output in the latest pass, and let go of them."""
        outputs = [self._outputs[key] for key in self._order]
        self._outputs.clear()
        return outputs

    def _tap(self, module: nn.Module) -> None:
        original = type(module)

        def call(tapped: nn.Module, *args: object, **kwargs: object) -> object:
            output = original.__call__(tapped, *args, **kwargs)
            self._outputs[id(tapped)] = output[0] if isinstance(output, tuple) else output
            return output

        module.__class__ = type(original.__name__, (original,), {"__call__": call})
