"""A model handle: one specification's status, and the requests that wait for its model or hold it."""

import math
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Self

from warmlm.errors import RequestError, StartupError
from warmlm.inference.budget import ModelMemory
from warmlm.inference.events import Problem
from warmlm.inference.info import ModelInfo, read_info, without_paths
from warmlm.inference.job_queue import QUEUE_LIMIT
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.metrics import Metrics
from warmlm.inference.spec import ModelSpec
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.settings import Settings
from warmlm.threads import shared_future

if TYPE_CHECKING:
    import mlx.core as mx

    from warmlm.inference.engines.base import Engine
    from warmlm.inference.loop import InferenceLoop


class Status(Enum):
    LISTED = "listed"
    LOADING = "loading"
    LOADED = "loaded"
    FAILED = "failed"  # the next request tries again


class Lease:
    """A request's claim on a model, which is loaded for it and stays loaded until the lease is released.

    A request holds it from tokenising to submitting. From then on, its job keeps the model loaded.
    """

    def __init__(self, handle: "ModelHandle", name: str) -> None:
        self.handle = handle
        self.name = name  # the model's, or an adapter's
        self.since = time.monotonic()
        self.model: Future[LoadedModel] = shared_future()  # it may fail with `StartupError` or `RequestError`

    def result(self) -> LoadedModel:
        """Wait for the model. Raise `RequestError` if it can't be loaded."""
        try:
            return self.model.result()
        except StartupError as error:
            reason = without_paths(str(error), self.handle.spec).rstrip(".")
            raise RequestError(f"{self.handle.spec.name} failed to load: {reason}", status=503) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.handle.release(self)


