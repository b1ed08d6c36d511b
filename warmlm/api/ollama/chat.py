"""Answers POST /api/chat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from warmlm.api.ollama.exchange import Arrival, OllamaExchange
from warmlm.api.ollama.options import read_format, read_think
from warmlm.api.openai.chat_input import read_call
from warmlm.api.parse.content import Part, message_of, unread_image
from warmlm.api.parse.conversation import chat_request
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import MAX_IMAGES, ImageReader
from warmlm.api.parse.options import MAX_MESSAGES
from warmlm.api.parse.tools import MAX_TOOLS, ToolChoice, read_tool, with_tools
from warmlm.api.pipeline.recall import RecordStore, recall_calls
from warmlm.api.pipeline.reply import CallPart
from warmlm.chat.messages import Conversation, Message, Role
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import JsonObject

_ROLES = ("system", "developer", "user", "assistant", "tool", "thinking")


class ChatExchange(OllamaExchange):
    def __init__(self, fields: Fields, arrival: Arrival, store: RecordStore) -> None:
        self._store = store
        super().__init__(fields, arrival)

    def _read(self, fields: Fields, options: Fields, model: LoadedModel) -> GenerateRequest:
        messages = _read_messages(fields, ImageReader(model))
        last = messages[-1]
        conversation = Conversation(
            messages,
            read_think(fields, model),
            schema=read_format(fields),
            continues=last.role == "assistant" and not last.tool_calls,
            truncate=fields.flag("truncate", True),
        )
        functions = [tool.object("function", required=True) for tool in fields.objects("tools", MAX_TOOLS)]
        tools = [read_tool(function, "parameters") for function in functions]
        self.conversation = recall_calls(self._store, with_tools(conversation, tools, ToolChoice()))
        return chat_request(options, model, self.conversation, "format")

    def _payload(self, text: str, thinking: str, calls: Sequence[CallPart]) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = list(map(_tool_call, calls))
        return {"message": message}


def _tool_call(call: CallPart) -> JsonObject:
    return {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": call.arguments}}


def read_images(fields: Fields, images: ImageReader) -> list[Part]:
    encoded = fields.members("images", MAX_IMAGES)
    if not images.has_vision:
        return [unread_image() for _ in encoded.values]
    return [images.read_encoded(encoded.required_string(name), encoded.path(name)) for name in encoded.values]


def _read_messages(fields: Fields, images: ImageReader) -> tuple[Message, ...]:
    """Continue sends a reply's reasoning before that reply, under the role `thinking`. It is no turn of its own."""
    messages = []
    thought = ""
    for each in fields.objects("messages", MAX_MESSAGES):
        role = each.required_string("role").lower()
        if role not in _ROLES:
            each.invalid("role", f"one of {', '.join(_ROLES)}")
        if role == "thinking":
            thought += each.string("content") or ""
            continue
        message = message_of(cast(Role, role), [*read_images(each, images), each.string("content") or ""])
        if role == "assistant":
            calls = tuple(map(read_call, each.objects("tool_calls", MAX_TOOLS)))
            message = replace(message, reasoning=each.string("thinking") or thought or None, tool_calls=calls)
        elif role == "tool":
            name = each.string(each.first_of("tool_name", "name"))
            message = replace(message, name=name, tool_call_id=each.string("tool_call_id"))
        messages.append(message)
        thought = ""
    if not messages:
        fields.invalid("messages", "a list of at least one message that is not a thought")
    return tuple(messages)
