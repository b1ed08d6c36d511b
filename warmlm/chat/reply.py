"""Splits generated text into reasoning and content."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from warmlm.chat.markers import MarkerScanner

_THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class ReplyFormat:
    thinking: tuple[str, str] | None = None
    starts_thinking: bool = False  # the prompt has opened the block
    stops: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return self.thinking or ()


@dataclass(frozen=True)
class Thought:
    text: str


def thinking_markers(added_tokens: Container[str], template: str) -> tuple[str, str] | None:
    return next((pair for pair in _THINKING if pair[1] in added_tokens or pair[1] in template), None)


class ReplySplitter:
    """A think block counts only at the start of a reply. The blank space around its markers is dropped."""

    def __init__(self, form: ReplyFormat) -> None:
        self._opening, closing = form.thinking or ("", "")
        self._closing = MarkerScanner([closing])
        self._state = "thinking" if form.starts_thinking else "start" if form.thinking else "content"
        self._held = ""  # the undecided start, or blank space that may turn out to end the block
        self._begun = not form.starts_thinking  # whether this part has had any text that is not blank

    def feed(self, text: str) -> Iterator[str | Thought]:
        if self._state == "start":
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(self._opening):
                self._state, self._begun, text = "thinking", False, text.lstrip().removeprefix(self._opening)
            elif self._opening.startswith(text.lstrip()):
                self._held = text
                return
            else:
                self._state = "content"
        if self._state == "thinking":
            thought, closed = self._closing.feed(text)
            yield from self._think(thought)
            if not closed:
                return
            self._state, self._begun, self._held, text = "content", False, "", self._closing.flush()
        if text := self._trim_start(text):
            yield text

    def finish(self) -> Iterator[str | Thought]:
        if self._state == "thinking":
            yield from self._think(self._closing.flush())
        elif self._held:
            yield self._held

    def _think(self, text: str) -> Iterator[Thought]:
        text = self._held + self._trim_start(text)
        self._held = text[len(text.rstrip()) :]
        if text.rstrip():
            yield Thought(text.rstrip())

    def _trim_start(self, text: str) -> str:
        text = text if self._begun else text.lstrip()
        self._begun |= bool(text)
        return text
