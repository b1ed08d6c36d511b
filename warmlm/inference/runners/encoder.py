"""Runs an encoder's pass a layer at a time, so that streams and cancels don't wait for the whole of it."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import TypeVar

import mlx.core as mx
from mlx import nn

from warmlm.kernels import hooks
from warmlm.kernels.backend import Backend
from warmlm.kernels.layers import repack
from warmlm.kernels.ops import overrides_for
from warmlm.models.weights import bytes_of

_T = TypeVar("_T")
Sliced = Generator[None, None, _T]  # each `next` does a little of the work


class Slicer:
    """Computes an encoder's passes in slices, each of which ends at an attention layer."""

    def __init__(
        self, model: nn.Module, backend: Backend, rehearse: Callable[[], object], *, may_round: bool = False
    ) -> None:
        """Read the weights of `model`. `rehearse` builds a pass like those to come.

        With `may_round`, products and attention are computed in 16 bits where that is quicker.
        """
        self._device = backend.device
        self._overrides = overrides_for(backend.tier, may_round=may_round) if backend.tier else {}
        packed_bytes = 0
        if backend.tier:
            packed_bytes = repack(model, backend.tier, lambda: self._build(rehearse), may_round=may_round)
        mx.eval(model.parameters())
        self.weight_bytes = packed_bytes + bytes_of(model)

    def run(self, build: Callable[[], _T], *, whole: bool = False) -> Sliced[_T]:
        """Compute the arrays that `build` returns. With `whole`, do so in one slice."""
        result, queries_by_layer = self._build(build)
        while queries_by_layer and not whole:
            mx.eval(queries_by_layer.popleft())
            yield
        mx.eval(result)
        return result

    def building(self) -> AbstractContextManager[None]:
        """Return a context in which a graph gets the back end's kernels."""
        return hooks.building(self._device, self._overrides)

    def _build(self, build: Callable[[], _T]) -> tuple[_T, deque[mx.array]]:
        """Return the result of `build`, and the queries of each attention layer."""
        queries_by_layer: deque[mx.array] = deque()
        inner = self._overrides.get(hooks.ATTENTION)

        def attention(queries: mx.array, *others: object, **options: object) -> object:
            queries_by_layer.append(queries)
            return inner(queries, *others, **options) if inner else None

        with hooks.building(self._device, {**self._overrides, hooks.ATTENTION: attention}):
            return build(), queries_by_layer
