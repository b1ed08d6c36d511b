"""Owns the inference thread, which loads the model and then runs the engine. Importing this is cheap."""

import logging
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from warmlm.errors import StartupError, one_line
from warmlm.inference.metrics import Metrics
from warmlm.inference.served import ServedModel
from warmlm.models.mlx_import import import_mlx_lm
from warmlm.settings import Settings

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)

_STOP_SECONDS = 60  # a step that is stuck never ends


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = False
        self.loaded: Future[ServedModel] = Future()
        self.ended: Future[None] = Future()  # with an exception, if the loop died
        for future in (self.loaded, self.ended):
            future.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        # A daemon, since nothing can interrupt a download.
        self._thread = threading.Thread(target=self._run, name="warmlm-inference", daemon=True)

    @property
    def main(self) -> ServedModel | None:
        return self.loaded.result() if self.loaded.done() and not self.loaded.exception() else None

    @property
    def embedder(self) -> ServedModel | None:
        main = self.main
        return replace(main, name=main.embedding.name, generates=False) if main and main.embedding else None

    @property
    def metrics(self) -> Metrics:
        return self.main.engine.metrics if self.main else Metrics()

    def stats(self) -> dict[str, int]:
        return self.main.engine.figures() if self.main else {}

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns once the cache is flushed, or at once while the model is still loading."""
        self._stopping = True
        if served := self.main:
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
        from warmlm.models.hub import find_folder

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
