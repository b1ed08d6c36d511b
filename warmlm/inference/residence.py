"""The inference thread's outer loop: it steps the engine, sleeps when idle, and unloads and reloads the model."""

import ctypes
import gc
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import mlx.core as mx

from warmlm import machine
from warmlm.errors import RequestError, one_line
from warmlm.inference.engine import Engine
from warmlm.inference.generator import Generator
from warmlm.inference.resident import Resident
from warmlm.kernels.backend import worker_threads
from warmlm.settings import Settings

log = logging.getLogger("warmlm")


class Residence(Generator):
    """It must be made on the thread that calls `run`."""

    def __init__(
        self, load: Callable[[Settings], Resident], make_engine: Callable[..., Engine], settings: Settings
    ) -> None:
        self._load, self._make_engine, self._settings = load, make_engine, settings
        super().__init__(settings.parallel)
        self._disk_changes: deque[Future[int]] = deque()
        self._engine: Engine | None = None
        self._move_in()

    @property
    def loaded(self) -> bool:
        return self._engine is not None

    @property
    def engine(self) -> Engine:
        assert self._engine
        return self._engine

    def configure_disk(self, settings: Settings) -> int:
        """Applies the settings' disk cache. Returns how many conversations it holds."""
        self._settings, done = settings, Future[int]()
        self._disk_changes.append(done)
        self._wake.set()
        return done.result(timeout=600)

    def _turn(self) -> None:
        if not self._engine and self.scheduler.waiting:
            self._come_back()
        while self._disk_changes:
            self._disk_changes.popleft().set_result(self._change_disk())
        if self._engine and self._engine.step():
            self._last_work = time.monotonic()
        else:
            self._rest()

    def _change_disk(self) -> int:
        if not self._engine:
            return 0
        settings, store = self._settings, self._engine.store
        store.use_disk(settings.cache_root, settings.cache_disk, settings.cache_entries)
        return len(store.cache.disk.conversations()) if store.cache.disk else 0

    def _rest(self) -> None:
        """An idle server sleeps until it is woken, unless the disk is behind or the model is due to go."""
        mx.clear_cache()
        waits = [1.0] if self._engine and self._engine.store.cache.catch_up() else []
        if self._engine and self._settings.idle_unload and not self.scheduler.running:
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
            for job in list(self.scheduler.waiting):
                job.fail(RequestError("the model could not be reloaded; see the server's log", status=503))
            self.scheduler.take_abandoned()

    def _move_in(self) -> None:
        with ExitStack() as held:
            held.enter_context(worker_threads(self._settings.threads or machine.cpu_count()))
            self._engine = self._make_engine(self._load(self._settings), self.scheduler, self._wake.set)
            self._held = held.pop_all()
        self._last_work = time.monotonic()
        release_memory()

    def _close(self) -> None:
        if self._engine:
            with self._held:
                self._engine.close()
            self._engine = None
            release_memory()


def release_memory() -> None:
    gc.collect()
    mx.clear_cache()
    with suppress(AttributeError):  # only glibc has it, and keeps freed memory without it
        ctypes.CDLL(None).malloc_trim(0)
