"""The models that one server, bridge or `Model` offers, by name. Importing this module is cheap."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from warmlm.errors import RequestError, StartupError, one_line
from warmlm.inference.entry import Entry
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import EmbedRequest, GenerateRequest, Request, ScoreRequest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.settings import Settings
from warmlm.upstream import import_mlx_lm

if TYPE_CHECKING:
    from warmlm.inference.instance import ModelInstance
    from warmlm.inference.loaders.base import Loader
    from warmlm.inference.manager import ModelManager

log = logging.getLogger("warmlm")

_T = TypeVar("_T")
_NAMES_LISTED = 50  # in the error for an unknown name
_RESCAN_SECONDS = 1.0  # the least time between two looks at the disk
_KINDS: dict[type[Request], tuple[Kind, ...]] = {
    GenerateRequest: (Kind.CHAT, Kind.DIFFUSION),
    EmbedRequest: (Kind.EMBEDDER,),
    ScoreRequest: (Kind.RERANKER,),
}


class Catalog:
    """Any thread may use it. The process's model manager does the loading and unloading.

    With one model, that model and its embedder and reranker are loaded at the start, and a request's `model` is
    not looked at. With several, only the first is, and the others are loaded when a request names them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.several = settings.serves_several
        self.metrics = Metrics()
        self.ready: Future[None] = _pending()  # with a `StartupError`, if the start failed
        self.loaded: Future[LoadedModel] = _pending()  # the same, with the first model; never done if none was named
        self.ended: Future[None] = _pending()  # with an exception, if the start failed or an engine broke down
        self._lock = threading.RLock()
        self._entries: list[Entry] = []
        self._instances: list[ModelInstance[Any]] = []
        self._threads: list[threading.Thread] = []
        self._manager: ModelManager | None = None
        self._resources = ExitStack()
        self._stopping = False
        self._scan_lock = threading.Lock()
        self._scanned_at = 0.0
        self._found: dict[str, str] = {}

    def start(self) -> None:
        self._in_thread(self._start)

    def stop(self) -> None:
        """Unload the models. Return once their caches are flushed, or at once while the start is under way."""
        with self._lock:
            self._stopping = True
        if self._manager and self._manager.loop.forked:
            return
        if self.ready.done():
            self._close()
        else:
            self._in_thread(self._close)

    @property
    def entries(self) -> list[Entry]:
        """The models on offer, the default first. It is empty until `ready` is done."""
        return list(self._entries) if self.ready.done() else []

    @property
    def main(self) -> LoadedModel | None:
        """The model that was named first, once the start is over."""
        entries = self.entries
        return entries[0].served if entries and entries[0].named and not self.ready.exception() else None

    @property
    def embedder(self) -> LoadedModel | None:
        return next((entry.served for entry in self.entries if entry.kind is Kind.EMBEDDER), None)

    def stats(self) -> dict[str, int]:
        """Return the models' figures for /metrics, added up."""
        totals = Counter(generated=self.metrics.generated)
        pool = 0
        for instance in list(self._instances):
            stats = instance.stats()
            pool = max(pool, stats.pop("kv_pool", 0))  # they share it
            totals.update(stats)
        return {**totals, "kv_pool": pool}

    def find(self, name: str | None, asks: type[Request] | None = GenerateRequest) -> Entry:
        """Return the model that a request names, and that can do what it `asks`. Call it once `ready` is done.

        An unknown name makes it `rescan`, so it may block.
        """
        if self.several and all(entry.name != name for entry in self.entries):
            self.rescan()
        entries = self.entries
        able = [entry for entry in entries if asks is None or entry.kind in _KINDS[asks]]
        matches = [entry for entry in able if entry.name == name]
        if not self.several:
            return (matches or able or entries)[0]
        if not name:
            matches = [entry for entry in able if entry.named]
        if matches:
            return matches[0]
        raise _not_found(name, entries, able)

    def open(self, entry: Entry) -> Future[LoadedModel]:
        """Return a model, which is loaded first if it has never been. The future may fail with `StartupError`."""
        if entry.base:
            return _then(self.open(entry.base), entry.adapted)
        with self._lock:
            if entry.opening is None or (entry.opening.done() and entry.opening.exception()):
                opening: Future[LoadedModel] = _pending()
                entry.opening = opening
                self._in_thread(lambda: self._open_on_demand(entry, opening))
            return entry.opening

    def rescan(self) -> None:
        """Offer the models that have come to --models-dir or the library, and drop those that have left. It blocks."""
        with self._scan_lock:
            if time.monotonic() - self._scanned_at < _RESCAN_SECONDS:
                return
            with suppress(StartupError):  # the folder has gone since the start
                self._scan()

    def offer(self, name: str) -> None:
        """Offer a model that has just been downloaded. It blocks."""
        with self._scan_lock:
            self._add_found(name, name)

    def withdraw(self, entry: Entry) -> None:
        """Stop offering a model, and unload it. Its open requests end. It blocks."""
        with self._lock:
            self._entries = [each for each in self._entries if entry not in (each, each.base)]
            self._found.pop(entry.name, None)
        if entry.served and not entry.base:
            self._remove_instances([entry.served.instance])

    def _scan(self) -> None:
        from warmlm.inference.listing import found_models

        found = found_models(self._settings)
        for entry in list(self._entries):
            has_left = entry.name in self._found and found.get(entry.name) != self._found[entry.name]
            if has_left and not (entry.named or entry.loaded):
                self.withdraw(entry)
        for name, location in sorted(found.items()):
            if self._found.get(name) != location:
                self._add_found(name, location)
        self._found |= found
        self._scanned_at = time.monotonic()

    def _add_found(self, name: str, location: str) -> None:
        from warmlm.inference.listing import found_entry

        if any(entry.name == name for entry in self._entries):
            return
        entry = found_entry(self._settings, name, location)
        if entry:
            with self._lock:
                self._entries.append(entry)

    def _start(self) -> None:
        try:
            # Imported here, so that the port opens before the Hub's client is read.
            from warmlm.inference.listing import named_entries

            # Before the slow imports, so that a typo is reported at once.
            self._entries = named_entries(self._settings)
            at_once = self._entries[:1] if self.several else [each for each in self._entries if not each.base]
            self._scan()
            import_mlx_lm()
            self._join_manager()
            # The first model comes last, since its context is sized by the memory that the others leave.
            for entry in reversed(at_once):
                served = self._open(entry)
                entry.opening = _pending()
                entry.opening.set_result(served)
        except Exception as error:
            failure = _as_startup_error(self._settings, error)
            self.ready.set_exception(failure)
            self.loaded.set_exception(failure)
            self._end(failure)
            return
        self.ready.set_result(None)
        if self.main:
            self.loaded.set_result(self.main)

    def _join_manager(self) -> None:
        from warmlm.inference.manager import shared_manager

        with self._lock:
            self._refuse_if_stopping()
            self._manager = self._resources.enter_context(shared_manager())
        self._manager.loop.ended.add_done_callback(self._end_if_failed)

    def _open_on_demand(self, entry: Entry, opening: Future[LoadedModel]) -> None:
        try:
            opening.set_result(self._open(entry))
        except Exception as error:
            failure = _as_startup_error(entry.settings, error)
            log.error("can't load %s: %s", entry.name, failure)
            opening.set_exception(failure)

    def _open(self, entry: Entry) -> LoadedModel:
        """Read the model's tokenizer on this thread, and have the inference thread load its weights."""
        from warmlm.inference.loaders.choose import choose_loader

        loader = choose_loader(entry.settings, entry.checkpoint, entry.kind)
        loader.prepare()
        instance = self._add_instance(loader)
        try:
            loaded = instance.request_load()
            loader.prepare_meanwhile()
            loaded.result()
            return loader.describe(instance)
        except BaseException:
            self._remove_instances([instance])
            raise

    def _add_instance(self, loader: "Loader[Any]") -> "ModelInstance[Any]":
        assert self._manager
        device = loader.backend.device
        added = self._manager.add(loader.settings, loader.build_engine, device, self.metrics, evictable=self.several)
        instance = added.result()
        instance.ended.add_done_callback(self._end_if_failed)
        with self._lock:
            self._instances.append(instance)
            if self._stopping:
                self._manager.remove(instance)
        return instance

    def _remove_instances(self, instances: "list[ModelInstance[Any]]") -> None:
        from warmlm.inference.manager import STOP_SECONDS

        assert self._manager
        wait([self._manager.remove(instance) for instance in instances], STOP_SECONDS)
        with self._lock:
            self._instances = [each for each in self._instances if each not in instances]

    def _close(self) -> None:
        if self._instances:
            self._remove_instances(list(self._instances))
        self._resources.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout=0.1)  # one that is downloading can't be interrupted
        self._end(None)

    def _refuse_if_stopping(self) -> None:
        if self._stopping:
            raise StartupError("the server was stopped while it was starting.")

    def _end_if_failed(self, ended: Future[None]) -> None:
        if ended.exception():
            self._end(ended.exception())

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            if self.ended.done():
                return
            if error:
                self.ended.set_exception(error)
            else:
                self.ended.set_result(None)

    def _in_thread(self, work: Callable[[], None]) -> None:
        # A daemon, since nothing can interrupt a download.
        thread = threading.Thread(target=work, name="warmlm-loading", daemon=True)
        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()


