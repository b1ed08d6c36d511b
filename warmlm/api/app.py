"""The routes, and what wraps them all: access, CORS and the shape of errors."""

from dataclasses import replace
from functools import partial

from warmlm.api.access import Access
from warmlm.api.anthropic import messages as anthropic
from warmlm.api.monitor.health import Status
from warmlm.api.monitor.metrics import MetricsRoute
from warmlm.api.openai import exchange as openai
from warmlm.api.openai import tokens
from warmlm.api.openai.chat import ChatExchange
from warmlm.api.openai.embeddings import EmbeddingExchange
from warmlm.api.openai.outside import completion_exchange
from warmlm.api.openai.response_store import ResponseStore
from warmlm.api.openai.responses import ResponseExchange
from warmlm.api.page import FILES, Page
from warmlm.api.service import Service
from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Request, Response
from warmlm.httpcore.router import Router
from warmlm.inference.catalog import Catalog
from warmlm.settings import Settings

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def build_app(catalog: Catalog, settings: Settings, limits: Limits) -> "App":
    """Build the application that answers HTTP for the catalog's models."""
    service = Service(catalog, limits, settings.request_timeout)
    return App(service, Status(catalog, settings), MetricsRoute(catalog, settings.memory_limit), Access(settings))


class App:
    def __init__(self, service: Service, status: Status, metrics: MetricsRoute, access: Access) -> None:
        self._access, self._router = access, Router()
        self.interrupt = service.interrupt
        self.close = service.close
        store, page = ResponseStore(), Page()
        self._router.add("GET", "/", page.root)
        self._router.add("GET", f"{FILES}*", page.file)
        for method, path, handler in (
            ("GET", "/health", status.health),
            ("GET", "/metrics", metrics),
            ("POST", "/embeddings", service.computing(EmbeddingExchange)),
            ("GET", "/models", status.models),
            ("GET", "/models/*", status.model),
            ("POST", "/chat/completions", service.generating(ChatExchange)),
            ("POST", "/completions", service.generating(completion_exchange)),
            ("POST", "/responses", service.generating(partial(ResponseExchange, store))),
            ("GET", "/responses", _refuse_upgrade),
            ("POST", "/responses/compact", _refuse_compaction),
            ("GET", "/responses/*", store.retrieve),
            ("DELETE", "/responses/*", store.delete),
            ("POST", "/messages", service.generating(anthropic.MessageExchange)),
            ("POST", "/messages/count_tokens", service.plain(anthropic.count_tokens)),
            ("POST", "/tokenize", service.plain(tokens.tokenize)),
            ("POST", "/detokenize", service.plain(tokens.detokenize)),
        ):
            for prefix in ("", "/v1"):  # people give clients a base URL with it or without
                self._router.add(method, prefix + path, handler)

    def admits(self, head: Request) -> bool:
        try:
            self._access.check(head)
        except RequestError:
            return False
        return True

    async def respond(self, request: Request) -> Response:
        try:
            self._access.check(request)
            return self._with_cors(await self._router(request), request)
        except RequestError as error:
            return self._error(error, request, {})

    def refuse(self, error: HttpError, request: Request | None) -> Response:
        return self._error(RequestError(str(error), status=error.status), request, error.headers)

    def _error(self, error: RequestError, request: Request | None, headers: dict[str, str]) -> Response:
        is_anthropic = request and (
            request.path.removeprefix("/v1").startswith("/messages") or "anthropic-version" in request.headers
        )
        response = json_response(
            (anthropic if is_anthropic else openai).error_body(error),
            error.status,
            _ERROR_HEADERS.get(error.status, {}) | headers,
        )
        return self._with_cors(response, request) if request else response

    def _with_cors(self, response: Response, request: Request) -> Response:
        return replace(response, headers={**response.headers, **self._access.cors_headers(request)})


async def _refuse_compaction(request: Request) -> Response:
    raise HttpError(404, "compaction is a feature of OpenAI's own service; shorten the history in the client")


async def _refuse_upgrade(request: Request) -> Response:
    """Codex tries a WebSocket first, and falls back to HTTP on this status only."""
    if "websocket" in request.header_list("upgrade"):
        raise HttpError(426, "WebSockets are not served; POST the request", {"Upgrade": "HTTP/1.1"})
    raise HttpError(405, f"{request.path} takes POST, not {request.method}", {"Allow": "POST, OPTIONS"})
