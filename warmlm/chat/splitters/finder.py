"""Decides whether text that opens like a tool call is one.

A call in the model's own format, outside code, always counts. Trained models also borrow other families' markers,
leave the markers out, and put calls in code fences. Those count only if they name the request's tools, and where they
could be an example, only if the reply ends with them.
"""

import re
from contextlib import suppress

from warmlm.chat.formats.calls import BORROWED_FORMATS, PYTHON_LIST
from warmlm.chat.formats.cursor import Cursor, Mismatch
from warmlm.chat.formats.description import CallFormat
from warmlm.chat.formats.reading import CallReader
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import ReplyFormat
from warmlm.chat.schema import arguments_schema, fits
from warmlm.chat.splitters.code import FENCE

BARE_STARTS = ("{", "[")
_LANGUAGE = re.compile(r"[A-Za-z_]+")  # after a fence


class CallFinder:
    """Each method that reads raises `Mismatch` for text that is no call, and `Incomplete` if it can't tell yet."""

    def __init__(self, form: ReplyFormat, calls: CallFormat) -> None:
        self._form = form
        self._calls = calls
        self._tools = {tool.name: tool for tool in form.tools}
        self._own = CallReader(calls, form.tools)
        self._python = CallReader(PYTHON_LIST, form.tools)
        self._is_free = not form.only_calls  # If not, a grammar holds every call to the model's own format.
        self._borrowed = [(each.start, CallReader(each, form.tools)) for each in BORROWED_FORMATS if self._is_free]
        self.own_starts = (calls.start, calls.inner_start if self._is_free else "")
        self._marked_starts = tuple(dict.fromkeys([*self.own_starts, *(start for start, _ in self._borrowed)]))

    def starts(self, *, is_first: bool) -> tuple[str, ...]:
        """Returns the texts with which a call may begin in the content. `is_first` says that no content came before."""
        may_be_bare = is_first and (self._is_free or not self._calls.start)
        return (*self._marked_starts, FENCE if self._is_free else "", *(BARE_STARTS if may_be_bare else ()))

    def in_reasoning(self, cursor: Cursor) -> list[ToolCall]:
        """Reads calls inside reasoning. They are only a thought, unless the model never closes the reasoning."""
        calls = self._own_block(cursor)
        while cursor.sees(*self.own_starts):
            calls += self._own_block(cursor)
        if cursor.find(self._form.end_of_thinking) >= 0:
            raise Mismatch
        return calls

    def in_prose(self, cursor: Cursor, *, is_first: bool) -> list[ToolCall]:
        """Reads calls that begin outside code, with one of the `starts`."""
        if cursor.sees(FENCE):
            return self._to_the_end(cursor, is_first=is_first)
        if not cursor.sees(*self._marked_starts):
            calls = self._bare(cursor)
            if not (cursor.at_end() or cursor.sees(*self._marked_starts)):
                raise Mismatch
            return self._checked(calls) if self._calls.start else calls  # Llama's own format has no marker.
        calls = self._marked(cursor)
        if any(call.name not in self._tools for call in calls):
            # An agent can tell the model that it has no such tool, but a call with prose after it was an example.
            while not cursor.at_end():
                calls += self._marked(cursor)
        return calls

    def in_code(self, cursor: Cursor) -> list[ToolCall]:
        """Reads calls that follow other text in code. They are real only if the model forgot to close the code."""
        calls = []
        while not cursor.at_end():
            calls += self._marked(cursor)
        return self._checked(calls)

    def _to_the_end(self, cursor: Cursor, *, is_first: bool) -> list[ToolCall]:
        """Reads code fences that hold nothing but calls, and with which the reply ends."""
        calls = []
        while not cursor.at_end():
            cursor.expect(FENCE)
            if _LANGUAGE.match(cursor.next_character()) and not cursor.sees(*self._marked_starts):
                cursor.take(_LANGUAGE)
            if is_first and not cursor.sees(*self._marked_starts):
                calls += self._bare(cursor)
            else:
                calls += self._marked(cursor)
            while not (cursor.at_end() or cursor.accept(FENCE)):
                calls += self._marked(cursor)
        return self._checked(calls)

    def _marked(self, cursor: Cursor) -> list[ToolCall]:
        """Reads a block that begins with the model's own marker, or with a borrowed one."""
        position = cursor.position
        if cursor.sees(*self.own_starts):
            with suppress(Mismatch):
                return self._own_block(cursor)
        for start, reader in self._borrowed:
            cursor.position = position
            if cursor.sees(start):
                with suppress(Mismatch):
                    return self._checked(reader.block(cursor))
        raise Mismatch

    def _own_block(self, cursor: Cursor) -> list[ToolCall]:
        has_marker = cursor.sees(self._calls.start)
        calls = self._own.block(cursor)
        return calls if has_marker else self._checked(calls)

    def _bare(self, cursor: Cursor) -> list[ToolCall]:
        """Reads calls with no marker: JSON, or a Python list."""
        position = cursor.position
        with suppress(Mismatch):
            return self._own.bare(cursor)
        cursor.position = position
        if not cursor.sees(*(f"[{name}(" for name in self._tools)):
            raise Mismatch
        return self._checked(self._python.block(cursor))

    def _checked(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Checks calls that no grammar has guided. Only the name of a real tool shows that one was meant."""
        for call in calls:
            tool = self._tools.get(call.name)
            if tool is None or (tool.strict and not fits(call.arguments, arguments_schema(tool.parameters))):
                raise Mismatch
        return calls
