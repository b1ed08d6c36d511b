"""Who may use the server. Without these checks, any web page that the user opens could."""

import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from warmlm.api.page import FILES
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.settings import Settings

_OPEN_PATHS = ("/", "/health", "/v1/health")
_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file")
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost" or host.endswith(".localhost")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key.encode() if settings.api_key else None
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}
        self._hosts = {_host_of(f"//{host}") for host in (*settings.allow_host, *_CONTAINER_HOSTS)}
        # A page can point its own name at 127.0.0.1. Off loopback we can't know our names, so any will do.
        self._checks_host = is_loopback(settings.host) and not settings.unix_socket and "*" not in self._hosts

    def check(self, request: Request) -> None:
        origin, host = request.headers.get("origin"), _host_of("//" + request.headers.get("host", ""))
        if self._checks_host and host and not (is_loopback(host) or _is_address(host) or host in self._hosts):
            raise RequestError(
                f"the host name {host} is not allowed; start warmlm with --allow-host {host}", status=403
            )
        if origin is not None and not (self._allows(origin) or self._is_own_page(origin, request)):
            raise RequestError(
                f"pages from {origin} may not use this server; start warmlm with --allow-origin {origin}", status=403
            )
        if (
            self._key
            and request.method != "OPTIONS"
            and request.path not in _OPEN_PATHS
            and not request.path.startswith(FILES)
        ):
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
            if not sum(hmac.compare_digest(each.encode("latin-1"), self._key) for each in offered):
                message = "send the server's --api-key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                raise RequestError(message, status=401, code="invalid_api_key")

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

    def _is_own_page(self, origin: str, request: Request) -> bool:
        """Off loopback. A stranger's name may lead here too, so a name counts only if we know it, or with a key."""
        host, same = _host_of(origin), origin.lower().partition("://")[2] == request.headers.get("host", "").lower()
        return same and bool(_is_address(host) or self._key or {host, "*"} & self._hosts)

    def _allows(self, origin: str) -> bool:
        """`null` is not local: any page can get that origin from a sandboxed frame."""
        origin = origin.lower()
        local = origin.partition("://")[0] in _DESKTOP_SCHEMES or is_loopback(_host_of(origin))
        return local or origin in self._origins or "*" in self._origins


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").rstrip(".")
    except ValueError:
        return url


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
