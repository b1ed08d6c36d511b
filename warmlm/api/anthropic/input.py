"""Reads the system prompt and the messages of a Messages request into a conversation."""

from dataclasses import dataclass, field, replace
from typing import cast

from warmlm.api.anthropic.tools import read_one_tool, read_tool_choice, read_tools
from warmlm.api.parse.content import (
    Part,
    message_of,
    parts_of,
    read_arguments,
    read_part,
    read_result_part,
    read_text,
    readable_text,
)
from warmlm.api.parse.conversation import read_schema, read_variables
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, MAX_PARTS
from warmlm.api.parse.tools import with_tools
from warmlm.api.pipeline.exchange import arguments_text
from warmlm.api.pipeline.recall import unseal
from warmlm.chat.messages import Conversation, Message, Role, Tool, ToolCall, join_parts
from warmlm.inference.loaded import LoadedModel

_SILENT_BLOCKS = ("redacted_thinking", "fallback", "mcp_tool_listing")
_THINKING_OFF = ("disabled", "between_tools")


def read_conversation(fields: Fields, model: LoadedModel) -> Conversation:
    """Read all of a request that goes into the prompt."""
    tools = read_tools(fields)
    reader = _MessageReader(ImageReader(model))
    reader.read_all(fields.objects("messages", MAX_MESSAGES))
    if not reader.messages:
        fields.invalid("messages", "a list of at least one message")
    system = read_text(fields, "system")
    opening = [Message("system", system)] if system else []
    declared = {tool.name for tool in tools}
    tools += [tool for name, tool in reader.inline_tools.items() if name not in declared]

    output = fields.object("output_config")
    thinking = fields.object("thinking").string("type")
    thinks = None if thinking is None else thinking not in _THINKING_OFF
    last = reader.messages[-1]
    conversation = Conversation(
        (*opening, *reader.messages),
        read_variables(fields, reader.effort or output.string("effort"), thinks),
        schema=read_schema(output.object("format") if "format" in output else fields.object("output_format")),
        continues=last.role == "assistant" and not last.tool_calls,
    )
    return with_tools(conversation, tools, read_tool_choice(fields))


@dataclass
class _Turn:
    """The content of one message's blocks so far, apart from tool results."""

    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    loaded_tools: list[str] = field(default_factory=list)


class _MessageReader:
    """Reads one request's messages. Some of them define tools or change its effort."""

    def __init__(self, images: ImageReader) -> None:
        self._images = images
        self.messages: list[Message] = []
        self.inline_tools: dict[str, Tool] = {}
        self.effort: str | None = None

    def read_all(self, messages: list[Fields]) -> None:
        roles = [message.one_of("role", ("user", "assistant", "system")) for message in messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, message in enumerate(messages):
            self.effort = message.object("output_config").string("effort") or self.effort
            has_expired = message.string("clear_at") == "next_user_message" and index < last_user
            self._read_message(message, cast(Role, roles[index]), has_expired)

    def _read_message(self, message: Fields, role: Role, has_expired: bool) -> None:
        """Read one message. Each tool result in it becomes a message of its own."""
        turn = _Turn()
        has_results = False
        for block in parts_of(message, "content"):
            if block.get("type") == "tool_result":
                self.messages.append(self._read_result(block))
                has_results = True
            else:
                self._read_block(block, turn)
        if has_expired:
            turn.parts.clear()
        is_empty = not (any(turn.parts) or turn.loaded_tools)
        if is_empty and (has_results or role == "system"):
            return
        whole = replace(
            message_of(role, turn.parts),
            reasoning=join_parts(turn.thoughts) or None,
            tool_calls=tuple(turn.calls),
            loaded_tools=tuple(turn.loaded_tools),
        )
        self.messages.append(whole)

    def _read_block(self, block: Fields, turn: _Turn) -> None:
        kind = block.string("type") or "text"
        match kind:
            case "tool_use":
                name = block.required_string("name")
                turn.calls.append(ToolCall(block.string("id") or "", name, read_arguments(block, "input")))
            case "thinking":
                turn.thoughts.append(block.required_string("thinking") or unseal(block.string("signature")))
            case "tool_addition" | "tool_removal":
                self._read_tool_change(block, turn)
            case "compaction":
                self._read_compaction(block, turn)
            case "server_tool_use" | "mcp_tool_use":  # Another provider ran this tool, and what follows is its result.
                arguments = arguments_text(read_arguments(block, "input"))
                turn.parts.append(f"[Called {block.required_string('name')} with {arguments}]")
            case _ if kind.endswith("_tool_result"):
                turn.parts.append(readable_text({"content": block.get("content")}))
            case _ if kind not in _SILENT_BLOCKS:
                turn.parts += read_part(block, self._images)

    def _read_result(self, block: Fields) -> Message:
        parts: list[Part] = []
        loaded_tools = []
        for part in parts_of(block, "content"):
            if part.get("type") == "tool_reference":
                loaded_tools.append(part.required_string("tool_name"))
            else:
                parts += read_result_part(part, self._images)
        result = message_of("tool", parts)
        status = "failed" if block.flag("is_error") else block.string("status")
        label = {"failed": "Error: ", "running": "Still running: "}.get(status or "", "")
        return replace(
            result,
            content=label + result.content,
            tool_call_id=block.string("tool_use_id"),
            loaded_tools=tuple(loaded_tools),
        )

    def _read_tool_change(self, block: Fields, turn: _Turn) -> None:
        change = block.object("tool", required=True)
        if "definition" in change:
            tool = read_one_tool(change.object("definition"))
            if tool:
                self.inline_tools.setdefault(tool.name, replace(tool, deferred=True))
                turn.loaded_tools.append(tool.name)
        elif change.string("type") == "tool_reference":  # The other types name tools of hosted MCP servers.
            name = change.required_string("name")
            if block.get("type") == "tool_addition":
                turn.loaded_tools.append(name)
            else:
                turn.parts.append(f"The tool {name} is no longer available.")

    def _read_compaction(self, block: Fields, turn: _Turn) -> None:
        """Read another provider's summary, which stands for everything before it."""
        summary = block.string("content")
        if not summary:
            return
        self.messages = [message_of("user", ["This is a summary of our conversation so far:", summary])]
        turn.parts.clear()
        for change in block.objects("tool_changes", MAX_PARTS):
            self._read_tool_change(change, turn)
