"""Splits a reply that is a series of messages, as gpt-oss writes: a header, a body and an end marker for each."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from warmlm.chat.formats.cursor import Cursor, Incomplete, Mismatch
from warmlm.chat.formats.description import Channels, ReasoningFormat
from warmlm.chat.formats.literals import LiteralReader
from warmlm.chat.formats.reading import CallReader
from warmlm.chat.markers import first_marker
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import Part, ReplyFormat, Thought

_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_NOT_TOOLS = ("assistant", "user", "self", "commentary", "all")
_HEADER_STARTS = ("<|", "to=")


class ChannelSplitter:
    """Releases reasoning and content as they come, and holds a call back until its message ends."""

    def __init__(self, form: ReplyFormat, reasoning: ReasoningFormat, channels: Channels) -> None:
        self._form = form
        self._channels = channels
        self._ends = (reasoning.end, *reasoning.ignored)
        self._place: Literal["header", "thinking", "content", "call"]
        self._place = "header" if form.begins_in == "start" else form.begins_in
        self._recipient = ""
        self._held = ""
        self._body = ""  # of the call so far
        self._drops_space = False
        self._has_content = False
        self._needs_gap = False  # whether the next content follows that of an earlier message
        self._is_first_header = True

    @property
    def thinking(self) -> bool:
        return self._place == "thinking"

    @property
    def in_call(self) -> bool:
        return self._place == "call"

    def feed(self, text: str) -> Iterator[Part]:
        self._held += text
        yield from self._advance(final=False)

    def finish(self, *, cut_off: bool) -> Iterator[Part]:
        yield from self._advance(final=True)
        if self._place == "call" and not cut_off:
            yield from self._close_call(final=True)
        elif self._place == "header" and not cut_off:
            # The model wrote no header after all.
            text = self._held.removeprefix(self._channels.next_message)
            if text.strip() and not text.lstrip().startswith(_HEADER_STARTS):
                yield self._as_content(text)

    def _advance(self, *, final: bool) -> Iterator[Part]:
        while self._held:
            if self._place == "header":
                if not self._read_header():
                    return
                continue
            if self._drops_space:
                self._drops_space = False
                self._held = self._held.removeprefix(" ")
            in_json = self._place == "content" and self._form.json_content
            place, marker = first_marker(self._held, () if in_json else self._ends, final=final)
            yield from self._release(self._held[:place])
            self._held = self._held[place + len(marker or "") :]
            if marker is None:
                return
            try:
                if self._place == "call":
                    yield from self._close_call(final=self._has_closed_body(), marker=marker)
            except Incomplete:
                self._body += marker  # It is inside a string.
            else:
                self._place = "header"

    def _has_closed_body(self) -> bool:
        body_format = self._channels.call_body
        return body_format is not None and self._body.rstrip().endswith(body_format.end)

    def _read_header(self) -> bool:
        """Moves past a header, and returns False if it is not whole yet."""
        opening = self._held.lstrip()
        may_be_header = any(start.startswith(opening[: len(start)]) for start in _HEADER_STARTS)
        if self._is_first_header and not may_be_header:
            self._is_first_header = False
            self._place = "content"
            return True
        header, found, body = self._held.partition(self._channels.header_end)
        if not found:
            return False
        self._held = body
        self._is_first_header = False
        # A tokenizer that puts a space after each control token shows it in the header too.
        self._drops_space = "<|channel|> " in header
        self._needs_gap = self._has_content
        recipients = _RECIPIENT.findall(header)
        tools = [name for prefix, name in recipients if prefix or name not in _NOT_TOOLS]
        if tools:
            self._place = "call"
            self._recipient = tools[-1]
        elif _CHANNEL.findall(header)[-1:] == ["analysis"] or ("", "self") in recipients:
            self._place = "thinking"
        else:
            self._place = "content"
        return True

    def _release(self, text: str) -> Iterator[Part]:
        if self._place == "call":
            self._body += text
        elif text and self._place == "thinking":
            yield Thought(text)
        elif text:
            yield self._as_content(text)

    def _as_content(self, text: str) -> str:
        gap = "\n\n" if self._needs_gap else ""
        self._needs_gap = False
        self._has_content = True
        return gap + text

    def _close_call(self, *, final: bool, marker: str = "") -> Iterator[Part]:
        """Yields the message's calls, or its text. Raises `Incomplete` if `marker` is part of an argument."""
        parts: list[Part] = []
        with suppress(Mismatch):
            parts += self._read_calls(Cursor(self._body + marker, final=final), marker)
        if not parts and self._body:
            parts.append(self._as_content(self._body))
        self._body = ""
        yield from parts

    def _read_calls(self, cursor: Cursor, marker: str) -> list[ToolCall]:
        form = self._form
        if form.calls is None:
            raise Mismatch
        if self._channels.call_body and not cursor.sees("{"):
            calls = CallReader(self._channels.call_body, form.tools).block(cursor)
        else:
            is_empty = not self._body.strip()
            arguments = {} if is_empty else LiteralReader(cursor, closers=[marker]).value()
            calls = [CallReader(form.calls, form.tools).call_with(self._recipient, arguments)]
        if not (cursor.sees(marker) or cursor.at_end()):
            raise Mismatch
        return calls
