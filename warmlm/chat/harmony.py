"""Splits gpt-oss's replies, which are messages on channels: a header, <|message|>, a body, <|end|>."""

import json
import re
from collections.abc import Iterator

from warmlm.chat.arguments import ends_inside_string
from warmlm.chat.call_formats import HARMONY
from warmlm.chat.markers import MarkerScanner
from warmlm.chat.reply import Part, ReplyFormat, Thought

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonySplitter:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._channel: str | None = "final" if form.begins_in == "content" else None  # None in a header
        self._header_end, self._body_end = MarkerScanner(["<|message|>"]), MarkerScanner(["<|end|>"])
        self._recipient, self._held = "", ""
        self.in_call = False

    @property
    def thinking(self) -> bool:
        return self._channel == "analysis" and not self._recipient

    def feed(self, text: str) -> Iterator[Part]:
        while text:
            if self._channel == "final" and self._form.json_content and not self._recipient:
                yield text  # a marker in here is part of a string
                return
            scanner = self._body_end if self._channel else self._header_end
            piece, ended = scanner.feed(text)
            text = scanner.flush() if ended else ""
            if self._channel and not self._recipient:
                yield from self._body(piece)
            else:
                self._held += piece
            if ended and self._recipient and ends_inside_string(self._held):
                self._held += ended
            elif ended and self._channel:
                yield from self._close()
            elif ended:
                header, self._held = self._held, ""
                recipient = _RECIPIENT.search(header)
                self._recipient = recipient[1] if recipient else ""
                self._channel = next(
                    (name for name in ("analysis", "final") if f"<|channel|>{name}" in header), "commentary"
                )

    def finish(self, *, cut_off: bool) -> Iterator[Part]:
        if self._channel and not self._recipient:
            yield from self._body(self._body_end.flush())
        elif self._channel and not cut_off:
            self._held += self._body_end.flush()
            yield from self._close()
        elif not cut_off and "<|" not in (text := self._held + self._header_end.flush()) and text:
            yield text  # the model wrote no header at all

    def _body(self, text: str) -> Iterator[Part]:
        if text:
            yield Thought(text) if self._channel == "analysis" else text

    def _close(self) -> Iterator[Part]:
        if self._recipient:
            call = json.dumps({"name": self._recipient, "arguments": self._held or "{}"})
            calls = HARMONY.read(call, self._form.tools) if self._form.tools else []
            yield from calls or filter(None, [self._held])
        self._channel, self._recipient, self._held = None, "", ""
