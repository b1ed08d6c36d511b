"""Reads a value as models write it: JSON, Python's literals, or JSON with a token for a quote.

It repairs what has only one reading, such as a trailing comma, a bare key or a missing last bracket.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal

from warmlm.chat.formats.cursor import Cursor, Mismatch
from warmlm.chat.vocabulary import well_formed
from warmlm.json_types import Json

MAX_DEPTH = 64  # of objects and arrays inside each other
_MAX_DIGITS = 4000  # Python refuses to convert an integer that is much longer.

_WORD = re.compile(r"[\w.+-]+")
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)")
_NUMBER = re.compile(_INTEGER.pattern + r"(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,4})?")
_BARE_KEY = re.compile(r"""[^,{}\[\]<"'\n]+""")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_STRING_BODIES = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "\"'"}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\.", re.DOTALL)
_CONTROL_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}


def parse_literal(text: str) -> Json:
    """Reads a text that is one value and nothing else, perhaps in a code fence. Raises `Mismatch` for any other."""
    cursor = Cursor(text, final=True)
    fenced = cursor.accept("```json") or cursor.accept("```")
    value = LiteralReader(cursor).value()
    if fenced:
        cursor.accept("```")
    if not cursor.at_end():
        raise Mismatch
    return value


class LiteralReader:
    """Reads values at a cursor. A number with a fraction is a `Decimal`, which still knows that it was `3.10`."""

    def __init__(self, cursor: Cursor, quote: str = "", closers: Sequence[str] = ()) -> None:
        """`quote` is the format's token around strings. One of the `closers` closes all brackets that are open."""
        self._cursor = cursor
        self._quote = quote
        self._closers = closers

    def value(self, depth: int = 0) -> Json:
        if depth > MAX_DEPTH:
            raise Mismatch
        string = self._string()
        if string is not None:
            return string
        if self._cursor.accept("{"):
            return {self._key(): self.value(depth + 1) for _ in self.members("}")}
        for opening, closing in ("[]", "()"):
            if self._cursor.accept(opening):
                return [self.value(depth + 1) for _ in self.members(closing)]
        return _scalar(self._cursor.take(_WORD))

    def members(self, closing: str) -> Iterator[None]:
        """Yields once for each member of a list that is separated by commas, and moves past its closing bracket."""
        cursor = self._cursor
        while not cursor.accept(closing):
            yield
            if cursor.accept(",") or cursor.sees(closing):
                continue
            if cursor.at_end() or cursor.sees(*self._closers):
                return
            raise Mismatch

    def _key(self) -> str:
        cursor = self._cursor
        key = self._string()
        if key is not None:
            cursor.expect(":")
            return key
        # A bare key may hold colons, and a bare value never does.
        key, colon, value = cursor.take(_BARE_KEY).rpartition(":")
        if not colon:
            raise Mismatch
        cursor.position -= len(value)
        return key.strip()

    def _string(self) -> str | None:
        cursor = self._cursor
        if self._quote and cursor.accept(self._quote):
            return self._token_quoted()
        quote = cursor.next_character()
        if quote not in _STRING_BODIES:
            return None
        cursor.expect(quote)
        return unescape(self.string_body(quote))

    def _token_quoted(self) -> str:
        """Nothing is escaped in such a string, so the token closes it only where a string can end."""
        cursor = self._cursor
        parts = [cursor.take_until(self._quote)]
        while not (cursor.at_end() or cursor.sees(",", ":", "}", "]", *self._closers)):
            parts.append(cursor.take_until(self._quote))
        return self._quote.join(parts)

    def string_body(self, quote: str) -> str:
        """Moves past the next quote that is not escaped, and returns the text before it."""
        cursor = self._cursor
        body = _STRING_BODIES[quote].match(cursor.text, cursor.position)
        assert body is not None
        if not cursor.text.startswith(quote, body.end()):
            # An unclosed string may have been cut short anywhere, so it is never repaired.
            cursor.need_more()
            raise Mismatch
        cursor.position = body.end() + 1
        return body[0]


def unescape(body: str) -> str:
    """Replaces JSON's and Python's escapes. An unknown one, as in a regular expression, keeps its backslash."""
    with suppress(ValueError):
        return well_formed(json.loads(f'"{body}"', strict=False))
    return well_formed(_ESCAPE.sub(_unescaped, body))


def _unescaped(found: re.Match[str]) -> str:
    escape = found[0]
    letter = escape[1]
    if len(escape) > 2:
        return chr(int(escape[2:], 16)) if letter == "x" else str(json.loads(f'"{escape}"'))
    return letter if letter in "\"'\\/" else _CONTROL_ESCAPES.get(letter, escape)


def _scalar(word: str) -> bool | int | Decimal | None:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if len(word) > _MAX_DIGITS:
        raise Mismatch
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return Decimal(word)
    raise Mismatch
