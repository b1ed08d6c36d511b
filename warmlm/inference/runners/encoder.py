"""Runs an encoder's pass a layer at a time, so that streams and cancels don't wait for the whole of it."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import mlx.core as mx

from warmlm.inference.kv.state import arrays_in
from warmlm.kernels import hooks
from warmlm.kernels.backend import Backend
from warmlm.kernels.encoders import encoder_overrides, repack_encoder

_T = TypeVar("_T")
Sliced = Generator[None, None, _T]  # each `next` does a little of the work


class Slicer:
    def __init__(self, model: Any, backend: Backend, rehearse: Callable[[], object]) -> None:
        """Reads `model`'s weights. `rehearse` builds a pass like those to come."""
        self._device, self._overrides = backend.device, encoder_overrides(backend.tier) if backend.tier else {}
        packed = repack_encoder(model, backend.tier, lambda: self._build(rehearse)) if backend.tier else 0
        mx.eval(model.parameters())
        self.weight_bytes = packed + sum(array.nbytes for array in arrays_in(model.parameters()))

    def run(self, build: Callable[[], _T]) -> Sliced[_T]:
        """Computes the arrays that `build` gives."""
        result, milestones = self._build(build)
        while milestones:
            mx.eval(milestones.popleft())
            yield
        mx.eval(result)
        return result

    def _build(self, build: Callable[[], _T]) -> tuple[_T, deque[mx.array]]:
        milestones: deque[mx.array] = deque()
        inner = self._overrides.get(hooks.ATTENTION)

        def attention(queries: mx.array, *others: Any, **options: Any) -> Any:
            milestones.append(queries)
            return inner(queries, *others, **options) if inner else None

        with hooks.building(self._device, {**self._overrides, hooks.ATTENTION: attention}):
            return build(), milestones
