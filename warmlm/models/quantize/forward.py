"""Quantises a model during one forward pass over the sample text.

Each linear layer is quantised at the moment that the pass reaches it, from the inputs that it is given there, and
then runs with its new weights. So this needs no knowledge of the architecture, each layer sees the errors of
those before it, and only one layer's 16-bit weights are in memory at a time.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_unflatten
from numpy.typing import NDArray

from warmlm.kernels import hooks
from warmlm.kernels.backend import Backend
from warmlm.kernels.ops import overrides_for
from warmlm.models.checkpoint.base import BetweenSteps
from warmlm.models.quantize import gptq, rounding
from warmlm.models.quantize.gptq import Floats
from warmlm.models.quantize.principal import INNER_LAYER, OUTPUT_LAYER, Budget, Directions, principal_directions

log = logging.getLogger(__name__)

_REPORTS = 10  # progress lines in the log
_EMBEDDING_ROWS = 4096  # rows that are quantised at once

_Rows = tuple[gptq.Codes, gptq.Grid]  # some quantised rows of a matrix


def quantize_calibrated(
    model: nn.Module, formats: rounding.Formats, tokens: mx.array, backend: Backend, between_steps: BetweenSteps
) -> None:
    """Quantise the layers that `formats` lists. `tokens` is the sample text, as [window, token]."""
    modules = dict(model.named_modules())
    parameters = sum(modules[path].weight.size for path in formats)
    quantizer = _Quantizer(formats, parameters, len(tokens), between_steps)
    stand_ins: dict[str, nn.Module] = {}
    for path in formats:
        if rounding.is_vocabulary(path):
            stand_ins[path] = _Vocabulary(path, modules[path], quantizer)
        elif type(modules[path]) is nn.Linear:
            stand_ins[path] = _Calibrating(path, modules[path], quantizer)
    model.update_modules(tree_unflatten(list(stand_ins.items())))
    with hooks.building(backend.device, overrides_for(backend.tier) if backend.tier else {}):
        model(tokens)  # the logits are never computed
    for path in formats:
        if path not in quantizer.finished:
            quantizer.quantize_in_parts(path, modules[path])
    model.update_modules(tree_unflatten(list(quantizer.finished.items())))


@dataclass(frozen=True)
class _InputProfile:
    """The statistics of one layer's inputs on the sample text."""

    statistics: gptq.Statistics
    principal: Directions


