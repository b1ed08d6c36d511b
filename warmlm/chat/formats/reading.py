"""Reads a block of tool calls, in any format that can be described."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from warmlm.chat.formats.arguments import read_arguments
from warmlm.chat.formats.cursor import Cursor, Mismatch
from warmlm.chat.formats.description import CallFormat, TaggedArguments, lead_of, pieces
from warmlm.chat.formats.literals import LiteralReader, parse_literal
from warmlm.chat.formats.values import Expected
from warmlm.chat.messages import Tool, ToolCall
from warmlm.json_types import Json

_NAME = re.compile(r"[\w.:/-]+")
_NAME_KEYS = ("name", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_ENVELOPE_KEYS = (*_NAME_KEYS, *_ARGUMENTS_KEYS, "id", "tool_call_id", "type", "function")
_STRAYS = ("```", "}", "]")  # extra closers, which models often write after a call


class CallReader:
    """Reads calls to a conversation's tools. Each method raises `Mismatch` or `Incomplete` if it can't."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self._format = form
        self._tools = {tool.name: tool for tool in tools}
        self._expected_by_tool: dict[str, Expected] = {}  # An unfinished call is read again for each token.
        self._patterns = [each for each in dict.fromkeys([form.call, *form.variants]) if not each.startswith("{")]

    def block(self, cursor: Cursor) -> list[ToolCall]:
        """Reads a block that begins with the format's marker, or whose first call does."""
        cursor.accept(self._format.start)
        if not cursor.accept("```json"):
            cursor.accept("```")
        listed = (self._format.listed or cursor.sees("[{")) and cursor.accept("[")
        calls = [self._call(cursor)]
        while self._another_follows(cursor, listed):
            start = cursor.position
            try:
                calls.append(self._call(cursor))
            except Mismatch:
                cursor.position = start  # The rest is returned as text.
                break
        return calls

    def bare(self, cursor: Cursor) -> list[ToolCall]:
        """Reads calls in JSON that have no marker. Only the name of a real tool shows that one was meant."""
        listed = cursor.accept("[")
        # Other JSON is known by its first key, so that it is not held back.
        if not cursor.sees(*(f'{{"{key}"' for key in _ENVELOPE_KEYS)):
            raise Mismatch
        calls = []
        while cursor.sees("{"):
            calls.append(self._envelope(cursor))
            if calls[-1].name not in self._tools:
                raise Mismatch
            if not cursor.accept(","):
                cursor.accept(";")
        if listed:
            cursor.accept("]")
        return calls

    def call_with(self, name: str, arguments: Json) -> ToolCall:
        """Makes a call from arguments that were read as JSON. They may be a string of JSON themselves."""
        if isinstance(arguments, str):
            arguments = parse_literal(arguments) if arguments.strip() else {}
        if not isinstance(arguments, dict):
            raise Mismatch
        return ToolCall("", name, self._expected(name).coerce(arguments))

    def _expected(self, name: str) -> Expected:
        if name not in self._tools:
            return Expected.of_arguments({})
        if name not in self._expected_by_tool:
            self._expected_by_tool[name] = Expected.of_arguments(self._tools[name].parameters)
        return self._expected_by_tool[name]

    def _another_follows(self, cursor: Cursor, listed: bool) -> bool:
        """Moves to the block's next call, or past the block's end."""
        form = self._format
        if not (form.end or listed or form.separator is not None):
            return False
        while not (form.end and cursor.accept(form.end)):
            if cursor.sees("{", form.inner_start):
                return True
            if cursor.accept(","):
                if not cursor.sees("]"):
                    return True
            elif not form.end:
                cursor.accept("]")
                return False
            elif cursor.sees(form.start) or not any(cursor.accept(stray) for stray in _STRAYS):
                return False
        return False

    def _call(self, cursor: Cursor) -> ToolCall:
        # Any model may fall back on the JSON that most formats use.
        if cursor.sees("{"):
            return self._envelope(cursor)
        start = cursor.position
        if self._format.inner_start and cursor.accept(self._format.inner_start) and cursor.sees("{"):
            call = self._envelope(cursor)
            cursor.accept(self._format.call.partition("$arguments")[2])
            return call
        cursor.position = start
        for pattern in self._patterns:
            with suppress(Mismatch):
                return self._patterned(cursor, pattern)
            cursor.position = start
        raise Mismatch

    def _patterned(self, cursor: Cursor, pattern: str) -> ToolCall:
        form = self._format
        head, _, tail = pattern.partition("$arguments")
        name = _read_name(cursor, head)
        closers = [tail, form.end]
        if isinstance(form.arguments, TaggedArguments):
            closers += [lead_of(pattern), form.start]
        arguments = read_arguments(cursor, form, self._expected(name), closers)
        if not isinstance(arguments, dict):
            raise Mismatch
        if not cursor.accept(tail):
            # A code fence may be missing from the tail, or the whole tail.
            cursor.accept(tail.replace("```", ""))
        return ToolCall("", name, arguments)

    def _envelope(self, cursor: Cursor) -> ToolCall:
        """Reads a JSON object that holds both the name and the arguments."""
        envelope = LiteralReader(cursor, closers=[self._format.end, self._format.start]).value()
        if isinstance(envelope.get("function"), dict):
            envelope = envelope["function"]
        others = {key: value for key, value in envelope.items() if key not in _ENVELOPE_KEYS}
        name = _first_of(envelope, _NAME_KEYS)
        if name is None and len(envelope) == len(others) == 1:
            return self.call_with(*others.popitem())
        if not (isinstance(name, str) and name):
            raise Mismatch
        arguments = _first_of(envelope, _ARGUMENTS_KEYS)
        if arguments is not None:
            return self.call_with(name, arguments)
        # The arguments may stand beside the name, but only the tool's own can be told from other fields.
        declared = self._tools[name].parameters.get("properties") if name in self._tools else None
        if others and not (isinstance(declared, Mapping) and others.keys() <= declared.keys()):
            raise Mismatch
        beside = {key: value for key, value in envelope.items() if key not in _NAME_KEYS}
        return self.call_with(name, {key: beside[key] for key in beside if others and key in (declared or ())})


def _first_of(envelope: dict[str, Json], keys: Sequence[str]) -> Json:
    return next((envelope[key] for key in keys if key in envelope), None)


def _read_name(cursor: Cursor, head: str) -> str:
    """Reads the part of a call before its arguments."""
    name = ""
    parts = pieces(head)
    for piece, following in zip(parts, (*parts[1:], ""), strict=True):
        if not piece.startswith("$"):
            cursor.expect(piece)
            continue
        word = cursor.take(_NAME)
        if _NAME.fullmatch(following):  # A name may hold the sign that ends it, as in `a:b:0`.
            word, sign, rest = word.rpartition(following)
            cursor.position -= len(sign + rest)
        if piece == "$name":
            name = word
    if not name:
        raise Mismatch
    return name
