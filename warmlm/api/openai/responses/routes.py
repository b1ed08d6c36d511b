"""Lists the routes of the Responses API."""

from functools import partial

from warmlm.api.dialect import Route
from warmlm.api.openai.responses.exchange import ResponseExchange, count_input_tokens
from warmlm.api.openai.responses.store import RESPONSE, page_of_items, stored_response
from warmlm.api.pipeline.service import Service
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import HttpError, Request, Response


def responses_routes(service: Service) -> list[Route]:
    respond = partial(ResponseExchange, store=service.store)
    count = partial(count_input_tokens, store=service.store)
    return [
        Route("POST", "/responses", service.handler(respond)),
        Route("POST", "/responses/input_tokens", service.handler(count)),
        Route("POST", "/responses/compact", _refuse_compaction),
        Route("GET", "/responses", _refuse_upgrade),
        Route("GET", "/responses/*", partial(_retrieve, service)),
        Route("DELETE", "/responses/*", partial(_delete, service)),
    ]


async def _retrieve(service: Service, request: Request) -> Response:
    """Answer GET /responses/ID and GET /responses/ID/input_items."""
    name = _name_in(request)
    stored = stored_response(service.store, name.removesuffix("/input_items"), "response_id", status=404)
    if name.endswith("/input_items"):
        return await service.json_reply(lambda: page_of_items(stored, request.query))
    return json_response(stored.response)


async def _delete(service: Service, request: Request) -> Response:
    name = _name_in(request)
    stored_response(service.store, name, "response_id", status=404)
    service.store.remove(RESPONSE, name)
    return json_response({"id": name, "object": "response.deleted", "deleted": True})


def _name_in(request: Request) -> str:
    return request.path.partition("/responses/")[2].rstrip("/")


async def _refuse_compaction(request: Request) -> Response:
    raise HttpError(404, "compaction is a feature of OpenAI's own service; shorten the history in the client")


async def _refuse_upgrade(request: Request) -> Response:
    """Refuse a WebSocket. Codex tries a WebSocket first, and falls back to HTTP on this status only."""
    if "websocket" in request.header_list("upgrade"):
        raise HttpError(426, "WebSockets are not served; POST the request", {"Upgrade": "HTTP/1.1"})
    raise HttpError(405, f"{request.path} takes POST, not {request.method}", {"Allow": "POST, OPTIONS"})