class _Quantizer:
    def __init__(self, formats: rounding.Formats, parameters: int, windows: int, between_steps: BetweenSteps) -> None:
        self.finished: dict[str, nn.Module] = {}
        self._formats = formats
        self._parameters = parameters
        self._windows = windows
        self._done = 0
        self._between_steps = between_steps
        self._latest: tuple[mx.array, Floats, _InputProfile] | None = None  # layers in a row often share an input
        self._observed: dict[str, _InputProfile] = {}

    def run_linear(self, path: str, layer: nn.Module, x: mx.array) -> mx.array:
        """Quantise a linear layer from its input, and return its output."""
        if path in self.finished:  # a model may use a layer twice
            output: mx.array = self.finished[path](x)
            return output
        if self._latest is None or self._latest[0] is not x:
            self._latest = None
            inputs = _inputs_of(path, x)
            self._latest = (x, inputs, self._profile_of(inputs, INNER_LAYER))
        _, inputs, profile = self._latest
        codes, grid = self._round(path, layer, _floats(layer.weight), profile)
        self._finish(path, layer, [(codes, grid)], profile)
        output = mx.array(inputs @ grid.values(codes).T).reshape(*x.shape[:-1], -1)
        return output + layer.bias if "bias" in layer else output

    def observe(self, path: str, x: mx.array) -> None:
        """Profile a layer's input, for `quantize_in_parts`."""
        self._latest = None
        self._observed[path] = self._profile_of(_inputs_of(path, x), OUTPUT_LAYER)

    def quantize_in_parts(self, path: str, layer: nn.Module) -> None:
        """Quantise a layer some rows at a time. With no profile of its inputs, it gets no error feedback."""
        self._latest = None
        profile = self._observed.pop(path, None)
        rows = layer.weight.reshape(-1, layer.weight.shape[-1])
        parts = []
        for start in range(0, len(rows), _EMBEDDING_ROWS):
            parts.append(self._round(path, layer, _floats(rows[start : start + _EMBEDDING_ROWS]), profile))
            self._between_steps()
        self._finish(path, layer, parts, profile)

    def _profile_of(self, inputs: Floats, budget: Budget) -> _InputProfile:
        statistics = gptq.statistics_of(inputs, self._between_steps)
        windows = self._windows if len(inputs) % self._windows == 0 else 1  # a layer may see only some tokens
        return _InputProfile(statistics, principal_directions(inputs.reshape(windows, -1, inputs.shape[1]), budget))

    def _round(self, path: str, layer: nn.Module, weight: Floats, profile: _InputProfile | None) -> _Rows:
        if not profile:
            grid = self._grid(path, layer, weight, np.ones(weight.shape[1], np.float32))
            return grid.nearest(weight), grid
        grid = self._grid(path, layer, weight, profile.statistics.importance)
        return gptq.round_with_feedback(weight, grid, profile.statistics, self._between_steps), grid

    def _grid(self, path: str, layer: nn.Module, weight: Floats, importance: Floats) -> gptq.Grid:
        def as_stored(values: Floats) -> Floats:
            stored = _floats(mx.array(values).astype(layer.weight.dtype))
            return np.where(stored == 0, np.float32(2**-24), stored)  # a scale of 0 would divide by zero

        return gptq.search_grid(weight, importance, **self._formats[path], as_stored=as_stored)

    def _finish(self, path: str, layer: nn.Module, parts: list[_Rows], profile: _InputProfile | None) -> None:
        """Make the quantised layer from runs of rows, and let go of the original's weights."""
        quantized = layer.to_quantized(**self._formats[path])
        packed = np.concatenate([_pack(codes, quantized.bits) for codes, _ in parts])
        quantized.weight = mx.array(packed).reshape(quantized.weight.shape)
        for name in ("scales", "biases"):
            values = np.concatenate([getattr(grid, name) for _, grid in parts])
            quantized[name] = mx.array(values).astype(layer.weight.dtype).reshape(quantized[name].shape)
        if profile and len(profile.principal):
            quantized.principal = profile.principal
        mx.eval(quantized.parameters())
        self.finished[path] = quantized
        self._report(layer.pop("weight").size)
        mx.clear_cache()

    def _report(self, parameters: int) -> None:
        before = _REPORTS * self._done // self._parameters
        self._done += parameters
        if _REPORTS * self._done // self._parameters > before:
            log.info("quantised %d%% of the weights", 100 * self._done // self._parameters)


class _Calibrating(nn.Module):
    """Stands in for a linear layer during the pass."""

    def __init__(self, path: str, layer: nn.Module, quantizer: _Quantizer) -> None:
        super().__init__()
        self.weight = mx.zeros(layer.weight.shape, layer.weight.dtype)  # for a model that asks its shape or type
        self._run: Callable[[mx.array], mx.array] = lambda x: quantizer.run_linear(path, layer, x)

    def __call__(self, x: mx.array) -> mx.array:
        return self._run(x)


class _Vocabulary(nn.Module):
    """Stands in for the embedding or the output layer, which may be one layer. It is quantised after the pass."""

    def __init__(self, path: str, layer: nn.Module, quantizer: _Quantizer) -> None:
        super().__init__()
        self.layer = layer
        self.weight = layer.weight
        self._observe: Callable[[mx.array], None] = lambda x: quantizer.observe(path, x)

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.layer(x) if isinstance(self.layer, nn.Embedding) else self.as_linear(x)
        return output

    def as_linear(self, x: mx.array) -> mx.array:
        self._observe(x)
        return mx.zeros((*x.shape[:-1], len(self.weight)))


def _inputs_of(path: str, x: mx.array) -> Floats:
    """Return a layer's input with one row for each token."""
    inputs = _floats(x).reshape(-1, x.shape[-1])
    if not np.isfinite(inputs).all():
        raise ValueError(f"the inputs of {path} are not finite numbers")
    return inputs


def _floats(array: mx.array) -> Floats:
    return np.asarray(array.astype(mx.float32))


def _pack(codes: gptq.Codes, bits: int) -> NDArray[np.uint32]:
    """Pack each row as MLX does: one stream of bits, lowest first. Eight codes fill `bits` bytes."""
    eights = codes.reshape(-1, 8)
    words = np.zeros(len(eights), "<u8")
    for index in range(8):
        words |= eights[:, index].astype(np.uint64) << np.uint64(index * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 8)[:, :bits]).reshape(len(codes), -1).view(np.uint32)
