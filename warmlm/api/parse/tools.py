"""Reads tools and the choice among them, which the chat dialects write in different ways."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmlm.api.parse.fields import Fields, shown
from warmlm.chat.messages import Conversation, Message, Tool
from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

MAX_TOOLS = 1024

_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # auto, none or required
    names: Sequence[str] | None = None  # the tools that the choice is narrowed to
    parallel: bool = True


def read_tool_name(fields: Fields) -> str:
    name = fields.required_string("name")
    if not _TOOL_NAME.fullmatch(name):
        fields.invalid("name", "1 to 256 letters, digits and the signs _ . : / -")
    return name


def read_tool(fields: Fields, schema_name: str) -> Tool:
    """Read a function's definition, which has its JSON schema in the field `schema_name`."""
    return Tool(
        name=read_tool_name(fields),
        description=fields.string("description") or "",
        parameters=fields.object(schema_name).values or object_schema({}),
        strict=fields.flag("strict"),
    )


def object_schema(properties: JsonObject, *required: str) -> JsonObject:
    """Build the JSON schema of a tool's arguments."""
    schema: JsonObject = {"type": "object", "properties": properties}
    if required:
        schema["required"] = list(required)
    return schema


def with_tools(conversation: Conversation, tools: Sequence[Tool], choice: ToolChoice) -> Conversation:
    """Offer the tools in a conversation, as the choice allows."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"a request may have {MAX_TOOLS} tools at most, got {len(tools)}", "tools")
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("tools has two of the same name", "tools")
    messages, unloaded = _load_each_once(conversation.messages, tools)
    for name in choice.names or ():
        if name not in by_name:
            raise RequestError(f"tool_choice names {shown(name)}, which is not in tools", "tool_choice")
        if name in unloaded:  # The model has to see a tool that it is told to use.
            by_name[name] = replace(by_name[name], deferred=False)
            unloaded.remove(name)

    conversation = replace(conversation, messages=messages, parallel_calls=choice.parallel)
    chosen = tuple(by_name[name] for name in dict.fromkeys(by_name if choice.names is None else choice.names))
    if choice.mode != "required":
        return replace(conversation, tools=chosen if choice.mode == "auto" else ())
    callable_now = tuple(tool for tool in chosen if tool.name not in unloaded)
    if not callable_now:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    # All the tools stay in the prompt, so that forcing one does not cost the prefix cache.
    return replace(conversation, tools=tuple(by_name.values()), must_call=callable_now)


def _load_each_once(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[tuple[Message, ...], set[str]]:
    """Load each deferred tool in the first message that names it. Also return the names of those never loaded."""
    unloaded = {tool.name for tool in tools if tool.deferred}
    result = []
    for message in messages:
        if message.loaded_tools:
            names = dict.fromkeys(message.loaded_tools)
            new = tuple(name for name in names if name in unloaded)
            unloaded.difference_update(new)
            # A result that loads nothing new would be empty, and the model would search again.
            content = message.content or ("" if new else f"Available: {', '.join(names)}")
            message = replace(message, content=content, loaded_tools=new)
        result.append(message)
    return tuple(result), unloaded
