"""Reads the content of a message, in the parts that the chat dialects have.

A client sends its whole history with each request, so a part that got a 400 would end the conversation for good.
Whatever text a part holds goes to the model, and a placeholder stands for what the model can't read.
"""

import io
import mimetypes
from collections.abc import Iterator
from pathlib import PurePosixPath

from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import DATA_URL, IMAGE_PARTS, ImageReader, decode_base64
from warmlm.api.parse.options import MAX_PARTS
from warmlm.chat.messages import IMAGE, Image, Message, Role, join_parts
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits
from warmlm.json_types import Json, JsonObject

Part = str | Image

# For each type of text part, the field that holds its text. Codex's "encrypted" content is plain text too.
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",
}
# For each type of part that no model here can read, what its placeholder calls it.
_UNREADABLE_PARTS = {
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
    "input_video": "video",
    "input_video_reference": "video",
    "container_upload": "file",
}
_TEXT_MEDIA_TYPES = ("json", "xml", "yaml", "toml", "javascript", "sql", "x-sh")
# The fields in which the results of hosted tools have text for a reader, as opposed to ids and encrypted data.
_READABLE_FIELDS = ("title", "url", "text", "content", "output", "logs", "stdout", "stderr", "error_code")
_LABEL_CHARACTERS = 100


class UnreadImage(str):
    """The placeholder for an image that was sent to a model with no vision."""


def unread_image() -> UnreadImage:
    return UnreadImage(placeholder("image"))


def message_of(role: Role, parts: list[Part]) -> Message:
    """Join parts into one message, with a mark in its text for each image."""
    images = tuple(part for part in parts if isinstance(part, Image))
    texts = (part.replace(IMAGE, "\ufffd") if isinstance(part, str) else IMAGE for part in parts)
    return Message(
        role, join_parts(texts), images=images, has_unread_image=any(isinstance(part, UnreadImage) for part in parts)
    )


def parts_of(fields: Fields, name: str) -> list[Fields]:
    """Return a field that is a string, a list of parts or absent, as a list of parts."""
    value = fields.get(name)
    if value is None or isinstance(value, str):
        return [Fields({"text": value or ""})]
    if not isinstance(value, list):
        fields.invalid(name, "a string or a list of parts")
    return fields.objects(name, MAX_PARTS)


def read_text(fields: Fields, name: str) -> str:
    """Read a field that may hold only text."""
    return join_parts(_read_text_part(part) for part in parts_of(fields, name))


def read_content(fields: Fields, name: str, images: ImageReader) -> list[Part]:
    """Read the content of a message."""
    return [piece for part in parts_of(fields, name) for piece in read_part(part, images)]


def read_tool_result(fields: Fields, name: str, images: ImageReader) -> list[Part]:
    """Read the content of a tool's result."""
    return [piece for part in parts_of(fields, name) for piece in read_result_part(part, images)]


def read_part(part: Fields, images: ImageReader) -> list[Part]:
    """Read one part of a message. A document becomes several pieces."""
    kind = part.string("type") or "text"
    if kind in IMAGE_PARTS:
        return [images.read_part(part) if images.has_vision else unread_image()]
    if kind in _UNREADABLE_PARTS:
        return [placeholder(_UNREADABLE_PARTS[kind])]
    match kind:
        case "document":
            return _read_document(part, images)
        case "search_result":
            heading = _heading(Title=part.string("title"), Source=part.string("source"))
            return [heading, read_text(part, "content")]
        case "file":
            return _read_file(part.object("file"))
        case "input_file":
            return _read_file(part)
    return [_read_text_part(part)]


def read_result_part(part: Fields, images: ImageReader) -> list[Part]:
    """Read one part of a tool's result. An agent can't change a result, so a bad part becomes a placeholder."""
    try:
        return read_part(part, images)
    except ContextOverflow:
        raise
    except RequestError:
        kind = part.string("type") or "text"
        if kind in _TEXT_PARTS:
            raise
        if kind in IMAGE_PARTS:
            return [placeholder("image", "it could not be read")]
        return [readable_text(part.values) or placeholder(kind)]


def read_arguments(fields: Fields, name: str) -> JsonObject:
    """Read a past call's arguments as an object. Templates encode them, so they must not be a string of JSON."""
    value = fields.get(name) or {}
    if isinstance(value, str):
        try:
            value = parse_json(value, Limits.json_depth)
        except ValueError:  # Refusing another model's broken call would end the agent's whole session.
            return {"input": value}
    return value if isinstance(value, dict) else {"input": value}


def readable_text(value: Json) -> str:
    """Gather the text in the result of a tool that another provider ran, whatever its shape."""
    return "\n".join(_readable_strings(value))


def placeholder(subject: str, reason: str = "this model reads only text") -> str:
    """Return the note that tells the model what was left out, and why."""
    return f"[{subject[:_LABEL_CHARACTERS]} omitted: {reason}]"


def _read_text_part(part: Fields) -> str:
    kind = part.string("type") or "text"
    if kind not in _TEXT_PARTS:
        part.invalid("type", "a type of part that can stand here, such as text")
    return part.required_string(_TEXT_PARTS[kind])


def _read_document(part: Fields, images: ImageReader) -> list[Part]:
    """Read Anthropic's `document` block."""
    source = part.object("source")
    heading = _heading(Title=part.string("title"), Context=part.string("context"))
    match source.string("type"):
        case "text":
            return [heading, source.required_string("data")]
        case "content":
            return [heading, *read_content(source, "content", images)]
        case "base64":
            return [heading, _file_text(source.required_string("data"), source.string("media_type"), "document")]
    return [heading, placeholder("document", "this server fetches no URL and stores no files")]


def _read_file(file: Fields) -> list[Part]:
    """Read OpenAI's file part."""
    name = file.string("filename") or ""
    heading = _heading(File=name)
    data = file.string("file_data")
    if data is None:
        return [heading, placeholder("file", "this server fetches no URL and stores no files")]
    head = DATA_URL.match(data)
    media_type = head["media_type"] if head else mimetypes.types_map.get(PurePosixPath(name).suffix.lower())
    return [heading, _file_text(data, media_type, "file")]


def _file_text(encoded: str, media_type: str | None, subject: str) -> str:
    """Return the text of a file that is sent as base64, or a placeholder if it is not a text file."""
    media_type = (media_type or "").lower()
    if not (media_type.startswith("text/") or media_type.endswith(_TEXT_MEDIA_TYPES)):
        return placeholder("PDF" if media_type == "application/pdf" else subject, "this model can't read its format")
    try:
        return io.TextIOWrapper(io.BytesIO(decode_base64(encoded)), encoding="utf-8-sig").read()
    except ValueError:
        return placeholder(subject, "it is not UTF-8 text in base64")


def _heading(**labels: str | None) -> str:
    return "\n".join(f"{label}: {value}" for label, value in labels.items() if value)


def _readable_strings(value: Json) -> Iterator[str]:
    if isinstance(value, list):
        for member in value:
            yield from _readable_strings(member)
    elif isinstance(value, dict):
        for name, member in value.items():
            is_plain_source = name == "data" and value.get("type") == "text"
            if not isinstance(member, str):
                yield from _readable_strings(member)
            elif member and (name in _READABLE_FIELDS or is_plain_source):
                yield member