class ModelHandle:
    """The first group of methods is for any thread. The second is for the model manager, on the inference thread."""

    def __init__(self, spec: ModelSpec, loop: "InferenceLoop", metrics: Metrics) -> None:
        self.spec = spec
        self.metrics = metrics
        self.opened: Checkpoint | None = None  # by the start, so that the first load need not open it again
        self.status = Status.LISTED
        self.info: ModelInfo | None = None  # of the version that was seen last
        self.keep_alive: float | None = None  # the seconds for which it stays loaded when idle, if a request has said
        self.last_used = time.monotonic()
        self.outdated = False  # whether the loaded model must make way for newer files or options
        self.retiring = False  # whether it is to be removed once its requests have ended

        # These exist while it is loaded.
        self.model: LoadedModel | None = None
        self.engine: Engine | None = None
        self.memory: ModelMemory | None = None
        self.device: mx.Device | None = None
        self.resources = ExitStack()

        self._loop = loop
        self._lock = threading.RLock()
        self._info_lock = threading.Lock()
        self._waiting: list[Lease] = []
        self._holding: set[Lease] = set()
        self._paused = False
        self._removed = False

    def describe(self, name: str | None = None) -> ModelInfo:
        """Describe the version that the next request will get, as the model or as one of its adapters.

        It looks at the files, so it may block. If they have changed, a loaded model is reloaded once it is idle.
        If they are gone or half written, it goes on answering.
        """
        with self._info_lock:
            model = self.model
            info = model.info if model and not self.outdated else None
            if not info or info.is_stale:
                if not self.info or self.info.is_stale:
                    self.info = read_info(self.spec)
                if not (info and self.info.error):
                    info = self.info
                    self.outdate(model)
        return replace(info, name=self.spec.own_name(name), loaded=model is not None)

    def update(self, spec: ModelSpec) -> None:
        """Take a new specification. If it would load differently, a loaded model is reloaded once it is idle."""
        with self._info_lock, self._lock:
            if not spec.loads_like(self.spec):
                self.info = None
                self.opened = None
                self.outdate(self.model)
            self.spec = spec

    def retire(self) -> None:
        self.retiring = True
        self._loop.wake()

    def lease(self, name: str | None = None) -> Lease:
        """Claim the model, or the adapter of this name. Use the lease in a `with` block. This never blocks."""
        self._loop.refuse_if_forked()
        lease = Lease(self, self.spec.own_name(name))
        with self._lock:
            if self._removed or self._loop.ended.done():
                raise RequestError("the model is not running", status=503)
            if len(self._waiting) >= QUEUE_LIMIT:
                raise RequestError(f"{QUEUE_LIMIT} requests are waiting already; try again shortly", status=503)
            self._waiting.append(lease)
            self._grant_leases()
        if not lease.model.done():
            self._loop.wake()
        return lease

    def release(self, lease: Lease) -> None:
        """Give a lease up, whether or not its model has loaded."""
        with self._lock:
            if lease in self._waiting:
                self._waiting.remove(lease)
            self._holding.discard(lease)
            self.last_used = time.monotonic()
        if self.outdated or self.retiring or self.expires_in < math.inf:  # it may now be due to be unloaded
            self._loop.wake()

    def fail_waiting(self, error: RequestError | StartupError) -> None:
        with self._lock:
            while self._waiting:
                self._waiting.pop(0).model.set_exception(error)

    def set_keep_alive(self, seconds: float) -> None:
        """Unload the model once it has been idle this long: at once for 0, and never for infinity."""
        with self._lock:
            if self.model:
                self.keep_alive = seconds
                self.last_used = time.monotonic()
        self._loop.wake()

    def use_disk(self, settings: Settings) -> int:
        """Switch to the disk cache of these settings, and return how many conversations it holds."""
        self.spec = replace(self.spec, server=settings)
        return self._loop.call(lambda: self.engine.use_disk(settings) if self.engine else 0).result()

    @property
    def expires_in(self) -> float:
        """The seconds for which it stays loaded if no request comes. They may be infinite."""
        seconds = self.keep_alive if self.keep_alive is not None else self.spec.settings.idle_unload or math.inf
        return self.last_used + seconds - time.monotonic()

    @property
    def problem(self) -> Problem | None:
        engine = self.engine
        if engine and engine.problem:
            return engine.problem
        seconds = self._loop.stuck_seconds
        return Problem("stuck", f"one step of the model has run for {seconds:.0f} s") if seconds else None

    def refuse_if_unwell(self) -> None:
        self._loop.refuse_if_forked()
        problem = self.problem
        if problem:
            raise RequestError(problem.reason, status=503)

    def stats(self) -> dict[str, int]:
        model, engine = self.model, self.engine
        waiting = len(self._waiting) + (len(model.queue) if model else 0)
        return {"waiting": waiting} | (engine.stats() if engine else {})

    # On the inference thread.

    @property
    def wanted_since(self) -> float:
        """When the request that has waited longest for a lease came, or infinity if none waits."""
        with self._lock:
            return self._waiting[0].since if self._waiting else math.inf

    @property
    def has_jobs(self) -> bool:
        """Whether a client waits for something that the engine can work on."""
        return bool(self.model and self.engine and (self.engine.busy or len(self.model.queue)))

    @property
    def idle(self) -> bool:
        # A lease is released after its job is queued, so the leases are looked at first.
        return not self._holding and not self.has_jobs

    def set_loaded(self, spec: ModelSpec, model: LoadedModel, engine: "Engine") -> None:
        """Serve the model that was loaded from `spec`, unless the specification has changed meanwhile."""
        with self._lock:
            self.outdated = not spec.loads_like(self.spec)
            self.model = model
            self.engine = engine
            self.info = None if self.outdated else model.info
            self.status = Status.LOADED
            self.last_used = time.monotonic()
            self._grant_leases()

    def pause(self, paused: bool) -> None:
        """Make new requests wait, so that the model runs dry and can be unloaded; or let them through again."""
        with self._lock:
            self._paused = paused
            self._grant_leases()

    def detach_model(self, *, only_if_idle: bool) -> bool:
        """Grant no more leases on the loaded model, and close its queue. Return False if it stays, being in use."""
        with self._lock:
            if only_if_idle and not self.idle:
                return False
            model = self.model
            self.model = None
            self.status = Status.LISTED
            self.keep_alive = None
            self.outdated = False
            self._paused = False
        if model:
            model.queue.close()
        return True

    def set_removed(self) -> None:
        with self._lock:
            self._removed = True
            self.fail_waiting(RequestError("the model was stopped", status=503))

    def outdate(self, model: LoadedModel | None) -> None:
        """Grant no more leases on this model, if it is still the loaded one. Any thread may call this."""
        with self._lock:
            if model and model is self.model:
                self.outdated = True
                self._loop.wake()

    def _grant_leases(self) -> None:
        model = self.model
        while model and self._waiting and not (self._paused or self.outdated):
            lease = self._waiting.pop(0)
            if lease.name not in self.spec.names:
                lease.model.set_exception(RequestError(f"{lease.name} is no longer served", "model", status=404))
                continue
            self._holding.add(lease)
            adapter = self.spec.names.index(lease.name)
            lease.model.set_result(replace(model, name=lease.name, adapter=adapter) if adapter else model)
