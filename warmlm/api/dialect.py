"""Defines what a dialect is. A dialect is one vendor's HTTP API, such as OpenAI's or Anthropic's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from warmlm.api.pipeline.service import Service
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Handler, Request
from warmlm.json_types import JsonObject


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # A path that ends in /* matches every path below it.
    handler: Handler


@dataclass(frozen=True)
class Dialect:
    """A dialect's routes and errors. Each route's `Exchange` reads its request and translates its reply."""

    routes: Callable[[Service], Iterable[Route]]
    error_body: Callable[[RequestError], JsonObject]
    # Tells whether a request comes from this dialect's clients. Such a request gets this dialect's errors, and this
    # dialect's handler where two dialects have the same route.
    claims: Callable[[Request], bool]
    # People give clients a base URL with the version or without it.
    prefixes: tuple[str, ...] = ("", "/v1")
