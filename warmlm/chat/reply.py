"""Describes the reply that a prompt asks for, and the parts that it is split into."""

from dataclasses import dataclass
from typing import Literal

from warmlm.chat.formats.description import CallFormat, ReasoningFormat
from warmlm.chat.messages import Tool, ToolCall

Place = Literal["start", "thinking", "content"]


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningFormat | None = None
    begins_in: Place = "start"  # the part of the reply in which the prompt ends
    opened_with: str = ""  # markup that the prompt ends with, and that the reply is read as beginning with
    ignored: tuple[str, ...] = ()  # markup that is no part of the content
    drops_first_space: bool = False  # SentencePiece adds a space before a text's first word.
    stops: tuple[str, ...] = ()
    calls: CallFormat | None = None  # None when there are no tools
    tools: tuple[Tool, ...] = ()
    parallel_calls: bool = True
    only_calls: bool = False  # If set, a grammar guides the calls, and prose after a call ends the reply.
    json_content: bool = False  # A marker inside such content is part of a string.

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts whose control tokens the splitter and the grammar need to see."""
        reasoning = self.reasoning.markup if self.reasoning else ()
        calls = self.calls.markup if self.calls else ()
        return (*reasoning, *calls, *self.ignored)

    @property
    def end_of_thinking(self) -> str:
        """The text that closes the reasoning when its budget is spent."""
        return self.reasoning.end if self.reasoning else ""


@dataclass(frozen=True)
class Thought:
    text: str


Part = str | Thought | ToolCall
