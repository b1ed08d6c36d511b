"""Defines what a dialect gives the pipeline for one route: how to read a request, and how to write its reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from warmlm.api.pipeline.reply import Reply, Update
from warmlm.chat.messages import Conversation
from warmlm.errors import RequestError
from warmlm.inference.request import GenerateRequest, Request
from warmlm.json_types import Json, JsonObject

_DELTA_CHARACTERS = 64


class Exchange(ABC):
    """A validated request. The constructor reads the body, and raises `RequestError`."""

    request: Request

    @abstractmethod
    def whole(self, reply: Reply) -> Json:
        """Translate a finished reply into one body, which may hold `LazyList`s."""


class TextExchange(Exchange):
    """A validated request to generate text, whose reply may be streamed."""

    request: GenerateRequest
    stream: bool
    stream_type = "text/event-stream"
    call_prefix = "call_"  # of a tool call's id
    # A chat route sets this, so that the start of the next turn can be prefilled while the server is idle.
    conversation: Conversation | None = None
    # A dialect sets this if its clients want the error as an event of the stream, in place of a status.
    refusal: RequestError | None = None

    def opening(self) -> Iterable[bytes]:
        """Give the frames that open the stream."""
        return ()

    @abstractmethod
    def frames(self, update: Update, reply: Reply) -> Iterable[bytes]:
        """Translate the reply's latest update into frames of the stream."""

    @abstractmethod
    def heartbeat(self, reply: Reply) -> bytes:
        """Give an empty event of the dialect. An SSE comment won't do: some clients ignore those, and some fail."""


def arguments_text(arguments: JsonObject) -> str:
    """Write a call's arguments as the string of JSON that clients get."""
    return json.dumps(arguments, ensure_ascii=False)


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
