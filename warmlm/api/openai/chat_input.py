"""Reads the messages and tools of a request to /v1/chat/completions."""

from dataclasses import replace
from typing import cast

from warmlm.api.parse.content import message_of, placeholder, read_arguments, read_content, read_tool_result
from warmlm.api.parse.conversation import read_schema, read_variables, with_verbosity
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, MAX_PARTS
from warmlm.api.parse.tools import MAX_TOOLS, ToolChoice, read_tool, with_tools
from warmlm.chat.messages import Conversation, Message, Role, Tool, ToolCall

# "function" is the old name of "tool".
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_FUNCTION_CALL_ID = "function_call"  # The old form of a call has no id, and its result answers the latest call.


def read_conversation(fields: Fields, images: ImageReader) -> Conversation:
    """Read all of a chat request that goes into the prompt."""
    messages = [_read_message(message, images) for message in fields.objects("messages", MAX_MESSAGES)]
    if not messages:
        fields.invalid("messages", "a list of at least one message")
    conversation = Conversation(
        with_verbosity(messages, fields),
        read_variables(fields, fields.string("reasoning_effort")),
        schema=read_schema(fields.object("response_format")),
        continues=_read_continues(fields, messages[-1]),
    )
    tools = [_read_tool(tool) for tool in fields.objects("tools", MAX_TOOLS)]
    return with_tools(conversation, tools, read_tool_choice(fields))


def read_tool_choice(fields: Fields) -> ToolChoice:
    """Read `tool_choice` and `parallel_tool_calls`. Chat nests a choice's fields, and Responses does not."""
    parallel = fields.flag("parallel_tool_calls", True)
    if not isinstance(fields.get("tool_choice"), dict):
        return ToolChoice(fields.one_of("tool_choice", ("auto", "none", "required"), "auto"), None, parallel)
    choice = fields.object("tool_choice")
    kind = choice.one_of("type", ("function", "custom", "apply_patch", "shell", "allowed_tools"), "function")
    if kind != "allowed_tools":
        return ToolChoice("required", [_chosen_name(choice)], parallel=False)
    allowed = choice.object("allowed_tools") if "allowed_tools" in choice else choice
    names = [_chosen_name(tool) for tool in allowed.objects("tools", MAX_TOOLS)]
    return ToolChoice(allowed.one_of("mode", ("auto", "required"), "auto"), names, parallel)


def _chosen_name(choice: Fields) -> str:
    if "function" in choice:
        return choice.object("function").required_string("name")
    kind = choice.string("type") or "function"
    # The tools that OpenAI defines are named by their type.
    return choice.required_string("name") if kind in ("function", "custom") else kind


def _read_continues(fields: Fields, last: Message) -> bool:
    can_continue = last.role == "assistant" and not last.tool_calls
    continues = fields.flag("continue_final_message", can_continue and not fields.flag("add_generation_prompt"))
    if continues and not can_continue:
        fields.refuse("continue_final_message", "needs the last message to be the assistant's, without tool calls")
    if not continues and not fields.flag("add_generation_prompt", True):
        fields.refuse("add_generation_prompt", "can be false only when the last message is continued")
    return continues


def _read_tool(fields: Fields) -> Tool:
    fields.one_of("type", ("function",), "function")
    return read_tool(fields.object("function", required=True), "parameters")


def _read_message(fields: Fields, images: ImageReader) -> Message:
    role = fields.one_of("role", _ROLES)
    if role in ("tool", "function"):
        result = message_of("tool", read_tool_result(fields, "content", images))
        call_id = _FUNCTION_CALL_ID if role == "function" else fields.string("tool_call_id")
        return replace(result, name=fields.string("name"), tool_call_id=call_id)

    parts = read_content(fields, "content", images)
    parts.append(fields.string("refusal") or "")
    if "audio" in fields:
        parts.append(placeholder("audio"))
    calls = [read_call(call) for call in fields.objects("tool_calls", MAX_PARTS)]
    if "function_call" in fields and not calls:
        calls.append(_read_function(_FUNCTION_CALL_ID, fields.object("function_call")))
    return replace(
        message_of(cast(Role, role), parts),
        name=fields.string("name"),
        reasoning=fields.string("reasoning_content") or fields.string("reasoning"),
        tool_calls=tuple(calls),
    )


def read_call(call: Fields) -> ToolCall:
    call_id = call.string("id") or ""
    if "custom" in call:
        custom = call.object("custom")
        return ToolCall(call_id, custom.required_string("name"), {"input": custom.required_string("input")})
    return _read_function(call_id, call.object("function", required=True))


def _read_function(call_id: str, function: Fields) -> ToolCall:
    return ToolCall(call_id, function.required_string("name"), read_arguments(function, "arguments"))
