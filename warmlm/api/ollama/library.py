"""Answers /api/pull, create, copy and delete. They change the models on this machine, and so need --allow-pull."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future

from warmlm.api.ollama.create import copy, create
from warmlm.api.ollama.exchange import NDJSON, error_body, json_line
from warmlm.api.ollama.names import read_model_name
from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.service import Service
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.models.store.matching import UnknownModel
from warmlm.threads import shared_future

_MAX_PULLS = 4
_PROGRESS_SECONDS = 0.25
_SUCCESS = {"status": "success"}


class _Cancelled(Exception):
    """The client has left. What it had downloaded stays, for the next pull to go on from."""


class _Pull:
    """One download, on a thread of its own."""

    def __init__(self, service: Service, name: str) -> None:
        self._service = service
        self._name = name
        self._progress: tuple[int, int] | None = None
        self._is_cancelled = False
        self.ended: Future[RequestError | None] = shared_future()
        # A daemon, so that a stalled download can't keep the server from exiting.
        threading.Thread(target=self._run, name="warmlm-pull", daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True

    async def lines(self) -> AsyncGenerator[bytes, None]:
        ended = asyncio.wrap_future(self.ended)
        digest = hashlib.sha256(self._name.encode(errors="replace")).hexdigest()  # clients draw one bar for each
        yield json_line({"status": "pulling manifest"})
        while not ended.done():
            await asyncio.wait([ended], timeout=_PROGRESS_SECONDS)
            if self._progress:
                completed, total = self._progress
                status = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
                yield json_line({**status, "total": total, "completed": completed})
        error = ended.result()
        yield json_line(error_body(error) if error else _SUCCESS)

    def _run(self) -> None:
        from warmlm.models.store.inventory import pull

        settings = self._service.settings
        error: RequestError | None = RequestError("the pull failed; see the server's log", status=500)
        try:
            entry = pull(
                self._name,
                memory_limit=settings.memory_limit,
                quantize=settings.quantize,
                device=settings.device,
                progress=self._note,
                cache_root=settings.cache_root,
            )
            self._service.catalog.offer(entry.name)
            error = None
        except (StartupError, _Cancelled) as cause:
            error = RequestError(str(cause), "model")
        finally:
            self.ended.set_result(error)

    def _note(self, completed: int, total: int) -> None:
        if self._is_cancelled:
            raise _Cancelled
        self._progress = (completed, total)


class Library:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pulls: list[_Pull] = []

    async def pull(self, request: Request) -> Response:
        fields = await self._allowed(request)
        name = _name(fields)
        stream = fields.flag("stream", True)
        self._pulls = [pull for pull in self._pulls if not pull.ended.done()]
        if len(self._pulls) >= _MAX_PULLS:
            raise RequestError(f"{_MAX_PULLS} pulls are under way, which is the limit", status=429)
        pull = _Pull(self._service, name)
        self._pulls.append(pull)
        if stream:
            return Response(200, pull.lines(), {"Content-Type": NDJSON}, pull.cancel)
        try:
            error = await asyncio.wrap_future(pull.ended)
        finally:
            pull.cancel()
        if error:
            raise error
        return json_response(_SUCCESS)

    async def create(self, request: Request) -> Response:
        fields = await self._allowed(request, or_else=self._service.settings.allow_create)
        stream = fields.flag("stream", True)
        await self._service.in_worker(lambda: create(self._service.catalog, _name(fields), fields))
        return Response(200, json_line(_SUCCESS), {"Content-Type": NDJSON}) if stream else json_response(_SUCCESS)

    async def copy(self, request: Request) -> Response:
        fields = await self._allowed(request)
        await self._service.in_worker(lambda: copy(self._service.catalog, fields))
        return Response(200)

    async def delete(self, request: Request) -> Response:
        name = _name(await self._allowed(request))
        await self._service.in_worker(lambda: self._remove(name))
        return Response(200)

    async def _allowed(self, request: Request, *, or_else: bool = False) -> Fields:
        if not (self._service.settings.allow_pull or or_else):
            raise RequestError("this server's models can't be changed; start it with --allow-pull", status=403)
        return await self._service.read_body(request, lambda fields: fields)

    def _remove(self, typed: str) -> None:
        from warmlm.models.store.removal import name_to_remove, remove

        catalog = self._service.catalog
        root = self._service.settings.cache_root
        try:
            remove(name_to_remove(typed, root, listed_only=True), root, catalog.withdraw)
        except UnknownModel as error:
            raise RequestError(f"model {typed[:200]!r} not found: {error}".rstrip("."), "model", status=404) from None
        except StartupError as error:
            raise RequestError(str(error).rstrip("."), "model", status=409) from None
        catalog.rescan(now=True)


def _name(fields: Fields) -> str:
    """Read a model's name. Its host stays, since that says where it is pulled from."""
    return read_model_name(fields) or fields.invalid("model", "a model's name")
