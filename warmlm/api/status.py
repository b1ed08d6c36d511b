"""The routes that say what is being served. They never wait for the model."""

import errno
import socket
import time
from pathlib import Path
from typing import Any

from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.host import Host
from warmlm.settings import Settings
from warmlm.version import VERSION


class Status:
    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._name, self._sock = host, settings.model_name, settings.sock
        self._created = int(time.time())

    async def root(self, request: Request) -> Response:
        return json_response({"name": "warmlm", "version": VERSION})

    async def health(self, request: Request) -> Response:
        if self._host.ended.done():
            return json_response({"status": "stopped"}, 503)
        if not (served := self._host.served):
            return json_response({"status": "loading"}, 503)
        about = {
            "model": served.name,
            "model_loaded": served.engine.loaded,
            "mode": served.mode,
            "kernels": served.kernels,
        }
        if not self._sock:
            return json_response({"status": "ok", **about})
        up = _is_listening(self._sock)
        about |= {"model_loaded": up, "socket": str(self._sock)}
        return json_response({"status": "ok" if up else "no_backend", **about}, 200 if up else 503)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model()]})

    async def model(self, request: Request) -> Response:
        if (name := request.path.partition("/models/")[2].rstrip("/")) != self._name:
            raise RequestError(
                f"{name} is not served here; {self._name} is", "model", status=404, code="model_not_found"
            )
        return json_response(self._model())

    def _model(self) -> dict[str, Any]:
        served = self._host.served
        context = {"max_model_len": served.prompter.maximum + 1} if served else {}
        return {"id": self._name, "object": "model", "created": self._created, "owned_by": "warmlm", **context}


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            return probe.connect_ex(str(path)) in (0, errno.EAGAIN)  # a full backlog is a busy engine
        except OSError:
            return False
