"""Holds conversations for requests that have a `thread`, so that the next request need send only its new turn."""

import json

from warmlm.api.parse.fields import Fields, shown
from warmlm.api.parse.options import MAX_MESSAGES
from warmlm.api.pipeline.recall import RecordStore
from warmlm.errors import RequestError
from warmlm.json_types import JsonObject


def resume_thread(store: RecordStore, fields: Fields) -> Fields:
    """Return the request as it would be without a thread: with all of its messages, system prompt and tools."""
    thread = fields.object("thread")
    if "thread" not in fields or thread.one_of("type", ("create", "continue")) == "create":
        return fields
    previous = thread.required_string("previous_message_id")
    record = store.get("thread", previous)
    if record is None:
        message = f"the thread of {shown(previous)} is not stored here any more; send the whole conversation"
        raise RequestError(message, thread.path("previous_message_id"), status=404)
    state = json.loads(record[0])
    new_messages = [message.values for message in fields.objects("messages", MAX_MESSAGES)]
    inherited = {name: state[name] for name in ("system", "tools") if name not in fields}
    return Fields({**fields.values, **inherited, "messages": [*state["messages"], *new_messages]})


def keep_thread(store: RecordStore, fields: Fields, message: JsonObject) -> None:
    """If a resumed request has a thread, store it with its reply, under the reply's id."""
    if "thread" not in fields:
        return
    messages = [*fields.get("messages"), {"role": "assistant", "content": message["content"]}]
    state = {"system": fields.get("system"), "tools": fields.get("tools"), "messages": messages}
    store.put("thread", message["id"], state)
