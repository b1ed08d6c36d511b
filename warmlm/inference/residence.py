"""The inference thread's outer loop: it steps the engine, sleeps when idle, and unloads and reloads the model."""

import gc
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from warmlm import machine
from warmlm.errors import RequestError, one_line
from warmlm.inference.engines.decode.cost_model import TimeShare
from warmlm.inference.engines.decode.engine import Engine
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.events import Sink
from warmlm.inference.generator import Generator, Problem, Stepper
from warmlm.inference.job import Job
from warmlm.inference.request import EmbedRequest, Request
from warmlm.kernels.backend import worker_threads
from warmlm.settings import Settings

log = logging.getLogger("warmlm")


@dataclass(frozen=True)
class Tenant:
    """How to load a model, each time that it is needed."""

    load: Callable[[Settings, Scheduler, Callable[[], None]], Stepper]  # the last argument wakes the thread
    refuse: Callable[[Any], None] = lambda request: None  # raises for what that model can't do


class Residence(Generator):
    """It must be made on the thread that calls `run`."""

    def __init__(self, settings: Settings, generating: Tenant | None, embedding: Tenant | None) -> None:
        self._settings, self._generating, self._embedding = settings, generating, embedding
        super().__init__(settings.parallel)
        self._disk_changes: deque[Future[int]] = deque()
        self._held: ExitStack | None = None
        self._engine: Stepper | None = None
        self._embedder: Stepper | None = None
        self._share = TimeShare()
        self._move_in()

    @property
    def loaded(self) -> bool:
        return self._held is not None

    @property
    def engine(self) -> Engine:
        """For a caller that knows it to be an autoregressive model on this machine."""
        assert isinstance(self._engine, Engine)
        return self._engine

    @property
    def problem(self) -> Problem | None:
        engine = self._engine
        return (engine.problem if engine else None) or super().problem

    def figures(self) -> dict[str, int]:
        engine = self._engine
        return super().figures() | (engine.figures() if engine else {})

    def submit(self, request: Request, sink: Sink) -> Job:
        if not (tenant := self._embedding if isinstance(request, EmbedRequest) else self._generating):
            raise RequestError("no model that can do this is served here", "model")
        tenant.refuse(request)
        return super().submit(request, sink)

    def configure_disk(self, settings: Settings) -> int:
        """Applies the settings' disk cache. Returns how many conversations it holds."""
        self._settings, done = settings, Future[int]()
        self._disk_changes.append(done)
        self._wake.set()
        return done.result(timeout=600)

    def _turn(self) -> None:
        if not self.loaded and (self.scheduler.waiting or self.embedding_queue.waiting):
            self._come_back()
        while self._disk_changes:
            self._disk_changes.popleft().set_result(self._change_disk())
        self._step_began = time.monotonic()
        busy = self._share.run(
            lambda: bool(self._engine and self._engine.step()), lambda: bool(self._embedder and self._embedder.step())
        )
        self._step_began = None
        if busy:
            self._last_work = time.monotonic()
        else:
            self._rest()

    def _change_disk(self) -> int:
        if not isinstance(self._engine, Engine):
            return 0
        settings, store = self._settings, self._engine.store
        store.use_disk(settings.cache_root, settings.cache_disk, settings.cache_entries)
        return len(store.cache.disk.conversations()) if store.cache.disk else 0

    def _rest(self) -> None:
        """An idle server sleeps until it is woken, unless the disk is behind or the model is due to go."""
        mx.clear_cache()
        waits = [1.0] if self._engine and self._engine.catch_up() else []
        if self.loaded and self._settings.idle_unload and not (self.scheduler.running or self.problem):
            waits.append(self._last_work + self._settings.idle_unload - time.monotonic())
            if waits[-1] <= 0:
                self._close()
                log.info("unloaded the idle model")
                return
        if not self._stopping:
            self._wake.wait(min(waits, default=None))

    def _come_back(self) -> None:
        try:
            self._move_in()
        except Exception as error:
            log.error("reloading the model failed: %s", one_line(error))
            self._engine = self._embedder = None
            for queue in (self.scheduler, self.embedding_queue):
                queue.fail_waiting(RequestError("the model could not be reloaded; see the server's log", status=503))

    def _move_in(self) -> None:
        def load(tenant: Tenant | None, queue: Scheduler) -> Stepper | None:
            if not tenant:
                return None
            stepper = tenant.load(self._settings, queue, self._wake.set)
            held.callback(stepper.close)
            return stepper

        with ExitStack() as held:
            held.enter_context(worker_threads(self._settings.threads or machine.cpu_count()))
            # First, since the other takes the memory that is left.
            self._embedder = load(self._embedding, self.embedding_queue)
            self._engine = load(self._generating, self.scheduler)
            self._held = held.pop_all()
        self._last_work = time.monotonic()
        release_memory()

    def _close(self) -> None:
        held, self._held = self._held, None
        if held:
            held.close()
            self._engine = self._embedder = None
            release_memory()


def release_memory() -> None:
    gc.collect()
    mx.clear_cache()
    machine.return_freed_memory()
