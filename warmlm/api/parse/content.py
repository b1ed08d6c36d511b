"""Reads the parts of a message that the chat dialects spell alike."""

from typing import Any

from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader, is_image_part
from warmlm.api.parse.options import MAX_PARTS
from warmlm.chat.messages import IMAGE, Image, Message, Role, join_parts
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

Part = str | Image


def message_of(role: Role, parts: list[Part], **others: Any) -> Message:
    images = tuple(part for part in parts if isinstance(part, Image))
    texts = (part.replace(IMAGE, "\ufffd") if isinstance(part, str) else IMAGE for part in parts)
    return Message(role, join_parts(texts), images=images, **others)


def read_text(fields: Fields, name: str) -> str:
    """A string, a list of text parts, or nothing."""
    return join_parts(part if isinstance(part, str) else _read_text_part(part) for part in _members(fields, name))


def read_content(fields: Fields, name: str, images: ImageReader) -> list[Part]:
    return [part if isinstance(part, str) else read_part(part, images) for part in _members(fields, name)]


def read_part(part: Fields, images: ImageReader) -> Part:
    return images.read_part(part) if is_image_part(part) else _read_text_part(part)


def read_tool_result(fields: Fields, name: str, images: ImageReader) -> list[Part]:
    """An agent can't take back a screenshot that a tool returned, so what we can't read becomes a placeholder."""

    def read(part: Fields) -> Part:
        if (kind := part.string("type") or "text") in _TEXT_PARTS:
            return _read_text_part(part)
        if not (is_image_part(part) and images.sees):
            return f"[{'image' if 'image' in kind else kind[:40]} omitted: this model reads only text]"
        try:
            return images.read_part(part)
        except ContextOverflow:
            raise
        except RequestError:
            return "[image omitted: it could not be read]"

    return [part if isinstance(part, str) else read(part) for part in _members(fields, name)]


def read_arguments(fields: Fields, name: str) -> dict[str, Any]:
    """A past call's arguments. Templates encode them, so they must not be a string of JSON already."""
    value = fields.get(name) or {}
    try:
        parsed = parse_json(value, Limits.json_depth) if isinstance(value, str) else value
    except ValueError:  # refusing another model's broken call would end the agent's whole session
        parsed = value
    return parsed if isinstance(parsed, dict) else {"input": parsed}


def _members(fields: Fields, name: str) -> list[str] | list[Fields]:
    if name not in fields or isinstance(fields.get(name), str):
        return [fields.string(name) or ""]
    if not isinstance(fields.get(name), list):
        fields.invalid(name, "a string or a list of parts")
    return fields.objects(name, MAX_PARTS)


def _read_text_part(part: Fields) -> str:
    kind = part.string("type") or "text"
    if kind not in _TEXT_PARTS:
        part.invalid("type", "text, since only text can be read here")
    return part.required_string(_TEXT_PARTS[kind])
