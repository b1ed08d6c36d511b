"""Defines a conversation, whichever dialect carried it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from warmlm.chat.prompts.key_order import in_usual_order
from warmlm.json_types import JsonObject

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")

# A Unicode noncharacter, which marks the place of each of a message's images in its content.
IMAGE = "\ufdd2"


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)  # the file
    low_detail: bool
    digest: bytes  # of the pixels
    tokens: tuple[int, ...] = field(repr=False)  # the tokens that the image becomes in a prompt
    placeholder: int  # the token whose embeddings the vision encoder replaces
    marker: int | None = None  # the token that a template writes once for the image, if it is not the placeholder
    margin: str = ""  # text that goes on both sides of the marker, before the prompt is tokenised
    grid: tuple[int, int] | None = None  # rows and columns of its placeholders, for a model with M-RoPE
    bidirectional: Literal["all", "sliding"] | None = None  # the layers in which its placeholders attend both ways


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: JsonObject
    written: JsonObject | None = None  # the arguments as the model wrote them, if the server remembers this call


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[Image, ...] = ()
    has_unread_image: bool = False  # whether an image was replaced by a note, for a text-only model
    loaded_tools: tuple[str, ...] = ()  # the names of the deferred tools that this message makes available


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonObject  # a JSON schema
    strict: bool = False
    deferred: bool = False  # the model is shown it only once a message loads it


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    variables: JsonObject = field(default_factory=dict)  # for the template
    tools: tuple[Tool, ...] = ()
    must_call: tuple[Tool, ...] = ()  # the reply has to call one of these
    parallel_calls: bool = True
    schema: JsonObject | None = None  # a JSON schema for the reply's content
    continues: bool = False  # the reply goes on from the last message, which is the assistant's
    truncate: bool = False  # old turns may be dropped to fit the context


def system_length(messages: Iterable[Message]) -> int:
    """Returns the number of system and developer messages at the start of a conversation."""
    return len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages)))


def join_parts(parts: Iterable[str]) -> str:
    """Joins texts as paragraphs, leaving out the empty ones."""
    return "\n\n".join(part for part in parts if part)


def as_function(tool: Tool) -> JsonObject:
    """Returns a tool's definition as templates expect it."""
    function = {"name": tool.name, "description": tool.description, "parameters": in_usual_order(tool.parameters)}
    return {"type": "function", "function": function}


def as_json_lines(tools: Iterable[Tool]) -> str:
    """Returns the tools' definitions as text for a prompt, one to a line."""
    return "\n".join(json.dumps(as_function(tool), ensure_ascii=False) for tool in tools)
