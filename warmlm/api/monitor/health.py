"""The routes that say what is being served. They never wait for the model."""

import errno
import socket
import time
from pathlib import Path
from typing import Any

from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.settings import Settings, public_name


class Status:
    def __init__(self, host: Catalog, settings: Settings) -> None:
        self._catalog, self._sock = host, settings.sock
        self._names = list(dict.fromkeys(map(public_name, filter(None, (settings.model, settings.embedding_model)))))
        self._created = int(time.time())

    async def health(self, request: Request) -> Response:
        if self._catalog.ended.done():
            return json_response({"status": "stopped"}, 503)
        if not (served := self._catalog.main):
            return json_response({"status": "loading"}, 503)
        about = {
            "model": served.name,
            "model_loaded": served.loaded,
            "mode": served.mode,
            "kernels": served.kernels,
            "runner": served.runner,
        }
        if problem := served.problem:
            return json_response({**{name: each for name, each in vars(problem).items() if each}, **about}, 503)
        if not self._sock:
            return json_response({"status": "ok", **about})
        up = _is_listening(self._sock)
        about |= {"model_loaded": up, "socket": str(self._sock)}
        return json_response({"status": "ok" if up else "no_backend", **about}, 200 if up else 503)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model(name) for name in self._names]})

    async def model(self, request: Request) -> Response:
        if (name := request.path.partition("/models/")[2].rstrip("/")) not in self._names:
            message = f"{name} is not served here; {self._names[0]} is"
            raise RequestError(message, "model", status=404, code="model_not_found")
        return json_response(self._model(name))

    def _model(self, name: str) -> dict[str, Any]:
        entry = {"id": name, "object": "model", "created": self._created, "owned_by": "warmlm"}
        if not (served := self._catalog.main):
            return entry
        recipe = self._catalog.embedder.embedding if self._catalog.embedder else None
        if recipe and not (served.generates and name == served.name):
            return entry | {"max_model_len": recipe.maximum, "capabilities": ["embeddings"], "dimensions": recipe.size}
        return entry | {"max_model_len": served.prompter.maximum + 1, "capabilities": list(served.capabilities)}


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            return probe.connect_ex(str(path)) in (0, errno.EAGAIN)  # a full backlog is a busy engine
        except OSError:
            return False
