"""Reads the arguments of one call, in each of the syntaxes that a format can have."""

import re
from collections.abc import Sequence

from warmlm.chat.formats.cursor import Cursor, Mismatch
from warmlm.chat.formats.description import (
    CallFormat,
    KeywordArguments,
    ObjectArguments,
    TaggedArguments,
    fill,
    lead_of,
    pieces,
)
from warmlm.chat.formats.literals import MAX_DEPTH, LiteralReader, unescape
from warmlm.chat.formats.values import NOT_A_STRING, Expected
from warmlm.json_types import Json

_KEYWORD = re.compile(r"""[^=,()"'\n]+""")
_TAG_TEXT = re.compile(r'[^<>"\n]+')
_NEXT_KEYWORD = re.compile(r"[\w.:/$@-]+")


def read_arguments(cursor: Cursor, form: CallFormat, expected: Expected, closers: Sequence[str]) -> Json:
    """Reads arguments up to one of the `closers`, which are the markers that may follow them."""
    syntax = form.arguments
    if isinstance(syntax, ObjectArguments):
        if cursor.sees(*closers) and not cursor.sees("{"):
            return {}
        return expected.coerce(LiteralReader(cursor, syntax.quote, closers).value())
    # Models slip into JSON, and a grammar asks for it where a schema does not list its properties.
    if cursor.sees("{"):
        return expected.coerce(LiteralReader(cursor, closers=closers).value())
    if isinstance(syntax, KeywordArguments):
        return expected.coerce(_read_keywords(cursor))
    return _TagReader(cursor, syntax, closers).arguments(expected)


def _read_keywords(cursor: Cursor) -> dict[str, Json]:
    arguments = {}
    while not (cursor.sees(")") or cursor.at_end()):
        key = cursor.take(_KEYWORD).strip()
        cursor.expect("=")
        arguments[key] = _keyword_value(cursor)
        if not (cursor.accept(",") or cursor.sees(")") or cursor.at_end()):
            raise Mismatch
    return arguments


def _keyword_value(cursor: Cursor) -> Json:
    """Templates of this kind do not escape quotes, so a quote closes a string only where an argument can end."""
    reader = LiteralReader(cursor)
    quote = cursor.next_character()
    if quote not in ("'", '"'):
        return reader.value()
    cursor.expect(quote)
    parts = [reader.string_body(quote)]
    while not _argument_ends(cursor):
        parts.append(reader.string_body(quote))
    return unescape(quote.join(parts))


def _argument_ends(cursor: Cursor) -> bool:
    """Says whether another keyword, another call or the end of the calls comes next. It does not move."""
    start = cursor.position
    try:
        if cursor.accept(",)") or cursor.accept(")"):
            if cursor.at_end() or cursor.sees("]", "<|"):
                return True
            follows = "("
        else:
            follows = "="
        cursor.expect(",")
        cursor.take(_NEXT_KEYWORD)
        return cursor.sees(follows)
    except Mismatch:
        return False
    finally:
        cursor.position = start


