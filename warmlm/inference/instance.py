"""A model instance: one model's weights and engine, which come and go, and its queue, which stays."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Generic

import mlx.core as mx

from warmlm import machine
from warmlm.errors import RequestError
from warmlm.inference.budget import MemoryAccount
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.events import Sink
from warmlm.inference.job import Job, RequestT
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.loop import InferenceLoop
from warmlm.inference.metrics import Metrics
from warmlm.inference.problem import Problem
from warmlm.kernels.backend import worker_threads
from warmlm.settings import Settings


class ModelInstance(Generic[RequestT]):
    """The first group of methods is for any thread. The second is for the model manager, on the inference thread."""

    def __init__(
        self,
        settings: Settings,
        build_engine: Callable[[EngineContext[RequestT]], Engine],
        device: mx.Device,
        memory: MemoryAccount,
        loop: InferenceLoop,
        metrics: Metrics,
    ) -> None:
        self.settings = settings
        self.memory = memory
        self.queue: JobQueue[RequestT] = JobQueue()
        self.engine: Engine | None = None
        self.keep_alive = settings.idle_unload or math.inf  # the seconds for which it stays loaded when idle
        self.last_used = time.monotonic()
        self.ended: Future[None] = Future()  # with an exception, if its engine broke down
        self._build_engine = build_engine
        self._device = device
        self._loop = loop
        self._metrics = metrics
        self._load_requests: deque[tuple[float, Future[None]]] = deque()
        self._resources = ExitStack()

    def submit(self, request: RequestT, sink: Sink, *, background: bool = False) -> Job[RequestT]:
        self._loop.refuse_if_forked()
        problem = self.problem
        if problem:
            raise RequestError(problem.reason, status=503)
        job = Job(request, sink, self._loop.wake, self._metrics, background=background)
        self.queue.add(job)
        self._loop.wake()
        return job

    def request_load(self) -> Future[None]:
        """Have the model loaded, if it is not."""
        loaded: Future[None] = Future()
        loaded.set_running_or_notify_cancel()
        self._load_requests.append((time.perf_counter(), loaded))
        if self.ended.done():
            self.answer_load_requests(RequestError("the model is not running", status=503))
        self._loop.wake()
        return loaded

    def set_keep_alive(self, seconds: float) -> None:
        self.keep_alive = seconds
        self.last_used = time.monotonic()
        self._loop.wake()

    def use_disk(self, settings: Settings) -> int:
        """Switch to the disk cache of these settings, and return how many conversations it holds."""
        self.settings = settings
        return self._loop.call(lambda: self.engine.use_disk(settings) if self.engine else 0).result()

    @property
    def problem(self) -> Problem | None:
        engine = self.engine
        if engine and engine.problem:
            return engine.problem
        seconds = self._loop.stuck_seconds
        return Problem("stuck", f"one step of the model has run for {seconds:.0f} s") if seconds else None

    def stats(self) -> dict[str, int]:
        engine = self.engine
        return {"waiting": len(self.queue)} | (engine.stats() if engine else {})

    @property
    def expires_in(self) -> float:
        """How long it stays loaded, if no request comes."""
        return self.last_used + self.keep_alive - time.monotonic()

    # On the inference thread.

    @property
    def wanted_since(self) -> float:
        """Since when somebody has been waiting for this model, or infinity if nobody is."""
        requested_at = self._load_requests[0][0] if self._load_requests else math.inf
        return min(requested_at, self.queue.oldest)

    @property
    def busy(self) -> bool:
        """Whether it is loaded, and a client waits for something that it can work on."""
        return self.engine is not None and (self.engine.busy or self.queue.ready)

    def load(self, between_steps: Callable[[], None], claim_weights: Callable[[int, int | None], None]) -> None:
        context = EngineContext(self.settings, self.queue, self.memory, self._loop.wake, between_steps, claim_weights)
        self._resources.callback(self.memory.clear)
        self._resources.enter_context(worker_threads(self.settings.threads or machine.cpu_count()))
        with mx.stream(self._device):
            self.engine = self._build_engine(context)
        self._mark_used()

    def answer_load_requests(self, error: Exception | None = None) -> None:
        while self._load_requests:
            _, loaded = self._load_requests.popleft()
            if error:
                loaded.set_exception(error)
            else:
                loaded.set_result(None)

    def step(self) -> bool:
        if not self.engine:
            return False
        was_busy = self.busy
        with self._loop.stepping(), mx.stream(self._device):
            worked = self.engine.step()
        if was_busy:
            self._mark_used()
        return worked

    def unload(self) -> None:
        engine = self.engine
        try:
            if engine:
                with mx.stream(self._device):
                    engine.close()
        finally:
            self.engine = None
            self.keep_alive = self.settings.idle_unload or math.inf
            self._resources.close()

    def _mark_used(self) -> None:
        self.last_used = time.monotonic()
        self.memory.mark_used()
