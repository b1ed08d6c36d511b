"""Lists the routes of Ollama's dialect, and finds the model for each request."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from warmlm.api.dialect import Dialect, Route
from warmlm.api.ollama.chat import ChatExchange
from warmlm.api.ollama.embed import EmbedExchange, OldEmbeddingExchange
from warmlm.api.ollama.exchange import Arrival, error_body, timestamp
from warmlm.api.ollama.generate import GenerateExchange
from warmlm.api.ollama.library import Library
from warmlm.api.ollama.models import listed, running, shown
from warmlm.api.ollama.names import read_model_name
from warmlm.api.ollama.options import read_keep_alive
from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.exchange import Exchange
from warmlm.api.pipeline.service import Service, Target
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.handle import ModelHandle
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import EmbedRequest, GenerateRequest
from warmlm.inference.request import Request as ModelRequest
from warmlm.json_types import JsonObject
from warmlm.version import VERSION

# Apps check for a minimum version, so this is the version of Ollama whose API is followed.
_OLLAMA_VERSION = "0.32.0"
_UNLOAD_WAIT_SECONDS = 2.0
_UNLOAD_POLL_SECONDS = 0.01

_Reader = Callable[[Fields, Arrival], Exchange]


def _routes(service: Service) -> list[Route]:
    library = Library(service)
    chat = partial(ChatExchange, store=service.store)
    no_message = {"message": {"role": "assistant", "content": ""}}
    generate_inputs = ("prompt", "suffix", "images")
    return [
        Route("POST", "/chat", partial(_generate, service, chat, ("messages",), no_message)),
        Route("POST", "/generate", partial(_generate, service, GenerateExchange, generate_inputs, {"response": ""})),
        Route("POST", "/embed", partial(_embed, service, EmbedExchange)),
        Route("POST", "/embeddings", partial(_embed, service, OldEmbeddingExchange)),
        Route("GET", "/tags", partial(_tags, service)),
        Route("GET", "/ps", partial(_ps, service.catalog)),
        Route("POST", "/show", partial(_show, service)),
        Route("GET", "/version", _version),
        Route("POST", "/pull", library.pull),
        Route("POST", "/create", library.create),
        Route("POST", "/copy", library.copy),
        Route("DELETE", "/delete", library.delete),
    ]


def _find(catalog: Catalog, asks: type[ModelRequest] | None, fields: Fields) -> Target:
    name = read_model_name(fields)
    handle = catalog.find(name, asks)
    return Target(handle, name or handle.spec.name, read_keep_alive(fields))


def _timed(read: _Reader, target: Target, received_at: int, fields: Fields, model: LoadedModel) -> Exchange:
    return read(fields, Arrival(target.name or model.name, model, received_at, time.monotonic_ns()))


async def _generate(
    service: Service, read: _Reader, inputs: tuple[str, ...], empty_reply: JsonObject, request: Request
) -> Response:
    """Generate a reply. A request with none of the `inputs` only loads its model, or unloads it."""
    received_at = time.monotonic_ns()

    def find(fields: Fields) -> tuple[Target, bool]:
        has_input = any(fields.get(name) not in (None, "", []) for name in inputs)
        return _find(service.catalog, GenerateRequest if has_input else None, fields), has_input

    target, has_input = await service.read_body(request, find)
    if has_input:
        return await service.answer(request, target, partial(_timed, read, target, received_at))
    body = {"model": target.name, "created_at": timestamp(), **empty_reply, "done": True}
    if target.keep_alive == 0:
        await _unload(target.handle)
        return json_response(body | {"done_reason": "unload"})
    return await service.answer(request, target, lambda fields, model: body | {"done_reason": "load"})


async def _unload(handle: ModelHandle) -> None:
    """Unload a model, and wait so that the next /api/ps lacks it. A busy model stays until its replies end."""
    handle.set_keep_alive(0)
    deadline = time.monotonic() + _UNLOAD_WAIT_SECONDS
    while handle.model and time.monotonic() < deadline:
        await asyncio.sleep(_UNLOAD_POLL_SECONDS)


async def _embed(service: Service, read: _Reader, request: Request) -> Response:
    received_at = time.monotonic_ns()
    target = await service.read_body(request, partial(_find, service.catalog, EmbedRequest))
    return await service.answer(request, target, partial(_timed, read, target, received_at))


async def _tags(service: Service, request: Request) -> Response:
    await service.ready()
    return json_response({"models": [listed(info) for info in await asyncio.to_thread(service.catalog.listing)]})


async def _ps(catalog: Catalog, request: Request) -> Response:
    return json_response({"models": [each for handle in catalog.handles for each in running(handle)]})


async def _show(service: Service, request: Request) -> Response:
    target = await service.read_body(request, partial(_find, service.catalog, None))
    try:
        return await service.json_reply(lambda: shown(target.handle, target.name))
    except StartupError:
        raise RequestError(f"the tokenizer of {target.handle.spec.name} can't be read", status=500) from None


async def _version(request: Request) -> Response:
    return json_response({"version": _OLLAMA_VERSION, "warmlm": VERSION})


OLLAMA = Dialect(_routes, error_body, lambda request: request.path.startswith("/api/"), prefixes=("/api",))
