"""Defines the terms in which a format is described.

A pattern is the text that a model writes, with placeholders such as `$name` for the parts that vary.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from warmlm.chat.markers import common_length

_PLACEHOLDER = re.compile(r"(\$(?:calls|name|id|index|arguments|key|type|value))")
_SHORTEST_MARKER = 8  # Shorter text is too common in prose to suggest a call.


@lru_cache(maxsize=256)  # Some patterns have a client's tool name filled in.
def pieces(pattern: str) -> tuple[str, ...]:
    """Splits a pattern into its literal texts and placeholders."""
    return tuple(piece for piece in _PLACEHOLDER.split(pattern) if piece)


def lead_of(pattern: str) -> str:
    """Returns the marker before a pattern's first placeholder."""
    return _PLACEHOLDER.split(pattern)[0].strip()


def fill(pattern: str, **values: str) -> str:
    """Replaces the placeholders that `values` names, and leaves the others."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[0][1:], found[0]), pattern)


@dataclass(frozen=True)
class ObjectArguments:
    """The arguments are one object, which is JSON unless `quote` is set."""

    quote: str = ""  # A token on both sides of each string. Nothing is then escaped, and keys are bare and sorted.
    separators: tuple[str, str] = (", ", ": ")  # after a member, and after a key


@dataclass(frozen=True)
class KeywordArguments:
    """The arguments are written as in a Python call: `city="Oslo", days=3`."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument has markup of its own. A string stands in it as it is, and any other value as JSON."""

    pattern: str  # with $key and $value, and perhaps $type
    types: Mapping[str, str] = field(default_factory=dict, hash=False)  # what $type says for each of JSON's types
    item: str = ""  # If set, objects and arrays are nested markup too, and this is the key of an array's items.
    verbatim: tuple[str, str] | None = None  # markers that may go around a string that holds markup


@dataclass(frozen=True)
class CallFormat:
    """Describes how a family of models writes tool calls."""

    name: str
    block: str  # the pattern around $calls
    call: str  # the pattern of one call, with $name and $arguments, and perhaps $id and $index
    arguments: ObjectArguments | KeywordArguments | TaggedArguments = ObjectArguments()
    separator: str | None = None  # between the calls in a block; None if each call has its own block
    between_blocks: str = ""
    variants: tuple[str, ...] = ()  # other patterns of a call, which are read but never written
    ignored: tuple[str, ...] = ()  # markup outside the blocks that is no part of the content
    first_index: int = 0
    call_id: str = "call_{index}"  # the id that the template is given for a past call
    hints: tuple[str, ...] = ()  # text that identifies the format in a template that never writes a call

    @cached_property
    def start(self) -> str:
        """The marker that opens a block. It is empty if a call has no marker."""
        return lead_of(self.block).removesuffix("[").rstrip()

    @cached_property
    def end(self) -> str:
        """The marker that closes a block. It is empty if a block ends with its last call."""
        closing = self.block.partition("$calls")[2].strip()
        return closing.removeprefix("]").lstrip() if self.listed else closing

    @cached_property
    def listed(self) -> bool:
        """Whether a block's calls are in square brackets."""
        return lead_of(self.block).endswith("[")

    @cached_property
    def inner_start(self) -> str:
        """The marker that opens a call inside a block, if it is enough to recognise the call by."""
        lead = lead_of(self.call)
        for variant in self.variants:
            lead = lead[: common_length(lead, variant)]
        return lead if len(lead) >= _SHORTEST_MARKER and not lead.startswith("{") and "<" in lead else ""

    @cached_property
    def markup(self) -> tuple[str, ...]:
        """All the text of the format that may hold a control token."""
        texts = [self.block, self.call, *self.variants, self.between_blocks]
        if isinstance(self.arguments, TaggedArguments):
            texts.append(self.arguments.pattern)
        if isinstance(self.arguments, ObjectArguments):
            texts.append(self.arguments.quote)
        return tuple(texts)


@dataclass(frozen=True)
class Channels:
    """Describes a reply that is a series of messages, each with a header that says whom it is for."""

    answer: str  # the header of the message for the user
    next_message: str  # what the model writes between one message's end and the next one's header
    calls: CallFormat  # a whole message to a tool, with its header
    call_body: CallFormat | None = None  # the body of such a message, if it is not just the arguments in JSON
    header_end: str = "<|message|>"


@dataclass(frozen=True)
class ReasoningFormat:
    """Describes how a family of models sets its reasoning apart from its answer."""

    start: str
    end: str
    ignored: tuple[str, ...] = ()  # markup around the answer, which is no part of it
    answer_starts: tuple[str, ...] = ()  # the ignored markers that also end unclosed reasoning
    anywhere: bool = False  # whether reasoning may open after the start of a reply
    hint: str = ""  # text that identifies the format in a template or a vocabulary, if `end` does not
    channels: Channels | None = None
    efforts: tuple[str, ...] = ()  # the reasoning efforts of the model, if its template accepts any value

    @cached_property
    def markup(self) -> tuple[str, ...]:
        """All the text of the format that may hold a control token."""
        headers = (
            (self.channels.answer, self.channels.next_message, *self.channels.calls.markup) if self.channels else ()
        )
        return (self.start, self.end, *self.ignored, *headers)
