"""Writes tool calls in a format, for a template that does not write them itself."""

import json
from collections.abc import Mapping, Sequence

from warmlm.chat.formats.description import CallFormat, KeywordArguments, ObjectArguments, TaggedArguments, fill
from warmlm.chat.formats.values import type_of
from warmlm.chat.messages import ToolCall
from warmlm.json_types import Json, JsonObject


def write_calls(form: CallFormat, calls: Sequence[ToolCall]) -> str:
    """Returns one turn's calls as the model would write them."""
    written = [
        fill(form.call, name=call.name, id=call.id, index=str(index), arguments=_arguments(form, call.arguments))
        for index, call in enumerate(calls, form.first_index)
    ]
    if form.separator is not None and written:
        written = [form.separator.join(written)]
    return form.between_blocks.join(fill(form.block, calls=each) for each in written)


def _arguments(form: CallFormat, arguments: JsonObject) -> str:
    syntax = form.arguments
    if isinstance(syntax, KeywordArguments):
        return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
    if isinstance(syntax, TaggedArguments):
        return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
    return _literal(syntax, arguments)


def _python(value: Json) -> str:
    return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def _literal(syntax: ObjectArguments, value: Json) -> str:
    comma, colon = syntax.separators
    if syntax.quote and isinstance(value, str):
        return syntax.quote + value + syntax.quote
    if syntax.quote and isinstance(value, Mapping):
        return "{" + comma.join(key + colon + _literal(syntax, value[key]) for key in sorted(value)) + "}"
    if syntax.quote and isinstance(value, list):
        return "[" + comma.join(_literal(syntax, item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False, separators=syntax.separators)


def type_label(syntax: TaggedArguments, kind: str) -> str:
    """Returns what `$type` says for one of JSON Schema's types."""
    return syntax.types.get("number" if kind == "integer" else kind, "")


def _tagged(syntax: TaggedArguments, key: str, value: Json) -> str:
    if isinstance(value, str):
        text = value.join(syntax.verbatim) if syntax.verbatim and "<" in value else value
    elif syntax.item and isinstance(value, Mapping):
        text = "".join(_tagged(syntax, inner, member) for inner, member in value.items())
    elif syntax.item and isinstance(value, list):
        text = "".join(_tagged(syntax, syntax.item, item) for item in value)
    else:
        text = json.dumps(value, ensure_ascii=False)
    return fill(syntax.pattern, key=key, type=type_label(syntax, type_of(value)), value=text)
