"""Splits a reply in which markers open and close the reasoning and the tool calls."""

from collections.abc import Iterator

from warmlm.chat.formats.cursor import Cursor, Incomplete, Mismatch
from warmlm.chat.markers import Trimmer, first_marker
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import Part, Place, ReplyFormat, Thought
from warmlm.chat.splitters.code import FENCE, CodeTracker
from warmlm.chat.splitters.finder import BARE_STARTS, CallFinder

# Text that is held back is read again for each token only while it is short. After that it has to grow by a fraction,
# or bring a closing marker, so that the work for a long call stays linear.
_SHORT_CALL = 256
_GROWTH = 16


class MarkedSplitter:
    """Releases text as soon as it can't be markup, and holds a call back until it is whole.

    Text that opens like a call and turns out not to be one is released as it was written.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._finder = CallFinder(form, form.calls) if form.calls else None
        self._code = CodeTracker()
        self._place: Place = form.begins_in
        self._held = form.opened_with
        self._retry_length = 0
        self._at_first_character = True
        self._thoughts = Trimmer(at_start=True)
        self._content = Trimmer(at_start=False)
        self.in_call = False

    @property
    def thinking(self) -> bool:
        return self._place == "thinking"

    def feed(self, text: str) -> Iterator[Part]:
        if text and self._at_first_character:
            self._at_first_character = False
            text = text.removeprefix(" ") if self._form.drops_first_space else text
        self._held += text
        if self._is_worth_reading(text):
            yield from self._advance(final=False)

    def finish(self, *, cut_off: bool) -> Iterator[Part]:
        yield from self._advance(final=not cut_off)
        # Only a reply that was cut off has anything left.
        if self._place != "thinking" and self._is_unfinished_call():
            return
        yield from self._release(self._held)
        blank = self._content.flush()
        if blank:
            yield blank

    def _is_worth_reading(self, new_text: str) -> bool:
        if not (self.in_call and self._form.calls) or len(self._held) >= self._retry_length:
            return True
        end = self._form.end_of_thinking if self.thinking else self._form.calls.end
        return bool(end) and end in self._held[-len(new_text) - len(end) + 1 :]

    def _is_unfinished_call(self) -> bool:
        """Says whether the text that is held has gone too far into a call, or into its marker, to be content."""
        if self._held.startswith(FENCE) or self._code.inside:
            return False
        if self._held.startswith(BARE_STARTS) and BARE_STARTS[0] in self._call_starts():
            return not self._form.json_content and len(self._held.lstrip("[{ \n")) > 1
        begun = [start for start in self._finder.own_starts if start.startswith(self._held)] if self._finder else []
        return self.in_call or (len(self._held) > 1 and bool(begun))

    def _advance(self, *, final: bool) -> Iterator[Part]:
        """Releases what is decided. `final` says that the model ended the reply with the text that is held."""
        self.in_call = False
        while self._held:
            place, marker = first_marker(self._held, self._markers(), final=final)
            before = self._held[:place]
            if before.strip() and self._has_no_text():
                # The first text changes which markers count.
                first_end = len(before) - len(before.lstrip()) + 1
                yield from self._release(self._take(first_end))
                continue
            yield from self._release(self._take(place))
            if marker is None:
                return
            try:
                yield from self._at_marker(marker, final)
            except Incomplete:
                self.in_call = True
                length = len(self._held)
                self._retry_length = 0 if length < _SHORT_CALL else length + length // _GROWTH
                return

    def _has_no_text(self) -> bool:
        return not (self._thoughts if self._place == "thinking" else self._content).has_text

    def _markers(self) -> tuple[str, ...]:
        """Returns the markers that mean something at this point of the reply."""
        form = self._form
        reasoning = form.reasoning
        if self._place == "thinking" and reasoning:
            # A model may repeat the marker that the prompt opened the reasoning with.
            repeated = "" if self._thoughts.has_text else reasoning.start
            return (reasoning.end, repeated, *reasoning.answer_starts, *self._call_starts())
        if self._content.has_text and form.json_content:
            return ()
        markers = (*form.ignored, *self._call_starts())
        if reasoning and reasoning.anywhere:
            markers += (reasoning.start,)
        if self._content.has_text:
            return markers
        if reasoning and not form.json_content:
            markers += (reasoning.end,)  # Some models close reasoning that they never opened.
        if reasoning and self._place == "start":
            markers += (reasoning.start,)
        return markers

    def _call_starts(self) -> tuple[str, ...]:
        if not self._finder:
            return ()
        return self._finder.own_starts if self.thinking else self._finder.starts(is_first=not self._content.has_text)

    def _at_marker(self, marker: str, final: bool) -> Iterator[Part]:
        reasoning = self._form.reasoning
        if marker in self._call_starts():
            yield from self._calls_or_text(marker, final)
            return
        self._take(len(marker))
        is_after_content = self._place == "content" and self._content.has_text
        if reasoning and marker == reasoning.start:
            self._place = "thinking"
            self._thoughts.skip_blank_space()
            self._content.skip_blank_space()
        elif reasoning and marker in (reasoning.end, *reasoning.answer_starts) and not is_after_content:
            self._place = "content"
            self._content.skip_blank_space()

    def _calls_or_text(self, marker: str, final: bool) -> Iterator[Part]:
        cursor = Cursor(self._held, final=final)
        try:
            calls = self._read_calls(cursor)
        except Mismatch:
            yield from self._release(self._take(len(marker)))
            return
        self._take(cursor.position)
        self._place = "content"
        self._content.skip_blank_space()
        yield from calls

    def _read_calls(self, cursor: Cursor) -> list[ToolCall]:
        assert self._finder is not None
        if self.thinking:
            return self._finder.in_reasoning(cursor)
        if self._code.inside:
            return self._finder.in_code(cursor)
        return self._finder.in_prose(cursor, is_first=not self._content.has_text)

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken

    def _release(self, text: str) -> Iterator[Part]:
        if self._place == "thinking":
            thought = self._thoughts.feed(text)
            if thought:
                yield Thought(thought)
            return
        may_open_reasoning = self._place == "start" and self._form.reasoning is not None
        if text.strip():
            self._place = "content"
        if self._finder:
            self._code.feed(text)
        content = self._content.feed(text)
        if not (self._form.calls or (may_open_reasoning and self._place == "start")):
            content += self._content.flush()  # No marker can follow that would drop the blank space.
        if content:
            yield content
