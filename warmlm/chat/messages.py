"""A conversation, whichever dialect carried it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]

# A Unicode noncharacter, which marks the place of each of a message's images in its content.
IMAGE = "\ufdd2"


@dataclass(frozen=True)
class Image:
    data: bytes = field(repr=False)  # the file
    low_detail: bool
    digest: bytes  # of the pixels
    tokens: tuple[int, ...] = field(repr=False)  # that stand for it in a prompt
    placeholder: int  # among those, the token whose embedding the encoder gives; a template writes it once


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    tools: tuple[Tool, ...] = ()
    must_call: tuple[Tool, ...] = ()  # the reply has to call one of these
    parallel_calls: bool = True
    schema: Mapping[str, Any] | None = None  # that the reply's content has to fit
    continues: bool = False  # the reply goes on from the last message, which is the assistant's


def join_parts(parts: Iterable[str]) -> str:
    return "\n\n".join(part for part in parts if part)
