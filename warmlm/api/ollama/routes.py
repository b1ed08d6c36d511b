"""Lists the routes of Ollama's dialect, and finds the model for each request."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from warmlm.api.dialect import Dialect, Route
from warmlm.api.exchange import Exchange, Query
from warmlm.api.model_list import listed_models
from warmlm.api.ollama.chat import ChatExchange
from warmlm.api.ollama.embed import EmbedQuery, OldEmbeddingQuery
from warmlm.api.ollama.exchange import Arrival, error_body, timestamp
from warmlm.api.ollama.generate import GenerateExchange
from warmlm.api.ollama.library import Library
from warmlm.api.ollama.models import listed, running, shown
from warmlm.api.ollama.options import read_keep_alive
from warmlm.api.parse.fields import Fields
from warmlm.api.service import Service
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference import request as inference
from warmlm.inference.handle import ModelHandle
from warmlm.json_types import JsonObject
from warmlm.version import VERSION

# Apps compare this with the least that they need, so it is the version of Ollama whose API is followed.
_OLLAMA_VERSION = "0.32.0"


def _routes(service: Service) -> list[Route]:
    handlers = _Handlers(service)
    library = Library(service)
    return [
        Route("POST", "/chat", handlers.chat),
        Route("POST", "/generate", handlers.generate),
        Route("POST", "/embed", partial(handlers.embed, EmbedQuery)),
        Route("POST", "/embeddings", partial(handlers.embed, OldEmbeddingQuery)),
        Route("GET", "/tags", handlers.tags),
        Route("GET", "/ps", handlers.ps),
        Route("POST", "/show", handlers.show),
        Route("GET", "/version", _version),
        Route("POST", "/pull", library.pull),
        Route("DELETE", "/delete", library.delete),
    ]


async def _version(request: Request) -> Response:
    return json_response({"version": _OLLAMA_VERSION, "warmlm": VERSION})


@dataclass(frozen=True)
class _Heading:
    """What is kept of a request while its model loads. The parsed body would take too much memory."""

    handle: ModelHandle
    model: str
    keep_alive: float | None
    has_input: bool
    received_at: int


class _Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def chat(self, request: Request) -> Response:
        heading = await self._heading(request, inference.GenerateRequest, "messages")
        if not heading.has_input:
            return await self._load_or_unload(heading, {"message": {"role": "assistant", "content": ""}})
        return await self._generate(partial(ChatExchange, calls=self._service.calls), request, heading)

    async def generate(self, request: Request) -> Response:
        heading = await self._heading(request, inference.GenerateRequest, "prompt", "suffix", "images")
        if not heading.has_input:
            return await self._load_or_unload(heading, {"response": ""})
        return await self._generate(GenerateExchange, request, heading)

    async def embed(self, read: Callable[[Fields, Arrival], Query], request: Request) -> Response:
        service = self._service
        async with self._loaded(await self._heading(request, inference.EmbedRequest)) as arrival:
            query = await service.prepare(request, lambda fields: read(fields, arrival))
            events = await service.collect(query.request, arrival.served) if query.request.prompts else []
            return await service.json_reply(lambda: query.whole(events))

    async def tags(self, request: Request) -> Response:
        await self._service.ready()
        return json_response({"models": [listed(info) for info in await listed_models(self._service.catalog)]})

    async def ps(self, request: Request) -> Response:
        return json_response({"models": [each for handle in self._service.catalog.handles for each in running(handle)]})

    async def show(self, request: Request) -> Response:
        heading = await self._heading(request, None)
        try:
            return await self._service.json_reply(lambda: shown(heading.handle, heading.model))
        except StartupError:
            raise RequestError(f"the tokenizer of {heading.handle.spec.name} can't be read", status=500) from None

    async def _heading(self, request: Request, asks: type[inference.Request] | None, *inputs: str) -> _Heading:
        """Finds a request's model. One with none of the `inputs` only loads it, so any kind of model will do."""
        received_at = time.monotonic_ns()
        catalog = self._service.catalog

        def read(fields: Fields) -> _Heading:
            model = fields.string(fields.first_of("model", "name")) or ""
            has_input = not inputs or any(fields.get(each) not in (None, "", []) for each in inputs)
            handle = catalog.find(model, asks if has_input else None)
            return _Heading(handle, model or handle.spec.name, read_keep_alive(fields), has_input, received_at)

        await self._service.ready()
        return await self._service.prepare(request, read)

    async def _generate(
        self, read: Callable[[Fields, Arrival], Exchange], request: Request, heading: _Heading
    ) -> Response:
        async with self._loaded(heading) as arrival:
            exchange = await self._service.prepare(request, lambda fields: read(fields, arrival))
            return await self._service.reply(exchange, arrival.served)

    async def _load_or_unload(self, heading: _Heading, empty_reply: JsonObject) -> Response:
        """Answers a request with no prompt, which loads its model or, with a `keep_alive` of 0, unloads it."""
        unloads = heading.keep_alive == 0
        if not unloads:
            async with self._loaded(heading):
                pass
        else:
            heading.handle.set_keep_alive(0)
        reply = {"model": heading.model, "created_at": timestamp(), **empty_reply}
        return json_response({**reply, "done": True, "done_reason": "unload" if unloads else "load"})

    @asynccontextmanager
    async def _loaded(self, heading: _Heading) -> AsyncIterator[Arrival]:
        """Holds a request's model, and applies the request's `keep_alive` to it."""
        async with self._service.lease(heading.handle, heading.model) as model:
            if heading.keep_alive is not None:
                heading.handle.set_keep_alive(heading.keep_alive)
            yield Arrival(heading.model, model, heading.received_at, time.monotonic_ns())


OLLAMA = Dialect(_routes, error_body, lambda request: request.path.startswith("/api/"), prefixes=("/api",))
