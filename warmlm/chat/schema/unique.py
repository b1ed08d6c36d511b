"""Enforces `uniqueItems`, which no context-free grammar can, by reading the reply's JSON as it is written.

When an item of such an array is complete, its text becomes a dead end for the later items. So does each
beginning of it from which the grammar leads only to dead ends, such as `"r` once an enum's `"red"` is used.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from warmlm.chat.schema.document import Document
from warmlm.chat.schema.writer import UNIQUE
from warmlm.json_types import Json, JsonObject

# Says whether the grammar allows some bytes, from a point in the reply that it remembers.
Allows = Callable[[bytes], bool]

_MARKED_RULE = re.compile(re.escape(f'%json {{"{UNIQUE}": '))
_WATCHED_ITEM_BYTES = 2000  # checking a longer item for dead ends would stall the other replies
_QUOTE = ord('"')
_BACKSLASH = ord("\\")


def add_probes(grammar: str, probe_token: int) -> tuple[str, list[JsonObject]]:
    """Lets a token that no model can write stand in for each JSON value that has unique items.

    Trying that token, and then a schema's number, shows whether a value of that schema may begin at a point.
    """
    pieces = []
    schemas: list[JsonObject] = []
    end = 0
    for match in _MARKED_RULE.finditer(grammar):
        pieces.append(grammar[end : match.start()])
        schema, end = json.JSONDecoder().raw_decode(grammar, match.start() + len("%json "))
        pieces.append(f'(<[{probe_token}]> "{len(schemas)};" | {grammar[match.start() : end]})')
        schemas.append(schema)
    return "".join(pieces) + grammar[end:], schemas


@dataclass(frozen=True)
class _Part:
    """A subschema of a flat schema: a `$ref`, `{}` or `false`."""

    document: Document
    schema: Json

    def options(self) -> list[JsonObject]:
        definition = self.document.target_or_none(self.schema) if self.schema else None
        return definition.get("anyOf", [definition]) if definition else []

    def members(self, key: str | int) -> Iterator["_Part"]:
        for option in self.options():
            prefix = option.get("prefixItems")
            named = option.get("properties")
            patterns = option.get("patternProperties")
            if isinstance(key, int) and isinstance(prefix, list):
                yield _Part(self.document, prefix[key] if key < len(prefix) else option["items"])
            elif isinstance(key, str) and isinstance(named, Mapping) and isinstance(patterns, Mapping):
                schemas = [named[key]] if key in named else [*patterns.values(), option["additionalProperties"]]
                yield from (_Part(self.document, schema) for schema in schemas)


@dataclass
class _Container:
    """An array or an object that is still open."""

    parts: list[_Part]
    key: str | int  # of the member that is being written
    member_start: int  # in the reader's text
    allows_item: Allows | None = None  # set if the items must be unique
    items: list[object] = field(default_factory=list)
    dead_ends: frozenset[bytes] = frozenset()


class UniqueItems:
    """Reads one JSON value, a byte at a time, and says what must not come next."""

    def __init__(self, schemas: list[JsonObject]) -> None:
        self._roots = [_Part(Document(schema), schema) for schema in schemas]
        self._text = bytearray()
        self._open: list[_Container] = []
        self._in_string = False
        self._escaped = False
        self.has_duplicate = False  # whether an item was repeated in another form, such as 1.0 after 1

    @property
    def is_complete(self) -> bool:
        return not self._open

    def copy(self) -> "UniqueItems":
        twin = UniqueItems([])
        vars(twin).update(vars(self))
        twin._text = self._text.copy()
        twin._open = [replace(container, items=container.items.copy()) for container in self._open]
        return twin

    def read(self, byte: int, remember: Callable[[], Allows]) -> None:
        """Reads the next byte. `remember` gives the grammar as it stands after that byte."""
        self._text.append(byte)
        if self._in_string:
            self._in_string = self._escaped or byte != _QUOTE
            self._escaped = not self._escaped and byte == _BACKSLASH
        elif byte == _QUOTE:
            self._in_string = True
        elif byte in b"[{":
            self._begin(byte == ord("["), remember)
        elif byte == ord(":"):
            self._open[-1].key = json.loads(self._text[self._open[-1].member_start : -1])
        elif byte in b",]}":
            self._end_member(self._open[-1], is_last=byte != ord(","))

    def forbidden(self) -> Iterator[bytes]:
        """Gives texts that the reply must not go on with."""
        for container in self._open:
            if container.allows_item is None:
                continue
            written = bytes(self._text[container.member_start :])
            item = written.lstrip()
            leads = [b""] if written else [b"", b" "]
            for dead_end in container.dead_ends:
                if dead_end.startswith(item):
                    yield from (lead + dead_end[len(item) :] for lead in leads)
            if item and self._is_last_possible(container, item):
                yield b","

    def _is_last_possible(self, container: _Container, item: bytes) -> bool:
        is_innermost = container is self._open[-1] and not self._in_string
        return is_innermost and b"" in _with_item(container, item)

    def _begin(self, is_array: bool, remember: Callable[[], Allows]) -> None:
        parts = self._roots
        if self._open:
            outer = self._open[-1]
            parts = list({id(each.schema): each for part in outer.parts for each in part.members(outer.key)}.values())
        container = _Container(parts, 0 if is_array else "", len(self._text))
        if is_array and any(option.get(UNIQUE) for part in parts for option in part.options()):
            container.allows_item = remember()
        self._open.append(container)

    def _end_member(self, container: _Container, *, is_last: bool) -> None:
        item = bytes(self._text[container.member_start : -1]).lstrip()
        if container.allows_item is not None and item:
            value = json.loads(item)
            self.has_duplicate |= any(_same(value, earlier) for earlier in container.items)
            container.items.append(value)
            container.dead_ends = _with_item(container, item)
        container.member_start = len(self._text)
        if isinstance(container.key, int):
            container.key += 1
        if is_last:
            self._open.pop()


def _with_item(container: _Container, item: bytes) -> frozenset[bytes]:
    """Returns the array's dead ends once this item is used."""
    assert container.allows_item is not None
    dead_ends = {*container.dead_ends, item + b",", item + b"]"}
    if len(item) > _WATCHED_ITEM_BYTES:
        return frozenset(dead_ends | {item})
    for length in range(len(item), -1, -1):
        start = item[:length]
        exits = (start + bytes([byte]) for byte in range(ord(" "), 256) if length or byte != ord("]"))
        if any(text not in dead_ends and container.allows_item(text) for text in exits):
            break
        dead_ends.add(start)
    return frozenset(dead_ends)


def _same(first: object, second: object) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)
