"""Undoes a client's edits to a conversation that don't change its meaning but would miss the prefix cache."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from warmlm.chat.formats.values import Expected
from warmlm.chat.messages import SYSTEM_ROLES, Conversation, Message, Tool, ToolCall, as_json_lines, join_parts
from warmlm.chat.prompts.results import in_order_of_calls
from warmlm.json_types import Json

# Claude Code starts its system prompt with a billing line, and ends it with a count. Both are new in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_TOKENS_LEFT = re.compile(r"\n{0,2}^<total_tokens>[^<\n]{0,40}</total_tokens>$", re.MULTILINE)
_LOADED = "You can now call these functions too:\n"


def stable(conversation: Conversation) -> Conversation:
    """Returns a conversation whose prompt begins with the prompt and the reply of its previous turn."""
    tools = {tool.name: tool for tool in conversation.tools}
    messages = [_as_written(message, tools) for message in _without_volatile_lines(conversation.messages)]
    return _with_loaded_tools(replace(conversation, messages=tuple(in_order_of_calls(messages))))


def _without_volatile_lines(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role not in SYSTEM_ROLES:
            yield message
            continue
        content = _TOKENS_LEFT.sub("", _BILLING_LINE.sub("", message.content))
        if content == message.content:
            yield message
        elif content.strip():
            yield replace(message, content=content)


def _as_written(message: Message, tools: Mapping[str, Tool]) -> Message:
    if not message.tool_calls:
        return message
    return replace(message, tool_calls=tuple(_call_as_written(call, tools) for call in message.tool_calls))


def _call_as_written(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    """Returns the call as the model wrote it, unless the client changed its meaning."""
    if call.written is None:
        return call
    expected = Expected.of_arguments(tools[call.name].parameters if call.name in tools else {})
    return replace(call, arguments=call.written) if _means_the_same(call.arguments, call.written, expected) else call


def _means_the_same(sent: Json, written: Json, expected: Expected) -> bool:
    """Says whether two values differ only in the order of their keys, and in defaults that one leaves out."""
    if isinstance(sent, Mapping) and isinstance(written, Mapping):
        for key, value in {**written, **sent}.items():
            member = expected.member(key)
            in_both = key in sent and key in written
            if not (_means_the_same(value, written[key], member) if in_both else member.is_default(value)):
                return False
        return True
    if isinstance(sent, list) and isinstance(written, list) and len(sent) == len(written):
        return all(_means_the_same(one, other, expected.item) for one, other in zip(sent, written, strict=True))
    return bool(sent == written) and isinstance(sent, bool) == isinstance(written, bool)


def _with_loaded_tools(conversation: Conversation) -> Conversation:
    """Writes each deferred tool's definition into the message that loads it, and drops the tools that none loads."""
    waiting = {tool.name: tool for tool in conversation.tools if tool.deferred}
    if not waiting:
        return conversation
    if len(waiting) == len(conversation.tools):  # With every tool deferred, the model could never load one.
        return replace(conversation, tools=tuple(replace(tool, deferred=False) for tool in conversation.tools))
    messages = []
    for message in conversation.messages:
        loaded = [waiting.pop(name) for name in message.loaded_tools if name in waiting]
        definitions = as_json_lines(loaded)
        if not loaded and message.loaded_tools:
            definitions = ", ".join(message.loaded_tools)
        content = join_parts([message.content, _LOADED + definitions]) if definitions else message.content
        messages.append(replace(message, content=content, loaded_tools=()))
    forced = {tool.name for tool in conversation.must_call} if len(conversation.must_call) == 1 else set()
    tools = [
        replace(tool, deferred=False) if tool.name in waiting else tool
        for tool in conversation.tools
        if tool.name not in waiting or tool.name in forced
    ]
    shown = {tool.name for tool in tools}
    must_call = tuple(tool for tool in conversation.must_call if tool.name in shown) or conversation.must_call
    return replace(conversation, messages=tuple(messages), tools=tuple(tools), must_call=must_call)
