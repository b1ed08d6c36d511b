"""Writes tools, calls and results as ordinary text, for a template that can't show them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from warmlm.chat.formats.description import CallFormat
from warmlm.chat.formats.values import Expected
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import SYSTEM_ROLES, Message, Tool, ToolCall, as_json_lines, join_parts
from warmlm.chat.prompts.key_order import in_usual_order
from warmlm.chat.schema.document import Document
from warmlm.json_types import Json

# Small models need the example, and a line after the results: without them they call again, or repeat the markup.
_TOOLS = """Answer in plain words when you can. When you need one of these functions, call it:
<tools>
{tools}
</tools>

For example, if there were a function get_time:
User: What time is it in Rome?
Assistant: {call}
User: The result of get_time is: 14:05
Assistant: It is 14:05 in Rome.
User: Thanks! What is the capital of Spain?
Assistant: The capital of Spain is Madrid."""
_EXAMPLE_CALL = ToolCall("call_0", "get_time", {"city": "Rome"})
_RESULT = "The result of {name} is: {content}"
NEXT_STEP = "If the task is done, tell me the answer. If not, go on with its next step."
# With a schema, the grammar allows only JSON or a call. A model that is not told of the JSON keeps calling tools.
NEXT_STEP_IN_JSON = "If the task is done, call no more functions, and give the answer as JSON that fits this schema: "


def tools_as_text(messages: Sequence[Message], tools: Sequence[Tool], form: CallFormat) -> list[Message]:
    """Lists the tools in the system prompt, with an example of a call."""
    if not tools:
        return list(messages)
    has_system = bool(messages) and messages[0].role in SYSTEM_ROLES
    system = messages[0] if has_system else Message("system", "You are a helpful assistant.")
    instructions = _TOOLS.format(tools=as_json_lines(tools), call=write_calls(form, [_EXAMPLE_CALL]))
    return [replace(system, content=join_parts([system.content, instructions])), *messages[has_system:]]


def calls_as_text(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    """Writes each turn's calls after its text, as the model did."""
    written = []
    for message in messages:
        if message.tool_calls:
            texts = [message.content, write_calls(form, message.tool_calls)]
            message = replace(message, content="\n".join(filter(None, texts)), tool_calls=())
        written.append(message)
    return written


def results_as_text(messages: Sequence[Message], closing_line: str) -> list[Message]:
    """Turns each run of results into one message from the user."""
    written: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        if role != "tool":
            written += run
            continue
        results = [_RESULT.format(name=message.name or "the call", content=message.content) for message in run]
        written.append(Message("user", join_parts([*results, closing_line])))
    return written


def results_with_line(messages: Sequence[Message], closing_line: str) -> list[Message]:
    """Adds a line to the last of each run of results."""
    written: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message.role):
        written += run
        if role == "tool":
            written[-1] = replace(written[-1], content=join_parts([written[-1].content, closing_line]))
    return written


def simplified(tool: Tool) -> Tool:
    """Gives each parameter only a type and a description, which then holds the rest of its schema as JSON."""
    listed = tool.parameters.get("properties")
    properties = listed if isinstance(listed, Mapping) else {}
    required = tool.parameters.get("required")
    document = Document(tool.parameters)
    parameters = {
        "type": "object",
        "properties": {key: _simplified_parameter(schema, document) for key, schema in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    rest = {key: value for key, value in tool.parameters.items() if key not in (*parameters, "additionalProperties")}
    return replace(tool, description=_with_schema(tool.description, rest) or tool.name, parameters=parameters)


def _simplified_parameter(schema: Json, document: Document) -> Json:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    description = rest.pop("description", "")
    if isinstance(rest.get("type"), str):
        del rest["type"]
    expected = Expected(schema, document)
    simple = {"type": _main_type(expected), "description": _with_schema(str(description), rest)}
    if simple["type"] == "array":
        return {**simple, "items": {"type": _main_type(expected.item, but="array")}}
    return simple


def _main_type(expected: Expected, but: str = "") -> str:
    return min(expected.types - {"null", but}, default="string")


def _with_schema(description: str, schema: Mapping[str, Json]) -> str:
    return f"{description} {json.dumps(in_usual_order(schema), ensure_ascii=False)}".strip() if schema else description
