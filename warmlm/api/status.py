"""The routes that say what is being served. They never wait for the model."""

import time
from typing import Any

from warmlm import __version__
from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.host import Host


class Status:
    def __init__(self, host: Host, model_name: str) -> None:
        self._host, self._name = host, model_name
        self._created = int(time.time())

    async def root(self, request: Request) -> Response:
        return json_response({"name": "warmlm", "version": __version__})

    async def health(self, request: Request) -> Response:
        if self._host.ended.done():
            return json_response({"status": "stopped"}, 503)
        if not (served := self._host.served):
            return json_response({"status": "loading"}, 503)
        about = {"model": served.name, "model_loaded": True, "mode": served.mode, "kernels": served.kernels}
        return json_response({"status": "ok", **about})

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
