"""Computes embeddings. Inputs share a pass with no padding, and a vector does not depend on its batch."""

import logging
from collections.abc import Callable
from itertools import accumulate, groupby, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.events import Embedding
from warmlm.inference.generator import Stepper
from warmlm.inference.job import Job
from warmlm.inference.runners.encoder import Sliced, Slicer
from warmlm.kernels.backend import Backend
from warmlm.models.embedding import Recipe
from warmlm.models.families.layers import attend_to_all

log = logging.getLogger(__name__)

_CPU_ROWS, _GPU_ROWS = 512, 8192  # tokens in a pass; a stream waits for one layer of it


class Embedder(Stepper):
    def __init__(self, model: Any, backend: Backend, recipe: Recipe, scheduler: Scheduler) -> None:
        self._model, self._recipe, self._scheduler = model, recipe, scheduler
        self._slicer = Slicer(model, backend, lambda: self._graph([[0, 1]]))
        self._rows = _GPU_ROWS if backend.device == mx.gpu else _CPU_ROWS
        self._batch: list[tuple[Job, int]] = []
        self._work: Sliced[None] | None = None

    def step(self) -> bool:
        for job in self._scheduler.take_abandoned():
            job.abandon()
        if not self._work or all(job.cancelled for job, _ in self._batch):
            self._drop_batch(lambda job: job.cancelled)
            self._take_batch()
        if not self._work:
            return False
        try:
            next(self._work)
        except StopIteration:
            self._work = None
        except Exception as error:
            log.exception("a step failed")
            for job, _ in self._batch:
                job.crash(error)
            self._work = None
        return True

    def close(self) -> None:
        self._drop_batch(lambda job: True)

    def _drop_batch(self, unwanted: Callable[[Job], bool]) -> None:
        for job, _ in self._batch:
            if unwanted(job):
                job.abandon()
        self._batch, self._work = [], None

    def _take_batch(self) -> None:
        """Requests take turns, so a query does not wait for a large batch."""
        lengths: list[int] = []
        for job, index in self._scheduler.admit(lambda: sum(lengths) >= self._rows):
            job.note_begun()
            self._batch.append((job, index))
            lengths.append(len(job.prompts[index].tokens))
        self._batch.sort(key=lambda each: len(each[0].prompts[each[1]].tokens))
        self._work = self._embed(self._batch) if self._batch else None

    def _embed(self, batch: list[tuple[Job, int]]) -> Sliced[None]:
        inputs = [job.prompts[index].tokens for job, index in batch]
        hidden = np.asarray((yield from self._slicer.run(lambda: self._graph(inputs))))
        for (job, index), rows in zip(batch, np.split(hidden, list(accumulate(map(len, inputs)))), strict=False):
            if not job.ended:
                job.sink(Embedding(index, self._recipe.vector_of(rows, job.request.dimensions)))
                job.finish_choice()

    def _graph(self, inputs: list[list[int]]) -> Any:
        runs = [(len(list(same)), length) for length, same in groupby(map(len, inputs))]
        ends = list(pairwise(accumulate((count * length for count, length in runs), initial=0)))

        def attend(index: int, *parts: mx.array) -> mx.array:
            """Neighbours of one length are a batch."""
            by_token, outputs = [part.swapaxes(1, 2)[0] for part in parts], []
            for run, (start, end) in zip(runs, ends, strict=True):
                own = (mx.unflatten(part[start:end], 0, run).swapaxes(1, 2) for part in by_token)
                outputs.append(attend_to_all(index, *own).swapaxes(1, 2).flatten(0, 1))
            return mx.concatenate(outputs)[None].swapaxes(1, 2)

        positions = np.concatenate([np.arange(len(each), dtype=np.int32) for each in inputs])
        return self._model(np.concatenate(inputs, dtype=np.int32), positions, attend).astype(mx.float32)
