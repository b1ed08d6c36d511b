"""The model manager: the only thing that loads and unloads models. It also steps their engines. A process has one."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.inference.budget import MemoryBudget, ModelMemory
from warmlm.inference.device import release_freed_memory, release_memory
from warmlm.inference.engines.base import EngineContext
from warmlm.inference.handle import ModelHandle, Status
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.loaders import open_loader
from warmlm.inference.loop import InferenceLoop
from warmlm.inference.metrics import Metrics
from warmlm.inference.spec import ModelSpec
from warmlm.inference.time_share import TimeShare
from warmlm.kernels import hooks
from warmlm.kernels.backend import worker_threads
from warmlm.models.adapters import selecting
from warmlm.models.checkpoint.stamp import FilesChanged
from warmlm.models.fit import too_large, usable_memory
from warmlm.settings import Settings
from warmlm.threads import run_in_thread

log = logging.getLogger("warmlm")

_T = TypeVar("_T")

STOP_SECONDS = 60  # to wait for the caches to be flushed; a step that is stuck never ends
_CHORE_SECONDS = 1.0
_POLL_SECONDS = 0.05  # while a load waits for another model's requests to end
_LONGEST_INTERLUDE = 1.0  # that a load gives to the other models between two of its steps
_LONGEST_STRETCH = 0.1  # seconds that a pass with experts on disk keeps the other models waiting
_FLUSH_SECONDS = 10  # that a load waits for unloaded models to leave the memory and reach the disk
_LOAD_ATTEMPTS = 3  # for files that change while they are read


class _LoadCancelled(BaseException):
    """Nobody wants the model any more. No `except Exception` on the way may take this for a fault."""


class ModelManager:
    """Loads a model when a request waits for it, and unloads the least recently used when memory is short.

    `add` and `remove` are for any thread. Everything else runs on the inference thread.
    """

    def __init__(self) -> None:
        self.loop = InferenceLoop(self.turn, self._remove_all)
        self.budget = MemoryBudget()
        self.flushing: list[Future[None]] = []  # the prefix caches of unloaded models, on their way to disk
        self._handles: list[ModelHandle] = []
        self._time_share = TimeShare()
        self._loading: ModelHandle | None = None
        self._load_resumed_at = 0.0
        self._stepping: list[ModelHandle] = []  # the models whose steps are under way, one inside the other
        self._step_resumed_at = 0.0

    def add(self, spec: ModelSpec, metrics: Metrics) -> ModelHandle:
        """Take a model on, without loading it."""
        handle = ModelHandle(spec, self.loop, metrics)
        self.loop.call(lambda: self._handles.append(handle))
        return handle

    def remove(self, handle: ModelHandle) -> Future[None]:
        """End a model's requests, and free its memory. Its prefix cache is then among those that are `flushing`."""
        return self.loop.call(partial(self._remove, handle))

    def turn(self) -> float | None:
        """Do a little work. Return how long the thread may sleep, or None if until it is woken."""
        self._unload_expired()
        wanted = [handle for handle in self._handles if not handle.engine and handle.wanted_since < math.inf]
        if wanted:
            self._load(min(wanted, key=lambda handle: handle.wanted_since))
        if self._step_for_clients() or self._step_in_background() or wanted:
            return 0
        return self._rest()

    # Stepping.

    def _step_for_clients(self) -> bool:
        """Step one of the engines that clients wait for. They share the time evenly."""
        steps = {handle: partial(self._step, handle) for handle in self._loaded() if handle.has_jobs}
        return self._time_share.step(steps)

    def _let_others_run(self, handle: ModelHandle) -> None:
        """Between two layers of a long pass, give the other models as much time as the pass has just taken."""
        now = time.perf_counter()
        if self._stepping != [handle] or now - self._step_resumed_at < _LONGEST_STRETCH:
            return
        deadline = now + min(now - self._step_resumed_at, _LONGEST_INTERLUDE)
        share = TimeShare()
        while time.perf_counter() < deadline:
            others = [other for other in self._loaded() if other.has_jobs and other is not handle]
            with hooks.suspended(), selecting(None):
                if not share.step({other: partial(self._step, other) for other in others}):
                    break
        self._step_resumed_at = time.perf_counter()

    def _step_in_background(self) -> bool:
        return any(self._step(handle) for handle in self._loaded() if not handle.has_jobs)

    def _step(self, handle: ModelHandle) -> bool:
        if not handle.engine:  # another engine's step has just unloaded it
            return False
        had_jobs = handle.has_jobs
        worked = True
        self._stepping.append(handle)
        self._step_resumed_at = time.perf_counter()
        with self._unloading_on_fault(handle), self.loop.stepping(), _on_device(handle):
            worked = handle.engine.step()
        self._stepping.pop()
        if had_jobs:
            handle.last_used = time.monotonic()
        return worked

    def _rest(self) -> float | None:
        mx.clear_cache()
        waits = [math.inf]
        for handle in self._loaded():
            with self._unloading_on_fault(handle):
                if handle.engine and handle.engine.do_chores():
                    waits.append(_CHORE_SECONDS)
            if handle.idle and not handle.problem:
                waits.append(0 if handle.outdated or handle.retiring else handle.expires_in)
        return None if min(waits) == math.inf else max(0, min(waits))

    @contextmanager
    def _unloading_on_fault(self, handle: ModelHandle) -> Iterator[None]:
        """An engine handles a failed pass itself. After any other fault, the next request loads the model afresh."""
        try:
            yield
        except BaseException:  # a Rust library's panic is not an `Exception`
            log.exception("the engine of %s broke down", handle.spec.name)
            self._unload(handle, "after that fault", only_if_idle=False)

    # Loading.

    def _load(self, handle: ModelHandle) -> None:
        """Load a model. If that fails, so do the requests that wait for it, and nothing else."""
        name = handle.spec.name
        started = time.perf_counter()
        self._loading = handle
        for attempts_left in reversed(range(_LOAD_ATTEMPTS)):
            error = self._try_to_load(handle)
            if not (isinstance(error, FilesChanged) and attempts_left):
                break
        self._loading = None
        self._recount()
        if error:
            if handle.spec.one_of_several or handle.info:  # otherwise it ends the start, which reports it
                log.error("can't load %s: %s", name, error)
            handle.status = Status.FAILED
            handle.fail_waiting(error)
        elif handle.engine:
            log.info("loaded %s in %.1f s", name, time.perf_counter() - started)

    def _try_to_load(self, handle: ModelHandle) -> StartupError | None:
        """Return the error, without the traceback, whose frames would keep the weights alive."""
        try:
            self._read_model(handle)
        except _LoadCancelled:
            self._release(handle)
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            self._release(handle)
            if isinstance(error, StartupError):
                return type(error)(str(error))
            return StartupError(f"loading {handle.spec.location} failed: {one_line(error)}.")
        return None

    def _read_model(self, handle: ModelHandle) -> None:
        """Read the tokenizer and the weights from one checkpoint, and serve them if its files are still the same."""
        handle.status = Status.LOADING
        self._load_resumed_at = time.perf_counter()
        self._wait_for_flushes()
        opened, handle.opened = handle.opened, None
        spec = handle.spec
        loader = self._wait_for(run_in_thread(partial(open_loader, spec, opened)))
        context = self._context_for(handle, loader.settings)
        handle.device = loader.backend.device
        handle.resources.enter_context(worker_threads(loader.settings.threads or machine.cpu_count()))
        try:
            with loader.checkpoint.stamp.verified(), _on_device(handle):
                model, engine = loader.load(context)
                handle.resources.callback(engine.close)
        except Exception:
            self._wait_for(run_in_thread(loader.join))
            raise
        handle.set_loaded(spec, model, engine)

    def _context_for(self, handle: ModelHandle, settings: Settings) -> EngineContext[Any]:
        memory = ModelMemory(usable_memory(settings.memory_limit), evictable=handle.spec.one_of_several)
        handle.memory = memory
        self.budget.models.append(memory)
        handle.resources.callback(self.budget.models.remove, memory)
        return EngineContext(
            settings,
            JobQueue(self.loop.wake, handle.metrics, handle.refuse_if_unwell),
            self.budget,
            memory,
            wake=self.loop.wake,
            between_steps=self._between_steps,
            let_others_run=partial(self._let_others_run, handle),
            wait_for=self._wait_for,
            claim_weights=partial(self._claim_weights, handle, memory, settings),
            unload_idle=partial(self._unload_least_used, handle),
            fit_caches=self._fit_caches,
            note_flush=self._note_flush,
            ask_reload=lambda: handle.outdate(handle.model),
        )

    def _between_steps(self) -> None:
        """Give the other models as much time as the load has just taken."""
        now = time.perf_counter()
        deadline = now + min(now - self._load_resumed_at, _LONGEST_INTERLUDE)
        while self._serve_others() and time.perf_counter() < deadline:
            pass
        self._load_resumed_at = time.perf_counter()

    def _wait_for(self, future: Future[_T]) -> _T:
        """Return the result of work on another thread, and serve the other models meanwhile."""
        future.add_done_callback(lambda _: self.loop.wake())
        while not future.done():
            if not self._serve_others():
                self.loop.sleep(_POLL_SECONDS)
        self._load_resumed_at = time.perf_counter()
        return future.result()

    def _wait_for_flushes(self) -> None:
        if not all(flushed.done() for flushed in self.flushing):
            self._wait_for(run_in_thread(partial(wait, self.flushing, _FLUSH_SECONDS)))
            release_memory()
        self._measure()

    def _serve_others(self) -> bool:
        self.loop.run_calls()
        if self._loading not in self._handles:
            raise _LoadCancelled
        return self._step_for_clients()

    # Memory.

    def _claim_weights(
        self, handle: ModelHandle, memory: ModelMemory, settings: Settings, nbytes: int, bits: int | None
    ) -> None:
        """Make room for weights that are about to be read, or raise if they can never fit."""
        self._measure()
        can_fit = nbytes < self.budget.greatest_pool(memory)
        try:
            while can_fit and nbytes >= self.budget.free(memory):
                can_fit = self._free_some_memory(handle)
        finally:
            for other in self._loaded():
                other.pause(False)
        if not can_fit:
            raise too_large(settings.model, nbytes, settings.memory_limit, self.budget.greatest_pool(memory), bits)
        memory.weights += nbytes
        self._fit_caches()
        release_freed_memory()

    def _free_some_memory(self, waiter: ModelHandle) -> bool:
        """Unload an idle model, or work towards one being idle. Return False if nothing more can be freed."""
        if waiter.wanted_since == math.inf:
            raise _LoadCancelled  # its clients have left, so no other model should wait or be unloaded for it
        others = self._loaded()
        for other in others:
            other.pause(True)  # later requests must not keep it busy for ever
        in_use = not all(other.idle for other in others)
        if self._unload_least_used(waiter):
            self._wait_for_flushes()
            return True
        if in_use and not self._serve_others():
            self.loop.sleep(_POLL_SECONDS)
        return in_use

    def _fit_caches(self) -> None:
        """Give the prefix caches what weights and running sequences leave, and the rest to experts from disk.

        The prefix cache of the model that was used last is served first.
        """
        taken = 0
        for handle in sorted(self._loaded(), key=lambda handle: -handle.last_used):
            assert handle.engine and handle.memory
            handle.memory.cached = handle.engine.fit_cache(max(0, self.budget.free(handle.memory) - taken))
            taken += handle.memory.cached
        streamed = [memory for memory in self.budget.models if memory.experts]
        for memory in streamed:
            assert memory.experts
            memory.experts.cache.fit((self.budget.free(memory) - taken) // len(streamed))

    def _measure(self) -> None:
        self._fit_caches()  # which brings the caches' sizes up to date
        self.budget.measure()
        self._fit_caches()

    def _recount(self) -> None:
        release_memory()
        self._measure()

    # Unloading.

    def _unload_expired(self) -> None:
        for handle in [handle for handle in self._handles if handle.retiring]:
            if handle.idle and handle.wanted_since == math.inf:
                self._remove(handle)
        for handle in self._loaded():
            if handle.outdated:
                self._unload(handle, "whose files or options have changed")
            elif handle.expires_in <= 0 and not handle.problem:
                self._unload(handle, "which was idle")

    def _unload_least_used(self, needy: ModelHandle) -> bool:
        """Unload the least recently used of the idle models that may go. Return False if there is none."""
        kept = [needy, *self._stepping]
        evictable = [handle for handle in self._loaded() if handle.spec.one_of_several and handle not in kept]
        return any(self._unload(handle, "to make room") for handle in sorted(evictable, key=lambda it: it.last_used))

    def _unload(self, handle: ModelHandle, why: str, *, only_if_idle: bool = True) -> bool:
        if not handle.detach_model(only_if_idle=only_if_idle):
            return False
        self._release(handle)
        self._recount()
        log.info("unloaded %s, %s", handle.spec.name, why)
        return True

    def _release(self, handle: ModelHandle) -> None:
        """Close the engine, and give back all that a load took."""
        handle.detach_model(only_if_idle=False)
        try:
            with _on_device(handle):
                handle.resources.close()
        except Exception:
            log.exception("the engine of %s did not close cleanly", handle.spec.name)
        handle.engine = None
        handle.memory = None

    def _note_flush(self, flushed: Future[None]) -> None:
        self.flushing = [each for each in (*self.flushing, flushed) if not each.done()]
        if not flushed.done():
            flushed.add_done_callback(lambda _: self.loop.call(self._recount))

    def _remove(self, handle: ModelHandle) -> None:
        if handle not in self._handles:
            return
        self._handles.remove(handle)
        handle.set_removed()
        if handle.engine:  # a load that is under way unwinds at its next step
            self._release(handle)
            self._recount()

    def _remove_all(self) -> None:
        for handle in list(self._handles):
            self._remove(handle)

    def _loaded(self) -> list[ModelHandle]:
        return [handle for handle in self._handles if handle.model]


def _on_device(handle: ModelHandle) -> mx.StreamContext:
    return mx.stream(handle.device or mx.default_device())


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
