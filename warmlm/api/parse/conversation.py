"""Tools, output formats and reasoning: what the three chat dialects ask for alike, in different spellings."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from warmlm.api.parse.fields import Fields, shown
from warmlm.api.parse.options import read_request, refuse_lacking
from warmlm.chat.messages import Conversation, Tool
from warmlm.errors import RequestError
from warmlm.inference.request import GenerateRequest
from warmlm.inference.served import ServedModel

MAX_TOOLS = 1024
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
_ARGUMENTS_A_DELTA = 64  # characters


def read_tool(fields: Fields, schema_name: str) -> Tool:
    if not _TOOL_NAME.fullmatch(name := fields.required_string("name")):
        fields.invalid("name", "1 to 256 letters, digits and the signs _ . : / -")
    schema = fields.object(schema_name).values or {"type": "object", "properties": {}}
    return Tool(name, fields.string("description") or "", schema, fields.flag("strict"))


def with_tools(
    conversation: Conversation, tools: Sequence[Tool], mode: str, names: Sequence[str] | None, *, parallel: bool
) -> Conversation:
    """`mode` is auto, none or required. `names` are the tools that the choice narrows it to."""
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("tools has two of the same name", "tools")
    if unknown := [name for name in names or () if name not in by_name]:
        raise RequestError(f"tool_choice names {shown(unknown[0])}, which is not in tools", "tool_choice")
    chosen = tuple(tools if names is None else (by_name[name] for name in dict.fromkeys(names)))
    if mode == "required":
        if not chosen:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        # All the tools stay in the prompt, so that forcing one does not cost the cache.
        return replace(conversation, tools=tuple(tools), must_call=chosen, parallel_calls=parallel)
    return replace(conversation, tools=chosen if mode == "auto" else (), parallel_calls=parallel)


def read_openai_tool_choice(fields: Fields) -> tuple[str, list[str] | None, bool]:
    """The mode, the names, and whether one named function is forced. Chat nests what Responses has flat."""
    if not isinstance(fields.get("tool_choice"), dict):
        return fields.one_of("tool_choice", ("auto", "none", "required"), "auto"), None, False

    def name_in(choice: Fields) -> str:
        return (choice.object("function") if "function" in choice else choice).required_string("name")

    choice = fields.object("tool_choice")
    if choice.one_of("type", ("function", "custom", "allowed_tools"), "function") != "allowed_tools":
        return "required", [name_in(choice)], True
    allowed = choice.object("allowed_tools") if "allowed_tools" in choice else choice
    return (
        allowed.one_of("mode", ("auto", "required"), "auto"),
        [name_in(each) for each in allowed.objects("tools", MAX_TOOLS)],
        False,
    )


def read_schema(form: Fields) -> Mapping[str, Any] | None:
    """From an output format. The schema is enforced whether or not it says `strict`."""
    kind = form.one_of("type", ("text", "json_object", "json_schema"), "text")
    holder = form.object("json_schema") if "json_schema" in form else form
    if kind == "text":
        return None
    if kind == "json_object" and "schema" not in holder:
        return {"type": "object"}
    return {} if holder.get("schema") is True else holder.object("schema", required=True).values


def read_variables(fields: Fields, effort: str | None, thinking: bool | None = None) -> dict[str, Any]:
    if "enable_thinking" in fields:
        thinking = fields.flag("enable_thinking")
    if thinking is None and effort is not None:
        thinking = effort != "none"
    variables = {"reasoning_effort": effort, "enable_thinking": thinking}
    stated = {name: value for name, value in variables.items() if value is not None}
    return stated | dict(fields.object("chat_template_kwargs").values)


def chat_request(
    fields: Fields, served: ServedModel, conversation: Conversation, schema_param: str, stop_name: str = "stop"
) -> GenerateRequest:
    refuse_lacking(fields)
    request = read_request(fields, served, [], stop_name)  # first, since the checks are quick and the rest is not
    prompt = served.prompter.chat(conversation)
    return replace(request, prompts=(prompt,), constraint=served.grammars.compile(conversation, prompt, schema_param))


def single(fields: Fields, request: GenerateRequest) -> GenerateRequest:
    if request.n > 1:
        fields.refuse("n", "must be 1 here, since a reply in this dialect has one choice")
    return request


def arguments_text(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def in_deltas(text: str) -> Iterator[str]:
    return (text[start : start + _ARGUMENTS_A_DELTA] for start in range(0, len(text), _ARGUMENTS_A_DELTA))
