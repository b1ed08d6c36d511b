"""The models that one server, bridge or `Model` offers, by name. Importing this module is cheap."""

import gc
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from warmlm import machine
from warmlm.errors import RequestError, StartupError, one_line
from warmlm.inference.handle import ModelHandle, Status
from warmlm.inference.info import ModelInfo, describe
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import EmbedRequest, GenerateRequest, Request, ScoreRequest
from warmlm.inference.spec import ModelSpec, found_specs, named_specs
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.store.matching import match_name, meanings, nearest_names
from warmlm.models.store.names import canonical_name
from warmlm.settings import Settings
from warmlm.threads import join_threads, run_in_thread, shared_future
from warmlm.upstream import import_mlx_lm

if TYPE_CHECKING:
    from warmlm.inference.manager import ModelManager

log = logging.getLogger("warmlm")

_NAMES_LISTED = 50  # in the error for an unknown name
_RESCAN_SECONDS = 1.0  # the least time between two looks at the disk
_KINDS: dict[type[Request] | None, tuple[Kind, ...]] = {
    GenerateRequest: (Kind.CHAT, Kind.DIFFUSION),
    EmbedRequest: (Kind.EMBEDDER,),
    ScoreRequest: (Kind.RERANKER,),
    None: tuple(Kind),
}


