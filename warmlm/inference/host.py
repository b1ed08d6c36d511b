"""Owns the inference thread, which loads the model and then runs the engine. Importing this is cheap."""

import logging
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from warmlm.chat.prompt import Prompter
from warmlm.errors import StartupError, one_line
from warmlm.inference.request import Sampling
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.inference.constraint import Grammars
    from warmlm.inference.encoders.recipe import Recipe
    from warmlm.inference.generator import Generator
    from warmlm.inference.residence import Residence
    from warmlm.inference.vision.processor import Processor

log = logging.getLogger(__name__)

_STOP_SECONDS = 60  # a step that is stuck never ends


@dataclass(frozen=True)
class Served:
    """A loaded model, as the dialects see it."""

    name: str
    engine: "Generator"
    prompter: Prompter
    grammars: "Grammars"
    defaults: Sampling
    token_count: int  # ids below this are valid
    kernels: str | None
    mode: str
    why_blind: str = "this model reads only text"
    images: "Processor | None" = None
    embedding: "Recipe | None" = None
    generates: bool = True  # not an embedding model that is served alone

    @property
    def local(self) -> "Residence":
        """The engine, for a caller that knows it to be ours."""
        return cast("Residence", self.engine)


class Host:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = False
        self.loaded: Future[Served] = Future()
        self.ended: Future[None] = Future()  # with an exception, if the loop died
        for future in (self.loaded, self.ended):
            future.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        # A daemon, since nothing can interrupt a download.
        self._thread = threading.Thread(target=self._run, name="warmlm-inference", daemon=True)

    @property
    def served(self) -> Served | None:
        return self.loaded.result() if self.loaded.done() and not self.loaded.exception() else None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns once the cache is flushed, or at once while the model is still loading."""
        self._stopping = True
        if served := self.served:
            served.engine.stop()
        if self.loaded.done():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        try:
            self._load_and_serve()
        except BaseException as error:
            if not self.loaded.done():
                log.debug("loading failed", exc_info=True)
                if not isinstance(error, StartupError):
                    error = StartupError(f"loading {self._settings.model} failed: {one_line(error)}.")
                self.loaded.set_exception(error)
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    def _load_and_serve(self) -> None:
        from warmlm.inference.hub import find_folder

        settings = self._settings
        # Before the slow imports, so that a typo is reported at once.
        folder = find_folder(settings.model, settings.revision, weights=not settings.sock)
        if settings.embedding_model:
            find_folder(
                settings.embedding_model, settings.revision if settings.embedding_model == settings.model else None
            )
        import_mlx_lm()
        from warmlm.inference.loading import load
        from warmlm.kernels.backend import choose_backend, own_stream

        backend = choose_backend(settings.device)
        with own_stream(backend.device):
            served = load(settings, folder, backend)
            self.loaded.set_result(served)
            if self._stopping:
                served.engine.stop()
            served.engine.run()


def import_mlx_lm() -> None:
    """Importing it sets the process's open-file limit, and raises if it may not."""
    real: Callable[..., Any] = resource.setrlimit
    resource.setrlimit = lambda *_: None
    try:
        import_module("mlx_lm")
    finally:
        resource.setrlimit = real
