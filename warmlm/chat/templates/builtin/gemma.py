"""Writes the prompts of Gemma 4, as Google's template of July 2026 does."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from warmlm.chat.messages import Message
from warmlm.chat.templates.builtin.chat import Chat, PromptFormat, as_json
from warmlm.json_types import Json, JsonObject

_THOUGHT = "<|channel>thought\n"
_CHANNEL = re.compile(r"<\|channel>.*?(?:<channel\|>|\Z)|<channel\|>", re.DOTALL)
_WORDS = (
    "enable_thinking preserve_thinking developer <bos> <|turn> <turn|> <|think|> <|channel> <channel|> "
    '<|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
)
# The keywords that are shown of a parameter's schema: for every type, and for one type only.
_KEYWORDS = ("description", "nullable", "type")
_KEYWORDS_BY_TYPE = {"STRING": ("enum",), "ARRAY": ("items",), "OBJECT": ("properties", "required")}
# The published template shows only the first three of these, and so loses the parameters that the others define.
_ROOT_KEYWORDS = ("properties", "required", "type", "$defs", "definitions", "$ref", "allOf", "anyOf", "oneOf")


def _write(chat: Chat, *, has_empty_thought: bool) -> Iterator[str]:
    thinks = chat.variables.get("enable_thinking")
    yield "<bos>"
    if thinks or chat.tools or chat.system is not None:
        yield "<|turn>system\n" + ("<|think|>\n" if thinks else "") + (chat.system or "").strip()
        yield from (_declaration(**tool["function"]) for tool in chat.tools)
        yield "<turn|>\n"

    # The model has one turn for all that it says between two questions, with its calls and their results.
    previous = Message("user")
    for turn, is_current in chat.turns():
        message = turn[0]
        if message.role == "tool":
            if not previous.tool_calls:
                raise ValueError("a tool's result must follow its call")
            yield from map(_result, turn)
        elif message.role == "assistant":
            yield _unanswered(previous) if _in_model_turn(previous) else "<|turn>model\n"
            is_kept = is_current or (message.tool_calls and chat.variables.get("preserve_thinking"))
            if message.reasoning and is_kept:
                yield f"{_THOUGHT}{message.reasoning}\n<channel|>"
            yield _reply(message)
        else:
            yield f"{_ending(previous)}<|turn>{message.role}\n{message.content.strip()}<turn|>\n"
        previous = message

    if previous.role == "tool":
        yield _THOUGHT if chat.opens_reply and thinks else ""
        return
    yield _ending(previous)
    if chat.opens_reply and not previous.tool_calls:
        yield "<|turn>model\n" + (f"{_THOUGHT}<channel|>" if has_empty_thought and not thinks else "")


def _in_model_turn(message: Message) -> bool:
    return message.role in ("assistant", "tool")


def _unanswered(message: Message) -> str:
    """Returns the token that follows a message's calls when no result does."""
    return "<|tool_response>" if message.tool_calls else ""


def _ending(message: Message) -> str:
    """Returns the end of the model's turn, if this message is the last in one."""
    return _unanswered(message) or ("<turn|>\n" if _in_model_turn(message) else "")


def _reply(reply: Message) -> str:
    """Puts the text before the calls, where the model wrote it.

    The published template puts it after their results, and then ends the turn that the model has to go on with.
    """
    calls = [f"<|tool_call>call:{call.name}{_value(call.arguments, str)}<tool_call|>" for call in reply.tool_calls]
    return _CHANNEL.sub("", reply.content).strip() + "".join(calls)


def _result(result: Message) -> str:
    return f"<|tool_response>response:{result.name or 'unknown'}{{value:{_quoted(result.content)}}}<tool_response|>"


def _declaration(name: str, description: str, parameters: JsonObject) -> str:
    fields = "description:" + _quoted(description)
    if parameters:
        fields += ",parameters:" + _schema({key: parameters.get(key) or None for key in _ROOT_KEYWORDS})
    return f"<|tool>declaration:{name}{{{fields}}}<tool|>"


def _parameter(schema: Json) -> str:
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    if not isinstance(kind, str):
        # The published template gives a union or a reference an empty or garbled type, and drops what it allows.
        return _schema(schema)
    shown = {key: schema.get(key) or None for key in (*_KEYWORDS, *_KEYWORDS_BY_TYPE.get(kind.upper(), ()))}
    if kind.upper() == "OBJECT":
        shown["properties"] = shown["properties"] or {}
    return _schema(shown, items_as_schema=True)


def _schema(schema: Json, *, items_as_schema: bool = False) -> str:
    """Writes every keyword that has a value. Only a parameter's own `items` are a schema; deeper ones are a value."""
    if not isinstance(schema, Mapping):
        return "{}"
    written = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            written[keyword] = _object({name: _parameter(member) for name, member in value.items()}, str)
        elif keyword == "type" and isinstance(value, str | list):
            written[keyword] = _value(value, _quoted).upper()
        elif keyword == "items" and items_as_schema and isinstance(value, Mapping):
            written[keyword] = _schema(value)
        elif value is not None:
            written[keyword] = _value(value, _quoted)
    return _object(written, str)


def _value(value: Json, write_key: Callable[[str], str]) -> str:
    """Keys are bare in a call's arguments, and quoted in a schema's values."""
    if isinstance(value, Mapping):
        return _object({key: _value(member, write_key) for key, member in value.items()}, write_key)
    if isinstance(value, list):
        return "[" + ",".join(_value(member, write_key) for member in value) + "]"
    return _quoted(value) if isinstance(value, str) else as_json(value)


def _object(members: Mapping[str, str], write_key: Callable[[str], str]) -> str:
    return "{" + ",".join(f"{write_key(key)}:{members[key]}" for key in sorted(members, key=str.lower)) + "}"


def _quoted(text: str) -> str:
    return f'<|"|>{text}<|"|>'


SMALL = PromptFormat(partial(_write, has_empty_thought=False), _WORDS)  # E2B and E4B
LARGE = PromptFormat(partial(_write, has_empty_thought=True), _WORDS)  # 12B and more