class Catalog:
    """Any thread may use it. The process's model manager does the loading and unloading.

    With one model, that model and its embedder and reranker are loaded at the start, and any name will do, unless
    the model has named adapters. With several, only the first is, and the others load when a request names them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.metrics = Metrics()
        self.ready: Future[None] = shared_future()  # with a `StartupError`, if the start failed
        self.ended: Future[None] = shared_future()  # with an exception, if the start failed or the thread died
        self._lock = threading.RLock()
        self._handles: list[ModelHandle] = []
        self._retiring: list[ModelHandle] = []  # no longer offered, but their last requests may be open
        self._manager: ModelManager | None = None
        self._resources = ExitStack()
        self._stopping = False
        self._scan_lock = threading.Lock()
        self._scanned_at = 0.0
        self._pulled: set[str] = set()

    def start(self, *, owns_process: bool = False) -> None:
        """With `owns_process`, the garbage collector skips all that exists before the first load, which saves time."""
        machine.conserve_address_space()
        self._settings.place_downloads()
        run_in_thread(partial(self._start, owns_process))

    def stop(self) -> None:
        """Unload the models. Return once their caches are flushed, or at once while the start is under way."""
        with self._lock:
            self._stopping = True
        if self._manager and self._manager.loop.forked:
            return
        if self.ready.done():
            self._close()
        else:
            run_in_thread(self._close)

    @property
    def several(self) -> bool:
        return self._settings.serves_several

    @property
    def handles(self) -> list[ModelHandle]:
        """The models on offer, the default first. It is empty until `ready` is done."""
        return self._handles if self.ready.done() else []

    @property
    def default(self) -> ModelHandle | None:
        """The model that was named first."""
        return next((handle for handle in self.handles if handle.spec.named), None)

    def stats(self) -> dict[str, int]:
        """Return the models' figures for /metrics, added up."""
        totals = Counter(generated=self.metrics.generated)
        shared = dict.fromkeys(("kv_pool", "cache_disk", "cache_disk_budget"), 0)  # each model reports the whole
        for handle in self.handles:
            stats = handle.stats()
            shared = {name: max(most, stats.pop(name, 0)) for name, most in shared.items()}
            totals.update(stats)
        return {**totals, **shared}

    def listing(self) -> list[ModelInfo]:
        """Describe every name whose files are whole and can be served. It looks at the disk, so it may block."""
        if not self.ready.done():
            with suppress(StartupError):  # the start reports it
                return [ModelInfo(name) for spec in named_specs(self._settings) for name in spec.names]
        self.rescan()
        described: dict[str, ModelInfo] = {}
        for handle in self.handles:
            for name in handle.spec.names:  # a model that is served in two roles is listed in its first
                described.setdefault(name, handle.describe(name))
        return [info for info in described.values() if not info.error]

    def find(self, name: str | None, asks: type[Request] | None = None) -> ModelHandle:
        """Return the model that a request names, and that can do what it `asks`. It may block, as `listing` does."""
        kinds = _KINDS[asks]
        if self.several and name:
            handle = self._named(name)
            is_exact = handle and canonical_name(name) in map(canonical_name, handle.spec.names)
            if not (handle and is_exact and handle.model):  # the name may now mean other files
                self.rescan()
                handle = self._named(name)
        else:
            handle = self._stand_in(name, kinds)
        if not handle:
            raise self._not_found(name, kinds)
        info = handle.describe()
        if info.error:
            raise RequestError(f"{info.name} can't be served: {info.error.rstrip('.')}", "model")
        if self.several and info.kind and info.kind not in kinds:
            message = f"{info.name} is of the kind {info.kind.value}, and can't do this; {self._offer(kinds)}"
            raise RequestError(message, "model")
        return handle

    @contextmanager
    def hold(self, name: str | None = None, asks: type[Request] | None = None) -> Iterator[LoadedModel]:
        """Find a model, wait for it to load, and keep it loaded. This is for callers that have no event loop."""
        with self.find(name, asks).lease(name) as lease:
            yield lease.result()

    def rescan(self, *, now: bool = False) -> None:
        """Offer the models that have come to the disk, and drop those that have left. It blocks."""
        with self._scan_lock, suppress(StartupError):  # the folder has gone since the start
            if self.several and (now or time.monotonic() - self._scanned_at >= _RESCAN_SECONDS):
                self._follow(self._settings, [handle.spec for handle in self._handles if handle.spec.named])

    def reconfigure(self, settings: Settings) -> None:
        """Serve what new settings name. It blocks, and may download. After a `StartupError`, nothing has changed."""
        named = named_specs(settings)
        for spec in named:
            if not any(spec.loads_like(handle.spec) for handle in self._handles):
                describe(spec, spec.open(download=True))
        with self._scan_lock:
            self._follow(settings, named)

    def offer(self, name: str) -> None:
        """Offer a model that has just been downloaded, or brought up to date. It blocks."""
        with self._scan_lock:
            self._pulled.add(name)
        self.rescan(now=True)

    def withdraw(self, *names: str) -> None:
        """Stop offering the models of these names or locations, and unload them. Their open requests end. It blocks."""
        with self._scan_lock:
            self._pulled.difference_update(names)
            self._remove([each for each in self._handles if each.spec.name in names or each.spec.location in names])

    def _named(self, name: str | None) -> ModelHandle | None:
        owners = {each: handle for handle in reversed(self._handles) for each in handle.spec.names}
        match = match_name(name, owners)
        return owners[match] if match else None

    def _stand_in(self, name: str | None, kinds: tuple[Kind, ...]) -> ModelHandle | None:
        """Return the model for a request that names none, or for any name where there is no choice to make."""
        named = [handle for handle in self._handles if handle.spec.named]
        able = [handle for handle in named if _kind_of(handle) in kinds]
        candidates = able if self.several else able or named
        if not candidates:
            return None
        for handle in candidates:
            if match_name(name, handle.spec.names):
                return handle
        may_be_a_mistyped_adapter = name and candidates[0].spec.settings.adapters
        return None if may_be_a_mistyped_adapter else candidates[0]

    def _not_found(self, name: str | None, kinds: tuple[Kind, ...]) -> RequestError:
        if not name:
            return RequestError(f"model is needed, to say which one should do this; {self._offer(kinds)}", "model")
        names = self._names_for(kinds)
        nearest = " or ".join(nearest_names(name, names))
        if len(meanings(name, names)) > 1:
            message = f"the name {name[:200]!r} is ambiguous; say {nearest}"
        else:
            guess = f"did you mean {nearest}? Otherwise " if nearest else ""
            message = f"the model {name[:200]!r} is not served here; {guess}{self._offer(kinds)}"
        return RequestError(message, "model", status=404, code="model_not_found")

    def _names_for(self, kinds: tuple[Kind, ...]) -> list[str]:
        return [info.name for info in self.listing() if info.kind in kinds]

    def _offer(self, kinds: tuple[Kind, ...]) -> str:
        names = self._names_for(kinds)
        listed = ", ".join(names[:_NAMES_LISTED]) + (", ..." if len(names) > _NAMES_LISTED else "")
        return f"these can do this: {listed}" if names else "no model here can do this"

    def _follow(self, settings: Settings, named: list[ModelSpec]) -> None:
        """Bring the handles in line with the named models, and with those that are on the disk now."""
        specs = list(named)
        taken = {name for spec in named for name in spec.names}
        for spec in found_specs(settings, self._pulled) if settings.serves_several else ():
            if spec.name not in taken:
                taken.add(spec.name)
                specs.append(spec)
        old = {(handle.spec.name, handle.spec.role): handle for handle in self._handles}
        with self._lock:
            handles = []
            for spec in specs:
                key = (spec.name, spec.role)
                handles.append(old.pop(key) if key in old else self._new_handle(spec))
                handles[-1].update(spec)
            self._retiring = [handle for handle in self._retiring if handle.status is not Status.LISTED]
            for handle in old.values():
                if handle.model and settings is self._settings:  # its files have gone, but it can still answer
                    handles.append(handle)
                else:
                    handle.retire()
                    self._retiring.append(handle)
            self._handles = handles
            self._settings = settings
        self._scanned_at = time.monotonic()

    def _start(self, owns_process: bool) -> None:
        try:
            specs = named_specs(self._settings)
            checkpoints = self._open_all(specs)  # before the slow imports, so that a typo is reported at once
            import_mlx_lm()
            self._join_manager()
            if owns_process:
                gc.freeze()
            self._follow(self._settings, specs)
            wanted = checkpoints[:1] if self.several else checkpoints
            for handle, checkpoint in zip(self._handles, wanted, strict=False):
                handle.opened = checkpoint
            at_once = [handle for handle in self._handles if handle.opened]
            # The first model comes last, since its context is sized by the memory that the others leave.
            for handle in reversed(at_once):
                with handle.lease() as lease:
                    failure = lease.model.exception()
                if failure and not self.several:
                    raise failure
        except Exception as error:
            log.debug("starting failed", exc_info=True)
            if not isinstance(error, StartupError):
                error = StartupError(f"starting failed: {one_line(error)}.")
            self.ready.set_exception(error)
            self._end(error)
        else:
            self.ready.set_result(None)

    def _open_all(self, specs: list[ModelSpec]) -> list[Checkpoint | None]:
        """Download the named models, so that no request has to. One of several may be missing, but not all of them."""
        checkpoints: list[Checkpoint | None] = []
        errors = []
        for spec in specs:
            try:
                checkpoints.append(spec.open(download=True))
            except StartupError as error:
                if not self.several:
                    raise
                log.error("can't serve %s: %s", spec.name, error)
                checkpoints.append(None)
                errors.append(error)
        settings = self._settings
        kinds = [spec.kind_of(checkpoint) for spec, checkpoint in zip(specs, checkpoints, strict=True) if checkpoint]
        if not self.several and len(set(kinds)) < len(kinds):
            raise StartupError(f"{specs[0].name} is that kind of model too; name both as MODEL, or give a chat model.")
        if errors and not (any(checkpoints) or settings.models_dir or settings.library or settings.allow_pull):
            raise errors[0]
        return checkpoints

    def _join_manager(self) -> None:
        from warmlm.inference.manager import shared_manager

        with self._lock:
            self._refuse_if_stopping()
            self._manager = self._resources.enter_context(shared_manager())
        self._manager.loop.ended.add_done_callback(lambda ended: self._end(ended.exception()))

    def _new_handle(self, spec: ModelSpec) -> ModelHandle:
        assert self._manager
        self._refuse_if_stopping()
        return self._manager.add(spec, self.metrics)

    def _remove(self, handles: list[ModelHandle]) -> None:
        if not handles:
            return
        from warmlm.inference.manager import STOP_SECONDS

        assert self._manager
        with self._lock:
            self._handles = [handle for handle in self._handles if handle not in handles]
        wait([self._manager.remove(handle) for handle in handles], STOP_SECONDS)
        wait(self._manager.flushing, STOP_SECONDS)

    def _close(self) -> None:
        self._remove(self._handles + self._retiring)
        self._resources.close()
        join_threads(0.5)  # one that is downloading can't be interrupted
        self._end(None)

    def _refuse_if_stopping(self) -> None:
        if self._stopping:
            raise StartupError("the server was stopped while it was starting.")

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            if self.ended.done():
                return
            if error:
                self.ended.set_exception(error)
            else:
                self.ended.set_result(None)


def _kind_of(handle: ModelHandle) -> Kind:
    """Return a model's kind as it was last seen, which saves a look at its files."""
    return (handle.info or handle.describe()).kind or handle.spec.role or Kind.CHAT
