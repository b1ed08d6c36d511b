"""Gathers a Responses request's history from its input and from the store, and reads it into a conversation."""

import json
from dataclasses import replace

from warmlm.api.openai.chat_input import read_tool_choice
from warmlm.api.openai.responses.items import ItemReader
from warmlm.api.openai.responses.store import stored_item, stored_response
from warmlm.api.openai.responses.tools import Toolbox
from warmlm.api.parse.conversation import read_schema, read_variables, with_verbosity
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, read_truncate
from warmlm.api.parse.tools import with_tools
from warmlm.api.pipeline.recall import RecordStore
from warmlm.chat.messages import Conversation, Message
from warmlm.inference.loaded import LoadedModel


def read_history(fields: Fields, store: RecordStore) -> list[Fields]:
    """Return all the items that a response follows, with each reference replaced by its item."""
    items = []
    previous = fields.string("previous_response_id")
    if previous:
        stored = stored_response(store, previous, "previous_response_id")
        earlier = [*json.loads(stored.history), *map(json.loads, stored.output)]
        items += [Fields(item, "previous_response_id") for item in earlier]
    if isinstance(fields.get("input"), str):
        return [*items, Fields({"role": "user", "content": fields.get("input")})]

    referenced_bytes = 0
    for item in fields.objects("input", MAX_MESSAGES):
        if item.get("type") == "item_reference" or item.values.keys() == {"id"}:
            data = stored_item(store, item.required_string("id"))
            referenced_bytes += len(data)
            if referenced_bytes > store.max_bytes:
                fields.refuse("input", f"may refer to {store.max_bytes} bytes of stored items at most")
            item = Fields(json.loads(data))
        items.append(item)
    return items


def read_conversation(fields: Fields, model: LoadedModel, history: list[Fields], toolbox: Toolbox) -> Conversation:
    """Read all of a request that goes into the prompt."""
    reader = ItemReader(toolbox, ImageReader(model))
    messages = reader.read(history)
    if not messages:
        fields.invalid("input", "a string or a list of items")
    reasoning = fields.object("reasoning")
    if reasoning.one_of("context", ("auto", "current_turn", "all_turns"), "auto") == "current_turn":
        messages = _without_past_reasoning(messages)
    instructions = fields.string("instructions")
    if instructions:
        messages.insert(0, Message("system", instructions))
    text = fields.object("text")
    conversation = Conversation(
        with_verbosity(messages, text),
        read_variables(fields, reader.effort or reasoning.string("effort")),
        schema=read_schema(reader.output_format or text.object("format")),
        truncate=read_truncate(fields, model),
    )
    return with_tools(conversation, toolbox.tools, toolbox.resolve(read_tool_choice(fields)))


def _without_past_reasoning(messages: list[Message]) -> list[Message]:
    """Drop the reasoning that comes before the user's last message."""
    turn_start = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return [replace(message, reasoning=None) for message in messages[:turn_start]] + messages[turn_start:]
