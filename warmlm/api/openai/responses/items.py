"""Reads the input items of a Responses request into messages."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import cast

from warmlm.api.openai.responses.client_tools import CLIENT_TOOLS, read_shell_output
from warmlm.api.openai.responses.tools import Toolbox, full_name
from warmlm.api.parse.content import (
    message_of,
    placeholder,
    read_arguments,
    read_content,
    read_tool_result,
    readable_text,
)
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_PARTS
from warmlm.api.parse.tools import MAX_TOOLS
from warmlm.api.pipeline.recall import unseal
from warmlm.chat.messages import Message, Role, ToolCall, join_parts

_ROLES = ("system", "developer", "user", "assistant")
_HOSTED_PREFIXES = ("mcp_", "program", "reasoning_deadline")
_HOSTED_SUFFIXES = ("_call", "_call_output")


class ItemReader:
    """Reads one request's items. Some of them add tools or change its settings."""

    def __init__(self, toolbox: Toolbox, images: ImageReader) -> None:
        self._toolbox = toolbox
        self._images = images
        self._has_begun = False  # whether anything but instructions has been read
        # These are set by `configuration_update` items, and the latest one wins.
        self.effort: str | None = None
        self.output_format: Fields | None = None

    def read(self, items: Iterable[Fields]) -> list[Message]:
        """Read the items in order. The reasoning, text and calls of one turn are separate items, and are joined."""
        messages: list[Message] = []
        for role, group in groupby(filter(None, map(self._read_and_track, items)), key=lambda message: message.role):
            neighbours = list(group)
            messages += [_join_turn(neighbours)] if role == "assistant" else neighbours
        return messages

    def _read_and_track(self, item: Fields) -> Message | None:
        message = self._read_item(item)
        if message and message.role not in ("system", "developer"):
            self._has_begun = True
        return message

    def _read_item(self, item: Fields) -> Message | None:
        kind = item.string("type") or "message"
        match kind:
            case "message":
                role = cast(Role, item.one_of("role", _ROLES))
                return message_of(role, read_content(item, "content", self._images))
            case "agent_message":  # Codex sends a sub-agent's task as this type.
                return message_of("user", read_content(item, "content", self._images))
            case "reasoning":
                return _read_reasoning(item)
            case "additional_tools":
                names = self._toolbox.add(item.objects("tools", MAX_TOOLS), deferred=self._has_begun)
                return Message("developer", loaded_tools=names) if self._has_begun and names else None
            case "configuration_update":
                return self._read_update(item)
            case "current_time_reminder":
                return Message("developer", f"The current time is {item.required_string('current_time')}.")
            case "compaction" | "compaction_summary":
                return Message("user", placeholder("earlier conversation", "another provider encrypted its summary"))
        message = _read_call(item, kind) or self._read_output(item, kind)
        if message:
            return message
        if kind.startswith(_HOSTED_PREFIXES) or kind.endswith(_HOSTED_SUFFIXES):
            return _read_hosted(item, kind)
        return item.invalid("type", "a message, a call, a call's output or reasoning")

    def _read_output(self, item: Fields, kind: str) -> Message | None:
        """Read the result of a call, or return None if the item is not one."""
        match kind:
            case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
                result = message_of("tool", read_tool_result(item, "output", self._images))
            case "shell_call_output":
                result = message_of("tool", [read_shell_output(item)])
            case "apply_patch_call_output":
                status = "Failed." if item.string("status") == "failed" else "Done."
                result = message_of("tool", [status, item.string("output") or ""])
            case "tool_search_output":
                names = self._toolbox.add(item.objects("tools", MAX_TOOLS), deferred=True)
                result = Message("tool", "" if names else "No tools were found.", loaded_tools=names)
            case _:
                return None
        return replace(result, tool_call_id=_call_id(item))

    def _read_update(self, item: Fields) -> Message | None:
        self.effort = item.object("reasoning").string("effort") or self.effort
        if "format" in item.object("text"):
            self.output_format = item.object("text").object("format")
        changes = item.object("tools")
        added: list[str] = []
        for entry in changes.objects("add", MAX_TOOLS):
            if "definition" in entry:
                added += self._toolbox.add([entry.object("definition")], deferred=True)
            else:
                added += self._toolbox.names_for(entry.object("reference", required=True))
        removed = [name for entry in changes.objects("remove", MAX_TOOLS) for name in self._toolbox.names_for(entry)]
        if not added and not removed:
            return None
        notice = f"These tools are no longer available: {', '.join(removed)}" if removed else ""
        return Message("developer", notice, loaded_tools=tuple(added))


def _read_call(item: Fields, kind: str) -> Message | None:
    """Read a call, or return None if the item is not one."""
    name = kind.removesuffix("_call")
    if kind == "function_call":
        name = full_name(item.string("namespace"), item.required_string("name"))
        arguments = read_arguments(item, "arguments")
    elif kind == "custom_tool_call":
        name = full_name(item.string("namespace"), item.required_string("name"))
        arguments = {"input": item.required_string("input")}
    elif kind.endswith("_call") and name in CLIENT_TOOLS:
        arguments = CLIENT_TOOLS[name].from_item(item)
    else:
        return None
    return Message("assistant", tool_calls=(ToolCall(_call_id(item), name, arguments),))


def _call_id(item: Fields) -> str:
    kind = item.required_string("type")
    if "call_id" not in item and kind == "local_shell_call_output":  # The SDK has the call's id under this name.
        return item.required_string("id")
    if "call_id" not in item and kind.startswith("tool_search"):  # A hosted search has none.
        return kind.removesuffix("_call").removesuffix("_output")
    return item.required_string("call_id")


def _read_reasoning(item: Fields) -> Message | None:
    parts = item.objects("content", MAX_PARTS) or item.objects("summary", MAX_PARTS)
    text = unseal(item.string("encrypted_content")) or join_parts(part.required_string("text") for part in parts)
    return Message("assistant", reasoning=text) if text else None


def _read_hosted(item: Fields, kind: str) -> Message | None:
    """Read the record of a tool that an earlier provider ran. Only the text of its result matters here."""
    results = {name: item.get(name) for name in ("output", "outputs", "results")}
    if kind == "program_output":
        results["output"] = item.get("result")
    text = readable_text(results)
    return message_of("assistant", [f"[Result of {kind}]\n{text}"]) if text else None


def _join_turn(pieces: list[Message]) -> Message:
    return Message(
        "assistant",
        join_parts(piece.content for piece in pieces),
        reasoning=join_parts(piece.reasoning or "" for piece in pieces) or None,
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        images=tuple(image for piece in pieces for image in piece.images),
    )