def _pending() -> Future[_T]:
    """Return a future that no waiter can cancel for the others."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    return future


def _then(first: Future[LoadedModel], change: Callable[[LoadedModel], LoadedModel]) -> Future[LoadedModel]:
    second: Future[LoadedModel] = _pending()

    def follow(_: object) -> None:
        if first.exception():
            second.set_exception(first.exception())
        else:
            second.set_result(change(first.result()))

    first.add_done_callback(follow)
    return second


def _as_startup_error(settings: Settings, error: Exception) -> StartupError:
    log.debug("loading failed", exc_info=error)
    if isinstance(error, StartupError):
        return error
    return StartupError(f"loading {settings.model} failed: {one_line(error)}.")


def _not_found(name: str | None, entries: list[Entry], able: list[Entry]) -> RequestError:
    listed = ", ".join(entry.name for entry in able[:_NAMES_LISTED]) + (", ..." if len(able) > _NAMES_LISTED else "")
    offer = f"these can: {listed}" if able else "no model here can"
    for entry in entries:
        if entry.name == name:
            return RequestError(f"{name} is of the kind {entry.kind.value}, and can't do this; {offer}", "model")
    if not name:
        return RequestError(f"model is needed, to say which one should do this; {offer}", "model")
    served = f"these are: {listed}" if able else "nor is any other that can do this"
    return RequestError(
        f"the model {name[:200]!r} is not served here; {served}", "model", status=404, code="model_not_found"
    )
