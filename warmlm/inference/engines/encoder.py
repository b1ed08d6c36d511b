"""Computes embeddings and rerank scores. Inputs share a pass with no padding, and no result depends on its batch."""

import logging
from abc import abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.events import Embedding, Event, Score
from warmlm.inference.job import Job, RequestT
from warmlm.inference.request import EmbedRequest, ScoreRequest
from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.inference.runners.encoder_plan import plan_for
from warmlm.kernels.backend import Backend
from warmlm.models.encoders.dense import Floats
from warmlm.models.encoders.embedding import EmbeddingRecipe
from warmlm.models.encoders.rerank import RerankRecipe
from warmlm.models.families.inputs import within_inputs
from warmlm.models.families.layers import Attend, Ints, attend_to_all

log = logging.getLogger("warmlm")

# Tokens in a pass. Another model's stream may have to wait for one layer of a pass.
_CPU_ROWS = 512
_GPU_ROWS = 8192
_UNSLICED_ROWS = 32  # A pass of so few takes about as long as one layer of a full pass, so it is done at once.


@dataclass(frozen=True)
class _Input(Generic[RequestT]):
    job: Job[RequestT]
    index: int

    @property
    def tokens(self) -> list[int]:
        return self.job.prompts[self.index].tokens


class EncoderEngine(Engine, Generic[RequestT]):
    """Batches inputs and runs the encoder a layer at a time. A subclass turns the output into events."""

    def __init__(self, model: nn.Module, backend: Backend, context: EngineContext[RequestT], sample: list[int]) -> None:
        """`sample` is the input of a warm-up pass."""
        self._model = model
        self._queue = context.queue
        self._slicer = Slicer(model, backend, lambda: self._forward([sample]))
        self._plan = plan_for(model, backend, self._slicer)
        self._max_rows = _GPU_ROWS if backend.on_gpu else _CPU_ROWS
        self._batch: list[_Input[RequestT]] = []
        self._slices: Sliced[None] = self._encode([])
        context.settle_weights(self._slicer.weight_bytes)

    @property
    def busy(self) -> bool:
        return bool(self._batch)

    def step(self) -> bool:
        self._queue.drop_abandoned()
        if all(each.job.cancelled for each in self._batch):
            self.close()
            self._batch = self._next_batch()
            self._slices = self._encode(self._batch)
        if not self._batch:
            return False
        try:
            next(self._slices)
        except StopIteration:
            self._batch = []
        except Exception as error:
            log.exception("a step failed")
            for each in self._batch:
                each.job.fail(error)
            self._batch = []
        return True

    def close(self) -> None:
        for each in self._batch:
            each.job.abandon()
        self._batch = []

    def _next_batch(self) -> list[_Input[RequestT]]:
        """Take inputs from the queue. Requests take turns there, so a query does not wait for a large batch."""
        batch = []
        rows = 0
        while rows < self._max_rows:
            admitted = self._queue.next_choice()
            if not admitted:
                break
            batch.append(_Input(*admitted))
            batch[-1].job.record_start()
            rows += len(batch[-1].tokens)
        return sorted(batch, key=lambda each: len(each.tokens))

    def _encode(self, batch: list[_Input[RequestT]]) -> Sliced[None]:
        inputs = [each.tokens for each in batch]
        is_short = sum(map(len, inputs)) <= _UNSLICED_ROWS
        if self._plan:
            output = yield from self._plan.run(inputs, self._type_ids(inputs), whole=is_short)
        else:
            output = np.asarray((yield from self._slicer.run(lambda: self._forward(inputs), whole=is_short)))
        for each, event in zip(batch, self._events(batch, output), strict=True):
            if not each.job.ended:
                each.job.sink(event)
                each.job.finish_choice()

    def _type_ids(self, inputs: list[list[int]]) -> list[list[int]] | None:
        """Return each token's segment, or None if all are in the first."""
        return None

    @abstractmethod
    def _forward(self, inputs: list[list[int]]) -> mx.array:
        """Build a pass over the inputs."""

    @abstractmethod
    def _events(self, batch: list[_Input[RequestT]], output: Floats) -> list[Event]:
        """Return each input's result."""


def _end_to_end(inputs: list[list[int]]) -> tuple[Ints, Ints, Attend]:
    """Return the tokens and positions of the inputs laid end to end, and an attention that stays within each input."""
    positions = np.concatenate([np.arange(len(tokens), dtype=np.int32) for tokens in inputs])
    attend = attend_to_all if len(inputs) == 1 else within_inputs(positions, attend_to_all)
    return np.concatenate(inputs, dtype=np.int32), positions, attend


class EmbeddingEngine(EncoderEngine[EmbedRequest]):
    def __init__(
        self, model: nn.Module, backend: Backend, context: EngineContext[EmbedRequest], recipe: EmbeddingRecipe
    ) -> None:
        self._recipe = recipe
        super().__init__(model, backend, context, sample=[0, 1])

    def _forward(self, inputs: list[list[int]]) -> mx.array:
        hidden: mx.array = self._model(*_end_to_end(inputs))
        return hidden.astype(mx.float32)

    def _events(self, batch: list[_Input[EmbedRequest]], output: Floats) -> list[Event]:
        ends = accumulate(len(each.tokens) for each in batch)
        return [
            Embedding(
                each.index, self._recipe.vector_of(output[end - len(each.tokens) : end], each.job.request.dimensions)
            )
            for each, end in zip(batch, ends, strict=True)
        ]


class RerankEngine(EncoderEngine[ScoreRequest]):
    def __init__(
        self, model: nn.Module, backend: Backend, context: EngineContext[ScoreRequest], recipe: RerankRecipe
    ) -> None:
        self._recipe = recipe
        sample = recipe.chunks_of(recipe.read_query("a"), "b").inputs[0]
        super().__init__(model, backend, context, sample)

    def _type_ids(self, inputs: list[list[int]]) -> list[list[int]]:
        return [self._recipe.type_ids(tokens) for tokens in inputs]

    def _forward(self, inputs: list[list[int]]) -> mx.array:
        type_ids = np.concatenate(self._type_ids(inputs), dtype=np.int32)
        logits: mx.array = self._model.score(*_end_to_end(inputs), type_ids)
        return logits.astype(mx.float32)

    def _events(self, batch: list[_Input[ScoreRequest]], output: Floats) -> list[Event]:
        return [Score(each.index, self._recipe.score_of(row)) for each, row in zip(batch, output, strict=True)]