class _TagReader:
    """Reads arguments that each have markup of their own."""

    def __init__(self, cursor: Cursor, syntax: TaggedArguments, closers: Sequence[str]) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._closers = closers
        self._head, _, self._tail = syntax.pattern.partition("$value")
        self._opener = lead_of(syntax.pattern)
        # Blank space that the pattern puts right beside a value is no part of it.
        self._padding_before = self._head[len(self._head.rstrip()) :]
        self._padding_after = self._tail[: len(self._tail) - len(self._tail.lstrip())]

    def arguments(self, expected: Expected) -> dict[str, Json]:
        cursor = self._cursor
        arguments = {}
        while not (cursor.at_end() or cursor.sees(*self._closers)):
            key, value = self._member(expected, self._closers, depth=0)
            arguments[key] = value
        self._recover_swallowed(arguments, expected)
        return arguments

    def _member(self, parent: Expected, followers: Sequence[str], depth: int) -> tuple[str, Json]:
        fields = self._read_head()
        key = fields["$key"]
        is_item = depth > 0 and key == self._syntax.item and "array" in (parent.types or ["array"])
        expected = parent.item if is_item else parent.member(key)
        closer = fill(self._tail, key=key).strip()
        if self._syntax.item and expected.types != {"string"} and self._cursor.sees(self._opener):
            return key, self._nested(expected, closer, depth + 1)
        text = self._text(closer, followers)
        if "$type" not in fields:
            return key, expected.from_text(text)
        if fields["$type"] == self._syntax.types["string"]:
            return key, expected.coerce(text)
        return key, expected.coerce(NOT_A_STRING.from_text(text))

    def _read_head(self) -> dict[str, str]:
        fields = {}
        for piece in pieces(self._head):
            if piece.startswith("$"):
                fields[piece] = self._cursor.take(_TAG_TEXT).strip()
            else:
                self._cursor.expect(piece)
        return fields

    def _nested(self, expected: Expected, closer: str, depth: int) -> Json:
        if depth > MAX_DEPTH:
            raise Mismatch
        members = []
        while not self._cursor.accept(closer):
            members.append(self._member(expected, [closer], depth))
        if not members:
            return _empty_value(expected)
        all_items = all(key == self._syntax.item for key, _ in members)
        if all_items and "array" in (expected.types or ["array"]):
            return [value for _, value in members]
        return dict(members)

    def _text(self, closer: str, followers: Sequence[str]) -> str:
        cursor = self._cursor
        verbatim = self._syntax.verbatim
        if verbatim and cursor.accept_exactly(verbatim[0]):
            return cursor.take_until(verbatim[1] + closer)
        start = cursor.position
        end = self._value_end(closer, followers)
        text = cursor.text[start:end].removeprefix(self._padding_before)
        return text.removesuffix(self._padding_after)

    def _value_end(self, closer: str, followers: Sequence[str]) -> int:
        """Finds the closer that ends a value, and moves past it.

        A value may hold the format's own markup. So a closer counts only if the call can go on from it, and one that
        pairs with an opener inside the value is passed over, unless no later one will do.
        """
        cursor = self._cursor
        start = cursor.position
        unpaired = 0
        fallback = None
        while (place := cursor.find(closer)) >= 0:
            unpaired += cursor.text.count(self._opener, cursor.position, place)
            cursor.position = place + len(closer)
            if cursor.at_end() or cursor.sees(self._opener, *followers):
                if not unpaired:
                    return place
                fallback = place if fallback is None else fallback
            unpaired = max(0, unpaired - 1)
        if fallback is not None:
            cursor.position = fallback + len(closer)
            return fallback
        # The model left the last closer out, if the call ends without one.
        places = [cursor.text.find(follower.strip(), start) for follower in followers if follower.strip()]
        if cursor.position != start or max(places, default=-1) < 0:
            raise Mismatch
        cursor.position = min(place for place in places if place >= 0)
        return cursor.position

    def _recover_swallowed(self, arguments: dict[str, Json], expected: Expected) -> None:
        """Splits a value that lacks its closer, and so took in a required argument that begins on a later line."""
        for missing in [key for key in expected.required if key not in arguments]:
            head = "\n" + fill(self._head, key=missing, type=self._syntax.types.get("string", ""))
            for key, value in list(arguments.items()):
                if isinstance(value, str) and head in value:
                    own, _, swallowed = value.partition(head)
                    arguments[key] = expected.member(key).from_text(own)
                    arguments[missing] = expected.member(missing).from_text(swallowed)
                    break


def _empty_value(expected: Expected) -> Json:
    """Nested markup writes all empty values alike."""
    empty_values: tuple[Json, ...] = ([], {}, None)
    for value in empty_values:
        if expected.allows(value):
            return value
    return ""
