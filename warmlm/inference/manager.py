"""The model manager: decides which models are loaded, and steps their engines. A process has one."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from warmlm.errors import RequestError, StartupError, one_line
from warmlm.inference.budget import MemoryAccount, MemoryBudget
from warmlm.inference.device import release_freed_memory, release_memory
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.instance import ModelInstance
from warmlm.inference.job import RequestT
from warmlm.inference.loop import InferenceLoop
from warmlm.inference.metrics import Metrics
from warmlm.inference.time_share import TimeShare
from warmlm.models.fit import memory_margin, too_large
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

STOP_SECONDS = 60  # to wait for the caches to be flushed; a step that is stuck never ends
_CHORE_SECONDS = 1.0
_POLL_SECONDS = 0.05  # while a load waits for another model's replies to end
_LONGEST_INTERLUDE = 1.0  # that a load gives to the other models between two of its steps

_Instance = ModelInstance[Any]


class _LoadCancelled(BaseException):
    """The model was removed while it loaded. No `except Exception` on the way may take this for a fault."""


class ModelManager:
    """Loads a model when it is wanted, and unloads the least recently used when memory is short.

    `add` and `remove` are for any thread. Everything else runs on the inference thread.
    """

    def __init__(self) -> None:
        self.loop = InferenceLoop(self.turn, self._remove_all)
        self.budget = MemoryBudget(self._unload_idle)
        self._instances: list[_Instance] = []
        self._time_share = TimeShare()
        self._loading: _Instance | None = None
        self._load_resumed_at = 0.0

    def add(
        self,
        settings: Settings,
        build_engine: Callable[[EngineContext[RequestT]], Engine],
        device: mx.Device,
        metrics: Metrics,
        *,
        evictable: bool,
    ) -> Future[ModelInstance[RequestT]]:
        """Take a model on, without loading it. An `evictable` one may be unloaded to make room for another."""

        def add() -> ModelInstance[RequestT]:
            usable = settings.memory_limit - memory_margin(settings.memory_limit)
            memory = self.budget.open_account(usable, evictable=evictable)
            instance = ModelInstance(settings, build_engine, device, memory, self.loop, metrics)
            self._instances.append(instance)
            return instance

        return self.loop.call(add)

    def remove(self, instance: _Instance) -> Future[None]:
        """End a model's jobs, flush its cache, and free its memory."""
        return self.loop.call(partial(self._remove, instance))

    def turn(self) -> float | None:
        """Do a little work. Return how long the thread may sleep, or None if until it is woken."""
        self._load_next()
        if self._step_engines():
            return 0
        return self._rest()

    def _step_engines(self) -> bool:
        """Step one engine. Those that clients wait for share the time evenly, and background work comes last."""
        loaded = self._loaded()
        busy = [instance for instance in loaded if instance.busy]
        if self._time_share.step({instance: partial(self._step, instance) for instance in busy}):
            return True
        return any(self._step(instance) for instance in loaded if instance not in busy)

    def _step(self, instance: _Instance) -> bool:
        try:
            return instance.step()
        except BaseException as error:  # an engine handles a failed pass itself, so this one is beyond repair
            self._remove(instance, error)
            return True

    def _rest(self) -> float | None:
        mx.clear_cache()
        waits = [math.inf]
        for instance in self._loaded():
            assert instance.engine
            if instance.engine.do_chores():
                waits.append(_CHORE_SECONDS)
            if not (instance.busy or instance.problem):
                waits.append(instance.expires_in)
        if any(instance.wanted_since < math.inf for instance in self._instances if not instance.engine):
            return 0
        return None if min(waits) == math.inf else max(0, min(waits))

    def _load_next(self) -> None:
        """Unload the models whose time is up, and load the one that has been wanted for longest."""
        wanted = []
        for instance in list(self._instances):
            if not instance.engine:
                instance.queue.drop_abandoned()
                wanted.append(instance)
            elif instance.expires_in <= 0 and not (instance.busy or instance.problem):
                self._unload(instance, "which was idle")
            else:
                instance.answer_load_requests()
        first = min(wanted, key=lambda instance: instance.wanted_since, default=None)
        if first and first.wanted_since < math.inf:
            self._load(first)

    def _load(self, instance: _Instance) -> None:
        name = instance.settings.model_name
        started = time.perf_counter()
        self._loading = instance
        self._load_resumed_at = started
        try:
            self.budget.measure()
            instance.load(self._between_steps, partial(self._claim_weights, instance))
        except _LoadCancelled:
            instance.unload()
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            if not isinstance(error, StartupError):
                error = StartupError(f"loading {instance.settings.model} failed: {one_line(error)}.")
            instance.unload()
            self._report_failed_load(instance, error)
        else:
            log.info("loaded %s in %.1f s", name, time.perf_counter() - started)
        finally:
            self._loading = None
            self._recount()
        if instance.engine:
            instance.answer_load_requests()

    def _report_failed_load(self, instance: _Instance, error: StartupError) -> None:
        instance.answer_load_requests(error.with_traceback(None))  # its frames hold the weights
        if len(instance.queue):
            log.error("reloading %s failed: %s", instance.settings.model_name, error)
            instance.queue.fail_all(RequestError("the model could not be reloaded; see the server's log", status=503))

    def _between_steps(self) -> None:
        """Give the other models as much time as the load has just taken."""
        now = time.perf_counter()
        deadline = now + min(now - self._load_resumed_at, _LONGEST_INTERLUDE)
        while self._serve_others() and time.perf_counter() < deadline:
            pass
        self._load_resumed_at = time.perf_counter()

    def _serve_others(self) -> bool:
        self.loop.run_calls()
        if self._loading not in self._instances:
            raise _LoadCancelled
        busy = [instance for instance in self._loaded() if instance.busy]
        return self._time_share.step({instance: partial(self._step, instance) for instance in busy})

    def _claim_weights(self, instance: _Instance, nbytes: int, bits: int | None) -> None:
        """Make room for weights that are about to be read, or raise if they can never fit."""
        memory = instance.memory
        self.budget.measure()
        if nbytes >= memory.greatest_pool:
            settings = instance.settings
            raise too_large(settings.model, nbytes, settings.memory_limit, memory.greatest_pool, bits)
        try:
            while nbytes >= memory.free and self._free_some_memory(instance):
                pass
        finally:
            for other in self._instances:
                other.queue.cutoff = math.inf
        memory.weights += nbytes
        self.budget.fit_caches()
        release_freed_memory()

    def _free_some_memory(self, waiter: _Instance) -> bool:
        """Unload an idle model, or work towards one being idle. Return False if nothing more can be freed."""
        others = self._loaded()
        for other in others:
            other.queue.cutoff = waiter.wanted_since  # later requests must not keep it busy for ever
        if self._unload_idle(waiter.memory):
            return True
        if not any(other.busy for other in others):
            return False
        if not self._serve_others():
            self.loop.sleep(_POLL_SECONDS)
        return True

    def _unload_idle(self, needy: MemoryAccount) -> bool:
        """Unload the least recently used of the idle models that may go. Return False if there is none."""
        idle = [instance for instance in self._loaded() if not instance.busy and instance.memory is not needy]
        evictable = [instance for instance in idle if instance.memory.evictable]
        if not evictable:
            return False
        self._unload(min(evictable, key=lambda instance: instance.last_used), "to make room")
        return True

    def _unload(self, instance: _Instance, why: str) -> None:
        instance.unload()
        self._recount()
        log.info("unloaded %s, %s", instance.settings.model_name, why)

    def _remove(self, instance: _Instance, error: BaseException | None = None) -> None:
        if instance not in self._instances:
            return
        self._instances.remove(instance)
        try:
            if instance is not self._loading:  # a load unwinds at its next step
                instance.unload()
        finally:
            instance.queue.close()
            instance.memory.close()
            self._recount()
            if error:
                instance.ended.set_exception(error)
            else:
                instance.ended.set_result(None)
            instance.answer_load_requests(RequestError("the server is stopping", status=503))

    def _remove_all(self) -> None:
        for instance in list(self._instances):
            self._remove(instance)

    def _recount(self) -> None:
        release_memory()
        self.budget.measure()
        self.budget.fit_caches()

    def _loaded(self) -> list[_Instance]:
        return [instance for instance in self._instances if instance.engine]


_lock = threading.Lock()
_shared: ModelManager | None = None
_users = 0
_home_process: int | None = None


@contextmanager
def shared_manager() -> Iterator[ModelManager]:
    """Hold the process's model manager. Its thread starts with the first holder, and ends with the last."""
    global _shared, _users, _home_process
    if _home_process not in (None, os.getpid()):
        raise StartupError("MLX does not survive a fork; start processes with the spawn method.")
    with _lock:
        if not _shared or _shared.loop.ended.done():
            _home_process = os.getpid()
            _shared = ModelManager()
            _shared.loop.start()
        manager = _shared
        _users += 1
    try:
        yield manager
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _shared = None
                manager.loop.stop(STOP_SECONDS)
