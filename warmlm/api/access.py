"""Decides who may use the server. Without these checks, any web page that the user opens could use it."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from warmlm.api.monitor.page import FILES
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.settings import Settings

_OPEN_PATHS = ("/", "/health", "/v1/health")
_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file")
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Access:
    """Checks a request's host name, origin and API key, and gives the CORS headers for its response."""

    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key.encode() if settings.api_key else None
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}
        self._hosts = {_host_of(f"//{host}") for host in (*settings.allow_host, *_CONTAINER_HOSTS)}
        # The Host check stops DNS rebinding. A server that is not on loopback can't know its names, so it skips it.
        self._checks_host = is_loopback(settings.host) and not settings.unix_socket and "*" not in self._hosts

    def check(self, request: Request) -> None:
        """Raise `RequestError` if the request may not use the server."""
        self._check_host(request)
        self._check_origin(request)
        self._check_key(request)

    def cors_headers(self, request: Request) -> dict[str, str]:
        origin = request.headers.get("origin")
        if origin is None or not self._allows(origin):
            return {}
        headers = {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": "Retry-After",
            "Vary": "Origin",
        }
        if request.method == "OPTIONS":
            headers["Access-Control-Allow-Methods"] = "GET, HEAD, POST, DELETE, OPTIONS"
            headers["Access-Control-Allow-Headers"] = request.headers.get("access-control-request-headers", "*")
            headers["Access-Control-Allow-Private-Network"] = "true"
            headers["Access-Control-Max-Age"] = "600"
        return headers

    def _check_host(self, request: Request) -> None:
        host = _host_of("//" + request.headers.get("host", ""))
        if not self._checks_host or not host:
            return
        if not (is_loopback(host) or _is_address(host) or host in self._hosts):
            message = f"the host name {host} is not allowed; start warmlm with --allow-host {host}"
            raise RequestError(message, status=403)

    def _check_origin(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if origin is not None and not (self._allows(origin) or self._is_own_page(origin, request)):
            message = f"pages from {origin} may not use this server; start warmlm with --allow-origin {origin}"
            raise RequestError(message, status=403)

    def _check_key(self, request: Request) -> None:
        is_open = request.method == "OPTIONS" or request.path in _OPEN_PATHS or request.path.startswith(FILES)
        if not self._key or is_open:
            return
        offered = [request.headers.get("x-api-key", "")]
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offered.append(credentials.strip())
        matches = [hmac.compare_digest(key.encode("latin-1"), self._key) for key in offered]
        if not any(matches):
            message = "send the server's --api-key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise RequestError(message, status=401, code="invalid_api_key")

    def _is_own_page(self, origin: str, request: Request) -> bool:
        """Tell whether the origin is this server's own page, reached by an address that is not loopback."""
        if origin.lower().partition("://")[2] != request.headers.get("host", "").lower():
            return False
        # Anyone can point a DNS name here, so a name must be listed unless the server has an API key.
        host = _host_of(origin)
        return _is_address(host) or bool(self._key) or host in self._hosts or "*" in self._hosts

    def _allows(self, origin: str) -> bool:
        """Tell whether an origin is local or listed. `null` is not local: any sandboxed frame has it."""
        origin = origin.lower()
        is_local = origin.partition("://")[0] in _DESKTOP_SCHEMES or is_loopback(_host_of(origin))
        return is_local or origin in self._origins or "*" in self._origins


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return url


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
