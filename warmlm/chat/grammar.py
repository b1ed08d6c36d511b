"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from warmlm.chat.call_formats import CallFormat
from warmlm.chat.messages import Conversation, Tool
from warmlm.chat.reply import ReplyFormat

# One fixed spacing: blank space can't run away, and templates write past calls the same way, so they stay cached.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMMON = ("ANY: /(?s:.*)/", r"GAP: /[ \n]{1,2}/")


def json_grammar(schema: Mapping[str, Any]) -> str:
    return f"start: {_json(schema)}"


def arguments_schema(tool: Tool) -> Mapping[str, Any]:
    """Arguments are an object. A tool that lists its parameters means those only, unless it says otherwise."""
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    combines = tool.parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    required = tool.parameters.get("required")
    if combines or (
        isinstance(required, list)
        and not all(name in str(tool.parameters.get("properties")) for name in map(repr, required))
    ):
        closed = {}
    return {"type": "object", **closed, **tool.parameters}


def reply_grammar(conversation: Conversation, form: ReplyFormat) -> str | None:
    """None if the reply is free."""
    callable_tools = conversation.must_call or form.tools
    schema = None if conversation.must_call else conversation.schema
    free_text = schema is None and not conversation.must_call
    if free_text and not any(tool.strict for tool in callable_tools):
        return None
    rules = list(_COMMON)
    if schema is not None:
        rules.append(f"answer: {_json(schema)}")
    if form.calls:
        options = [
            _call(form.calls, tool, exact=tool.strict or bool(conversation.must_call)) for tool in callable_tools
        ]
        rules += [f"tool{index}: {option}" for index, option in enumerate(options)]
        rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(options))))
    shape = _harmony if form.harmony else _marked
    return "\n".join(rules + shape(form, answers=schema is not None, free_text=free_text))


def _marked(form: ReplyFormat, *, answers: bool, free_text: bool) -> list[str]:
    rules, thinking, bodies = [], "", ["answer"] * answers
    # Free text already covers a think block that the model opens itself.
    skips_block = free_text and form.begins_in == "start" and form.calls and form.calls.start
    if form.thinking and form.begins_in != "content" and not skips_block:
        rules.append(f"thought[lazy]: ANY {_text(form.thinking[1])}")
        thinking = "thought GAP? " if form.begins_in == "thinking" else f"({_text(form.thinking[0])} thought GAP?)? "
    if calls := form.calls:
        several = form.parallel_calls and calls.separator is not None
        if not free_text:
            again = f" ({_text((calls.separator or '') + calls.start)} call)*" if several else ""
            bodies.append(f"{_text(calls.start)} call{again}")
        elif calls.start:
            rules += [f"opening[lazy]: ANY {_text(calls.start)}", "rest: ANY"]
            bodies.append(
                "(opening call)* rest"
                if calls.end
                else "rest | opening call" + f" ({_text(calls.start)} call)*" * several
            )
        else:
            bodies.append(r"call | /[^\[{\s](?s:.*)/")
    return [*rules, f"start: {thinking}({' | '.join(bodies)})"]


def _harmony(form: ReplyFormat, *, answers: bool, free_text: bool) -> list[str]:
    final = "ANY" if free_text else "answer" if answers else None
    if form.begins_in == "content" and final:
        return [f"start: {final}"]
    bodies = [f"{_text('<|channel|>final<|message|>')} {final}"] if final else []
    bodies += [f"{_text(form.calls.start)} call"] if form.calls else []
    thinking = f"({_text('<|channel|>analysis<|message|>')} thought {_text('<|start|>assistant')})?"
    return [f"thought[lazy]: ANY {_text('<|end|>')}", f"start: {thinking} ({' | '.join(bodies)})"]


def _call(calls: CallFormat, tool: Tool, *, exact: bool) -> str:
    before, after = calls.around
    schema = arguments_schema(tool) if exact else {"type": "object"}
    return f"{_text(before.replace('NAME', tool.name))} {_json(schema)} {_text(after + calls.end)}"


def _json(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
