"""Defines the two halves that every route of a model has: reading one request, and writing its reply."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Protocol

from warmlm.chat.messages import Conversation
from warmlm.errors import RequestError
from warmlm.inference.events import Event, Usage
from warmlm.inference.request import GenerateRequest, Request
from warmlm.json_types import Json, JsonObject

_DELTA_CHARACTERS = 64


class Query(Protocol):
    """A validated request whose reply is sent in one piece."""

    @property
    def request(self) -> Request:
        """The work for the model."""

    def whole(self, events: list[Event]) -> Json:
        """Build the reply from all of its events, of which the last is `Usage`. It may hold a `LazyList`."""


class Exchange(ABC):
    """A validated request to generate text, whose reply may be streamed. The constructor raises `RequestError`."""

    request: GenerateRequest
    stream: bool
    stream_type = "text/event-stream"
    # A chat route sets this, so that the start of the next turn can be prefilled while the server is idle.
    conversation: Conversation | None = None
    # A dialect sets this if its clients want the error as an event of the stream, in place of a status.
    refusal: RequestError | None = None

    @abstractmethod
    def whole(self, events: list[Event]) -> Json:
        """Build the reply that is not streamed. The last event is `Usage`."""

    def opening(self) -> Iterable[bytes]:
        """Give the frames that open the stream."""
        return ()

    @abstractmethod
    def translate(self, event: Event) -> Iterable[bytes]:
        """Give the frames of the stream for one event."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Give a real event of the dialect that says nothing. Some clients ignore SSE comments, and some fail."""


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def final_usage(events: list[Event]) -> Usage:
    """Return the `Usage` that ends a finished request's events."""
    usage = events[-1]
    assert isinstance(usage, Usage)
    return usage


def in_deltas(text: str) -> Iterator[str]:
    """Cut a call's arguments into the pieces in which they are streamed."""
    for start in range(0, len(text), _DELTA_CHARACTERS):
        yield text[start : start + _DELTA_CHARACTERS]


def truncation_notice(request: Request) -> JsonObject:
    """Return the field by which a reply says that its prompt was cut, or no field if it was whole."""
    messages = sum(prompt.dropped_messages for prompt in request.prompts)
    tokens = sum(prompt.dropped_tokens for prompt in request.prompts)
    if messages or tokens:
        return {"truncated": {"messages": messages, "tokens": tokens}}
    return {}
