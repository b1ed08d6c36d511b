"""Remembers what clients send back changed or not at all: past calls, stored replies and hidden reasoning."""

import base64
import json
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from functools import cache

from warmlm.api.pipeline.lazy_json import iter_json
from warmlm.api.pipeline.reply import new_id
from warmlm.chat.messages import Conversation, ToolCall
from warmlm.inference.events import Call
from warmlm.json_types import Json

_SEAL = "warmlm:"
_ENTRY_BYTES = 300  # what Python takes for an entry's key and its place in the map

Record = tuple[bytes, ...]  # JSON values, each serialised


class RecordStore:
    """Holds stored responses, threads and tool calls within one limit. The least recently used are dropped first.

    Records are kept serialised, since parsed JSON takes up to twenty times the memory. Any thread may use the store.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._records: OrderedDict[tuple[str, str], Record] = OrderedDict()
        self._bytes = 0

    def put(self, kind: str, name: str, *values: Json) -> None:
        """Add a record under a new name. One that could never fit is left out, so that it evicts nothing."""
        record = self._serialised(values)
        if record is None or _size_of(record) > self.max_bytes:
            return
        with self._lock:
            self._records[kind, name] = record
            self._bytes += _size_of(record)
            while self._bytes > self.max_bytes:
                _, oldest = self._records.popitem(last=False)
                self._bytes -= _size_of(oldest)

    def get(self, kind: str, name: str) -> Record | None:
        with self._lock:
            if (kind, name) not in self._records:
                return None
            self._records.move_to_end((kind, name))
            return self._records[kind, name]

    def remove(self, kind: str, name: str) -> None:
        with self._lock:
            if (kind, name) in self._records:
                self._bytes -= _size_of(self._records.pop((kind, name)))

    def _serialised(self, values: tuple[Json, ...]) -> Record | None:
        """Serialise the values, or return None as soon as one is past the limit."""
        record = []
        for value in values:
            data = bytearray()
            for piece in iter_json(value):
                data += piece
                if len(data) > self.max_bytes:
                    return None
            record.append(bytes(data))
        return tuple(record)


def _size_of(record: Record) -> int:
    return _ENTRY_BYTES + sys.getsizeof(record) + sum(map(sys.getsizeof, record))


def remember_call(store: RecordStore, id_prefix: str, call: Call) -> str:
    """Store a call that a model wrote, and return the id to give the client for it."""
    call_id = new_id(id_prefix)
    store.put("call", call_id, [call.name, call.arguments])
    return call_id


def recall_calls(store: RecordStore, conversation: Conversation) -> Conversation:
    """Attach the model's own arguments to each call that is remembered.

    Agents send a call back with defaults added and its keys in another order. Rendered that way it would miss the
    prefix cache, so the prompt is given the model's own version beside the client's.
    """

    @cache  # A request may repeat one id thousands of times.
    def written(call_id: str) -> Json:
        record = store.get("call", call_id)
        return json.loads(record[0]) if record else (None, None)

    def recalled(call: ToolCall) -> ToolCall:
        name, arguments = written(call.id)
        return replace(call, written=arguments) if name == call.name else call

    messages = [replace(each, tool_calls=tuple(map(recalled, each.tool_calls))) for each in conversation.messages]
    return replace(conversation, messages=tuple(messages))


def seal(reasoning: str) -> str:
    """Encode reasoning for an opaque field that clients send back. It is not encrypted, and it outlives a restart."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(field: str | None) -> str:
    """Return the reasoning that `seal` encoded, or nothing for a field that another server wrote."""
    if field and field.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(field.removeprefix(_SEAL)).decode()
    return ""
