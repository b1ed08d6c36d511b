"""Splits generated text into reasoning, content and tool calls. No split of the text changes the result."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Literal

from warmlm.chat.arguments import ends_inside_string
from warmlm.chat.call_formats import CallFormat
from warmlm.chat.markers import MarkerScanner, Trimmer
from warmlm.chat.messages import Tool, ToolCall

_THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|channel>thought", "<channel|>"),
)
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


@dataclass(frozen=True)
class ReplyFormat:
    thinking: tuple[str, str] | None = None
    harmony: bool = False
    begins_in: Literal["start", "thinking", "content"] = "start"  # where the prompt leaves off
    stops: tuple[str, ...] = ()
    calls: CallFormat | None = None  # None when there are no tools
    tools: tuple[Tool, ...] = ()
    parallel_calls: bool = True
    bare_calls: bool = False  # whether a reply that is a JSON object may be a call
    json_content: bool = False  # then a marker inside the content is part of a string

    @property
    def markers(self) -> tuple[str, ...]:
        calls = (self.calls.start, self.calls.end, *self.calls.around) if self.calls else ()
        return (*(self.thinking or ()), *calls, *(HARMONY_MARKERS if self.harmony else ()))

    @property
    def end_of_thinking(self) -> str:
        if self.harmony:
            return "<|end|>"
        return self.thinking[1] if self.thinking else ""


@dataclass(frozen=True)
class Thought:
    text: str


Part = str | Thought | ToolCall


def thinking_markers(added_tokens: Container[str], template: str) -> tuple[str, str] | None:
    return next((pair for pair in _THINKING if pair[1] in added_tokens or pair[1] in template), None)


class ReplySplitter:
    """A think block counts only at the start of a reply. The blank space around markers is dropped."""

    def __init__(self, form: ReplyFormat) -> None:
        self._opening, closing = form.thinking or ("", "")
        self._closing = MarkerScanner([closing])
        self._state = form.begins_in if form.thinking else "content"
        self._undecided = ""
        self._thought = Trimmer(at_start=True)
        self._after_thinking = False
        self._calls = _CallSplitter(form, form.calls) if form.calls else None

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    @property
    def in_call(self) -> bool:
        return bool(self._calls and self._calls.in_call)

    def feed(self, text: str) -> Iterator[Part]:
        if self._state == "start":
            text, self._undecided = self._undecided + text, ""
            if text.lstrip().startswith(self._opening):
                self._state, text = "thinking", text.lstrip().removeprefix(self._opening)
            elif self._opening.startswith(text.lstrip()):
                self._undecided = text
                return
            else:
                self._state = "content"
        if self._state == "thinking":
            thought, closed = self._closing.feed(text)
            yield from self._think(thought)
            if not closed:
                return
            self._state, self._after_thinking, text = "content", True, self._closing.flush()
        text = text.lstrip() if self._after_thinking else text
        self._after_thinking &= not text
        yield from self._content(text)

    def finish(self, *, cut_off: bool) -> Iterator[Part]:
        if self._state == "thinking":
            yield from self._think(self._closing.flush())
        yield from self._content(self._undecided)
        if self._calls:
            yield from self._calls.finish(cut_off)

    def _think(self, text: str) -> Iterator[Thought]:
        if text := self._thought.feed(text):
            yield Thought(text)

    def _content(self, text: str) -> Iterator[Part]:
        if self._calls:
            yield from self._calls.feed(text)
        elif text:
            yield text


class _CallSplitter:
    """A call is held back until it is whole, since until then it may turn out to be malformed or cut off."""

    def __init__(self, form: ReplyFormat, calls: CallFormat) -> None:
        self._form, self._format = form, calls
        self._starts, self._ends = MarkerScanner([calls.start]), MarkerScanner([calls.end or calls.start])
        self._text = Trimmer(at_start=False)
        self._call: str | None = None
        self._bare = ""  # a reply that began as JSON, and may be a call without markers
        self._begun = False

    @property
    def in_call(self) -> bool:
        return self._call is not None

    def feed(self, text: str) -> Iterator[Part]:
        while text:
            if self._call is None:
                before, started = self._starts.feed(text)
                yield from self._plain(before)
                text = self._starts.flush() if started else ""
                if started and self._form.json_content and (self._bare or self._text.has_text):
                    yield from self._plain(started)
                elif started:
                    yield from self._release_bare()
                    self._call, self._begun = "", True
            else:
                inside, ended = self._ends.feed(text)
                self._call += inside
                text = self._ends.flush() if ended else ""
                if ended and self._is_json() and ends_inside_string(self._call):
                    self._call += ended
                elif ended:
                    yield from self._close(self._call)
                    self._call = None if self._format.end else ""

    def finish(self, cut_off: bool) -> Iterator[Part]:
        if self._call is not None:
            if not cut_off:  # the model only left out the closing marker
                yield from self._close(
                    self._call.replace(self._format.end, "") if self._format.end else self._call + self._ends.flush()
                )
            return
        held = self._starts.flush()
        if not (cut_off and len(held) > 1):  # the first part of a marker is markup too
            yield from self._plain(held)
        if not (cut_off and self._bare.lstrip("[{ \n").startswith('"name"') and not self._form.json_content):
            yield from self._release_bare(may_be_call=not cut_off)
        if rest := self._text.flush():
            yield rest

    def _is_json(self) -> bool:
        """In other formats a quote is just a character."""
        assert self._call is not None
        return self._call.lstrip().startswith(("{", "[{")) or not self._format.around[0].startswith("\n")

    def _plain(self, text: str) -> Iterator[str]:
        if not self._begun and text.strip():
            self._begun = True
            if self._form.bare_calls and text.lstrip()[0] in "{[":
                self._bare, text = self._text.flush() + text, ""
        if self._bare:
            self._bare += text
        elif text := self._text.feed(text):
            yield text

    def _release_bare(self, may_be_call: bool = True) -> Iterator[Part]:
        text, self._bare = self._bare, ""
        calls = self._format.read(text, self._form.tools) if text and may_be_call else []
        if calls and {call.name for call in calls} <= {tool.name for tool in self._form.tools}:
            yield from self._emit(calls)
        elif text := self._text.feed(text):
            yield text

    def _close(self, text: str) -> Iterator[Part]:
        if calls := self._format.read(text, self._form.tools):
            yield from self._emit(calls)
        elif text := self._text.feed(text):
            yield text

    def _emit(self, calls: list[ToolCall]) -> Iterator[ToolCall]:
        self._text.skip_blank_space()
        yield from calls
