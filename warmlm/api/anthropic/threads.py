"""Holds conversations for requests that have a `thread`, so that the next request need send only its new turn."""

from warmlm.api.lazy_json import json_size
from warmlm.api.parse.fields import Fields, shown
from warmlm.api.parse.options import MAX_MESSAGES
from warmlm.api.recall import LruStore
from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

MAX_THREADS = 1000
MAX_BYTES = 64 * 2**20


class Threads:
    """The state of each recent thread, under the id of the reply that it ends with."""

    def __init__(self) -> None:
        self._states: LruStore[JsonObject] = LruStore(MAX_THREADS, MAX_BYTES)

    def resume(self, fields: Fields) -> Fields:
        """Return the request as it would be without a thread: with all of its messages, system prompt and tools."""
        thread = fields.object("thread")
        if "thread" not in fields or thread.one_of("type", ("create", "continue")) == "create":
            return fields
        previous = thread.required_string("previous_message_id")
        state = self._states.get(previous)
        if state is None:
            message = f"the thread of {shown(previous)} is not stored here any more; send the whole conversation"
            raise RequestError(message, thread.path("previous_message_id"), status=404)
        new_messages = [message.values for message in fields.objects("messages", MAX_MESSAGES)]
        inherited = {name: state[name] for name in ("system", "tools") if name not in fields}
        return Fields({**fields.values, **inherited, "messages": [*state["messages"], *new_messages]})

    def keep(self, fields: Fields, reply: JsonObject) -> None:
        """Store a resumed request and its reply, if the request has a thread."""
        if "thread" not in fields:
            return
        messages = [*fields.get("messages"), {"role": "assistant", "content": reply["content"]}]
        state = {"system": fields.get("system"), "tools": fields.get("tools"), "messages": messages}
        self._states.put(reply["id"], state, json_size(state))
