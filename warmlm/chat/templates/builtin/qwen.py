"""Writes the prompts of Qwen3-VL, Qwen3-Coder, Qwen3.5 and the models built on it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from warmlm.chat.messages import Message, ToolCall, join_parts
from warmlm.chat.templates.builtin.chat import (
    Chat,
    PromptFormat,
    as_json,
    as_text,
    calls_in,
    chatml,
    tool_instructions,
    with_reasoning_apart,
)
from warmlm.json_types import JsonObject

_WORDS = "<|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response> </tool_response>"
_THINKING_WORDS = f"{_WORDS} <think> </think>"


def _turns(
    chat: Chat, system: str, write_reply: Callable[[Message, bool], str], results_end: str = ""
) -> Iterator[str]:
    """Writes ChatML up to the start of the next reply. Tool results go into user messages."""
    if system or chat.system is not None:
        yield chatml("system", system)
    for turn, is_current in chat.turns():
        message = turn[0]
        if message.role == "tool":
            results = [f"<tool_response>\n{result.content}\n</tool_response>" for result in turn]
            yield chatml("user", "\n".join(results) + results_end)
        else:
            text = write_reply(message, is_current) if message.role == "assistant" else message.content
            yield chatml(message.role, text)
    if chat.opens_reply:
        yield "<|im_start|>assistant\n"


def _thought(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def _write_vl(chat: Chat, *, thinks: bool) -> Iterator[str]:
    def write_reply(message: Message, is_current: bool) -> str:
        reply = with_reasoning_apart(message) if thinks else message
        text = reply.content
        calls = calls_in("hermes", reply.tool_calls)
        gap = "\n" if text and calls else ""
        if thinks and is_current and (reply.reasoning or message is chat.messages[-1]):
            text = _thought((reply.reasoning or "").strip("\n")) + text.lstrip("\n")
        return text + gap + calls

    tools = tool_instructions(map(as_json, chat.tools), "hermes") if chat.tools else ""
    yield from _turns(chat, join_parts([chat.system or "", tools]), write_reply)
    if chat.opens_reply and thinks:
        yield "<think>\n"


def _write_3_5(chat: Chat, *, keeps_reasoning: bool = False) -> Iterator[str]:
    def write_reply(message: Message, is_current: bool) -> str:
        reply = with_reasoning_apart(message)
        calls = [_with_python_constants(call) for call in reply.tool_calls]
        text = join_parts([reply.content, calls_in("qwen3_coder", calls)])
        is_kept = is_current or (keeps_reasoning and chat.variables.get("preserve_thinking", True))
        return _thought((reply.reasoning or "").strip()) + text if is_kept else text

    # The published template refuses these too. `Template` finds that out, and reshapes such a history.
    roles = {message.role for message in chat.messages}
    if "system" in roles or ("tool" in roles and "user" not in roles):
        raise ValueError("the system prompt must come first, and a tool's result needs a question before it")
    thinks = chat.variables.get("enable_thinking") is not False
    tools = tool_instructions(map(as_json, chat.tools), "qwen3_coder") if chat.tools else ""
    system = join_parts([tools, (chat.system or "").strip()])
    stripped = [replace(message, content=message.content.strip()) for message in chat.messages]
    yield from _turns(replace(chat, messages=stripped), system, write_reply)
    if chat.opens_reply:
        yield "<think>\n" if thinks else _thought("")


def _write_coder(chat: Chat) -> Iterator[str]:
    def write_reply(reply: Message, is_current: bool) -> str:
        calls = calls_in("qwen3_coder", [_with_python_constants(call) for call in reply.tool_calls])
        return join_parts([reply.content.strip(), calls]) if calls else reply.content

    system = chat.system or ""
    if chat.tools:
        definitions = [_coder_tool(**tool["function"]) for tool in chat.tools]
        system = join_parts([system, tool_instructions(definitions, "qwen3_coder")])
    return _turns(chat, system, write_reply, results_end="\n")


def _coder_tool(name: str, description: str, parameters: JsonObject) -> str:
    properties = parameters.get("properties")
    listed = []
    for key, schema in properties.items() if isinstance(properties, Mapping) else ():
        keywords = dict(schema) if isinstance(schema, Mapping) else {}
        keywords.pop("name", None)
        if "type" in keywords:
            keywords["type"] = str(keywords["type"])
        if "description" in keywords:
            keywords["description"] = str(keywords["description"]).strip()
        listed.append(f"<parameter>\n{_elements({'name': key, **keywords})}</parameter>\n")
    others = {keyword: value for keyword, value in parameters.items() if keyword not in ("type", "properties")}
    heading = _elements({"name": name, "description": description.strip()})
    return f"<function>\n{heading}<parameters>\n{''.join(listed)}{_elements(others)}</parameters>\n</function>"


def _elements(fields: JsonObject) -> str:
    return "".join(f"<{key}>{as_text(value)}</{key}>\n" for key, value in fields.items())


def _with_python_constants(call: ToolCall) -> ToolCall:
    """Qwen3-Coder and Qwen3.5 write an argument as `True` or `None`, where later models write JSON."""
    return replace(call, arguments={key: as_text(value) for key, value in call.arguments.items()})


VL_INSTRUCT = PromptFormat(partial(_write_vl, thinks=False), _WORDS)
VL_THINKING = PromptFormat(partial(_write_vl, thinks=True), _THINKING_WORDS)
CODER = PromptFormat(_write_coder, _WORDS)
QWEN_3_5 = PromptFormat(_write_3_5, f"enable_thinking {_THINKING_WORDS}")
ORNITH = PromptFormat(partial(_write_3_5, keeps_reasoning=True), f"preserve_thinking {QWEN_3_5.words}")
