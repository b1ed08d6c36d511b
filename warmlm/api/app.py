"""Lists the dialects, and wraps all of their routes in access checks, CORS, errors and the log."""

import logging
from dataclasses import replace

from warmlm.api.access import Access
from warmlm.api.anthropic.routes import ANTHROPIC
from warmlm.api.dialect import Dialect, Route
from warmlm.api.monitor.routes import monitor_routes
from warmlm.api.ollama.routes import OLLAMA
from warmlm.api.openai.routes import OPENAI
from warmlm.api.pipeline.service import Service
from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Request, Response
from warmlm.httpcore.router import Router
from warmlm.inference.catalog import Catalog
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

# The first that claims a request answers it. OpenAI's claims whatever is left.
DIALECTS = (OLLAMA, ANTHROPIC, OPENAI)

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_LOGGED_CHARACTERS = 400


def build_app(catalog: Catalog, settings: Settings, limits: Limits) -> "App":
    """Build the application that answers HTTP for the catalog's models."""
    return App(Service(catalog, settings, limits), Access(settings))


class App:
    """The application that `httpcore` calls for each request."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        own_routes = {dialect: _prefixed_routes(dialect, service) for dialect in DIALECTS}
        all_routes = monitor_routes(service)
        for routes in own_routes.values():
            all_routes += routes
        # A later route replaces an earlier one, so each dialect's clients get its version of a shared route.
        self._routers = {dialect: _router(all_routes + routes) for dialect, routes in own_routes.items()}

    def admits(self, head: Request) -> bool:
        """Tell whether a request may use the server, before its body is read."""
        try:
            self._access.check(head)
        except RequestError:
            return False
        return True

    async def respond(self, request: Request) -> Response:
        try:
            self._access.check(request)
            response = await self._routers[_dialect_of(request)](request)
        except RequestError as error:
            return self._error(error, request, {})
        return self._with_cors(response, request)

    def refuse(self, error: HttpError, request: Request | None) -> Response:
        """Build the response for an error of the HTTP layer. `request` is None if its head could not be read."""
        return self._error(RequestError(str(error), status=error.status), request, error.headers)

    @property
    def settings(self) -> Settings:
        return self._service.settings

    def reconfigure(self, settings: Settings) -> None:
        self._service.settings = settings
        self._access = Access(settings)

    def interrupt(self) -> None:
        """End the replies that are under way, each with its dialect's error."""
        self._service.interrupt()

    def close(self) -> None:
        self._service.close()

    def _error(self, error: RequestError, request: Request | None, headers: dict[str, str]) -> Response:
        route = f"{request.method} {request.path}" if request else "a malformed request"
        log.warning("%s got %d: %s", _printable(route), error.status, _printable(str(error)))
        dialect = _dialect_of(request) if request else OPENAI
        headers = _ERROR_HEADERS.get(error.status, {}) | headers
        response = json_response(dialect.error_body(error), error.status, headers)
        return self._with_cors(response, request) if request else response

    def _with_cors(self, response: Response, request: Request) -> Response:
        return replace(response, headers={**response.headers, **self._access.cors_headers(request)})


def _dialect_of(request: Request) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.claims(request))


def _prefixed_routes(dialect: Dialect, service: Service) -> list[Route]:
    routes = dialect.routes(service)
    return [replace(route, path=prefix + route.path) for route in routes for prefix in dialect.prefixes]


def _router(routes: list[Route]) -> Router:
    router = Router()
    for route in routes:
        router.add(route.method, route.path, route.handler)
    return router


def _printable(text: str) -> str:
    """Escape a client's text, so that it can't forge a line of the log or control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_LOGGED_CHARACTERS])
