"""Remembers what clients send back changed or not at all: past calls, stored replies and hidden reasoning."""

import base64
import json
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

from warmlm.api.exchange import new_id
from warmlm.chat.messages import Conversation, ToolCall
from warmlm.inference.events import Call
from warmlm.json_types import JsonObject

MAX_CALLS = 10_000
MAX_CALL_BYTES = 16 * 2**20
_SEAL = "warmlm:"

_Value = TypeVar("_Value")


class LruStore(Generic[_Value]):
    """A thread-safe map with limits on its entries and their bytes. The least recently used entries go first."""

    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, tuple[_Value, int]] = OrderedDict()
        self._bytes = 0

    def put(self, key: str, value: _Value, size: int) -> None:
        """Add an entry under a new key. One that could never fit is left out, so that it evicts nothing."""
        if size > self._max_bytes:
            return
        with self._lock:
            self._entries[key] = (value, size)
            self._bytes += size
            while len(self._entries) > self._max_entries or self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))

    def get(self, key: str) -> _Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def remove(self, key: str) -> None:
        with self._lock:
            if key in self._entries:
                self._remove(key)

    def _remove(self, key: str) -> None:
        _, size = self._entries.pop(key)
        self._bytes -= size


class CallMemory:
    """The tool calls that the models wrote, by id.

    Agents send a call back with defaults added and its keys in another order. Rendered that way it would miss the
    prefix cache, so the prompt is given the model's own version beside the client's.
    """

    def __init__(self) -> None:
        self._calls: LruStore[Call] = LruStore(MAX_CALLS, MAX_CALL_BYTES)

    def remember(self, call: Call, id_prefix: str) -> str:
        """Store a call, and return the id to give the client for it."""
        call_id = new_id(id_prefix)
        self._calls.put(call_id, call, len(arguments_text(call.arguments)))
        return call_id

    def recall(self, conversation: Conversation) -> Conversation:
        """Return the conversation with the model's own arguments attached to each call that is remembered."""
        messages = []
        for message in conversation.messages:
            if message.tool_calls:
                message = replace(message, tool_calls=tuple(map(self._recall_call, message.tool_calls)))
            messages.append(message)
        return replace(conversation, messages=tuple(messages))

    def _recall_call(self, call: ToolCall) -> ToolCall:
        written = self._calls.get(call.id)
        if written is None or written.name != call.name:
            return call
        return replace(call, written=written.arguments)


def arguments_text(arguments: JsonObject) -> str:
    """Write a call's arguments as the string of JSON that clients get."""
    return json.dumps(arguments, ensure_ascii=False)


def seal(reasoning: str) -> str:
    """Encode reasoning for an opaque field that clients send back. It is not encrypted, and it outlives a restart."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(field: str | None) -> str:
    """Return the reasoning that `seal` encoded, or nothing for a field that another server wrote."""
    if field and field.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(field.removeprefix(_SEAL)).decode()
    return ""
