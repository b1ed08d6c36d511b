"""Defines the request, the response, and the error that carries an HTTP status."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field


class HttpError(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # percent-decoded
    query: str
    version: tuple[int, int]
    headers: Mapping[str, str]  # lower-case names; repeated fields are joined with ", "
    body: bytes = b""

    def header_list(self, name: str) -> list[str]:
        """Return the members of a comma-separated field, in lower case."""
        members = (member.strip(" \t").lower() for member in self.headers.get(name, "").split(","))
        return [member for member in members if member]

    @property
    def keep_alive(self) -> bool:
        options = self.header_list("connection")
        return "close" not in options and (self.version >= (1, 1) or "keep-alive" in options)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes | AsyncGenerator[bytes, None] = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    on_close: Callable[[], None] | None = None  # called once, whether or not the body was sent


Handler = Callable[[Request], Awaitable[Response]]
