"""The ways in which models write a tool call. A template's is the first that reads back what it renders."""

import json
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from warmlm.chat.arguments import coerce, read_json
from warmlm.chat.messages import Tool, ToolCall

_MISTRAL_CALL = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\](.*)", re.DOTALL)
_DEEPSEEK_CALL = re.compile(r"<｜tool▁call▁begin｜>(.*?)<｜tool▁sep｜>(.*?)<｜tool▁call▁end｜>", re.DOTALL)


def _json_calls(text: str, tools: Any) -> Any:
    return read_json(text)


@dataclass(frozen=True)
class CallFormat:
    name: str
    start: str  # empty if a call is just a JSON object
    end: str  # empty if a call runs to the next one, or to the end of the reply
    parse: Callable[[str, Any], Any] = _json_calls  # as mlx-lm's parsers: a name and arguments, or a list of them
    # What a grammar has the model write between `start` and `end`, on either side of the arguments' JSON.
    around: tuple[str, str] = ('\n{"name": "NAME", "arguments": ', "}\n")
    separator: str | None = "\n"  # between calls; None if there can be only one
    bare: bool = False  # whether a reply that is a JSON object may be a call
    call_id: str = "call_{index}"  # as the template should see it

    def read(self, text: str, tools: Sequence[Tool]) -> list[ToolCall]:
        """The calls in the text between the markers, without ids. Empty if it is malformed."""
        # JSON comes first: a grammar makes the model write that, whatever its own format.
        for parse in dict.fromkeys([_json_calls, self.parse]):
            try:
                parsed = parse(text, [as_function(tool) for tool in tools])
                if calls := [_as_call(each, tools) for each in (parsed if isinstance(parsed, list) else [parsed])]:
                    return calls
            except Exception:  # mlx-lm's parsers raise all sorts
                continue
        return []


def as_function(tool: Tool) -> dict[str, Any]:
    """As templates and parsers expect it."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _as_call(parsed: Any, tools: Sequence[Tool]) -> ToolCall:
    parsed = parsed["function"] if isinstance(parsed.get("function"), dict) else parsed
    name, arguments = parsed["name"], parsed.get("arguments", parsed.get("parameters"))
    if arguments is None and parsed.keys() - {"name", "arguments", "id", "type"}:
        raise ValueError("the arguments may be anywhere")
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments or {}
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("not a call")
    for tool in tools:
        if tool.name == name:
            arguments = coerce(arguments, {"type": "object", **tool.parameters}, tool.parameters)
    json.dumps(arguments, allow_nan=False)
    return ToolCall("", name, arguments)


def _mistral_call(text: str, tools: Any) -> Any:
    match: Any = _MISTRAL_CALL.fullmatch(text)
    return {"name": match[1], "arguments": match[2]}


def _deepseek_calls(text: str, tools: Any) -> Any:
    return [{"name": name.strip(), "arguments": arguments} for name, arguments in _DEEPSEEK_CALL.findall(text)]


# Ours, for a template that knows nothing of tools.
DESCRIBED = CallFormat("described", "<tool_call>", "</tool_call>", bare=True)
HARMONY = CallFormat(
    "harmony",
    "<|channel|>commentary to=functions.",
    "",
    around=("NAME <|constrain|>json<|message|>", ""),
    separator=None,
)
_JSON_LIST = ('[{"name": "NAME", "arguments": ', "}]")


def formats_for(template: str) -> Iterator[CallFormat]:
    """The candidates, the likeliest first."""
    if "<|channel|>" in template and "<|message|>" in template:
        yield HARMONY
    around = ("NAME[ARGS]", "") if "[ARGS]" in template else _JSON_LIST
    yield CallFormat("mistral", "[TOOL_CALLS]", "", _mistral_call, around, "", call_id="{index:09d}")
    yield CallFormat("json", "<tool_call>", "</tool_call>")
    yield CallFormat(
        "deepseek",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        _deepseek_calls,
        ("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
        None,
    )
    package = import_module("mlx_lm.tool_parsers")
    for found in pkgutil.iter_modules(package.__path__):
        module = import_module(f"{package.__name__}.{found.name}")
        call_id = "functions.{name}:{index}" if found.name == "kimi_k2" else CallFormat.call_id
        yield CallFormat(
            found.name, module.tool_call_start, module.tool_call_end, module.parse_tool_call, call_id=call_id
        )
    if "<|start_header_id|>" in template:
        yield CallFormat("llama3", "", "", around=('{"name": "NAME", "parameters": ', "}"), separator=None, bare=True)
