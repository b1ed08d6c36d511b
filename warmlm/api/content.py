"""Reads the parts of a message that the chat dialects spell alike."""

from typing import Any

from warmlm.api.fields import Fields
from warmlm.api.options import MAX_PARTS
from warmlm.chat.messages import join_parts
from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_text(fields: Fields, name: str) -> str:
    """A string, a list of text parts, or nothing."""
    if name not in fields or isinstance(fields.get(name), str):
        return fields.string(name) or ""
    if not isinstance(fields.get(name), list):
        fields.invalid(name, "a string or a list of parts")
    return join_parts(map(read_text_part, fields.objects(name, MAX_PARTS)))


def read_text_part(part: Fields) -> str:
    kind = part.string("type") or "text"
    if kind not in _TEXT_PARTS:
        part.invalid("type", "text, since this model reads only text")
    return part.required_string(_TEXT_PARTS[kind])


def read_arguments(fields: Fields, name: str) -> dict[str, Any]:
    """A past call's arguments. Templates encode them, so they must not be a string of JSON already."""
    value = fields.get(name) or {}
    try:
        parsed = parse_json(value, Limits.json_depth) if isinstance(value, str) else value
    except ValueError:  # refusing another model's broken call would end the agent's whole session
        parsed = value
    return parsed if isinstance(parsed, dict) else {"input": parsed}


def read_tool_result(fields: Fields, name: str) -> str:
    """An agent can't take back a screenshot that a tool returned, so what we can't read becomes a placeholder."""
    if not isinstance(fields.get(name), list):
        return read_text(fields, name)
    texts = []
    for part in fields.objects(name, MAX_PARTS):
        kind = part.string("type") or "text"
        kind_name = "image" if "image" in kind else kind[:40]
        texts.append(
            read_text_part(part) if kind in _TEXT_PARTS else f"[{kind_name} omitted: this model reads only text]"
        )
    return join_parts(texts)
