"""Recent responses, kept in memory for `previous_response_id` and item references."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from warmlm.api.parse.fields import shown
from warmlm.chat.messages import Message
from warmlm.errors import RequestError
from warmlm.httpcore.json_body import dump_json, json_response
from warmlm.httpcore.messages import Request, Response

MAX_RESPONSES = 1000
MAX_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Stored:
    messages: tuple[Message, ...]  # all that led to it, without the instructions
    response: dict[str, Any]
    nbytes: int


class ResponseStore:
    """The least recently used go first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._items: dict[str, dict[str, Any]] = {}
        self._nbytes = 0

    def put(self, messages: tuple[Message, ...], response: dict[str, Any]) -> None:
        pictures = sum(len(image.data) for message in messages for image in message.images)
        stored = Stored(messages, response, pictures + len(repr(messages)) + len(dump_json(response)))
        with self._lock:
            self._stored[response["id"]] = stored
            self._items |= {item["id"]: item for item in response["output"]}
            self._nbytes += stored.nbytes
            while len(self._stored) > MAX_RESPONSES or self._nbytes > MAX_BYTES:
                self._remove(next(iter(self._stored)))

    def get(self, name: str, param: str, status: int = 400) -> Stored:
        with self._lock:
            if name not in self._stored:
                message = (
                    f"the response {shown(name)} is not stored here any more; send the whole conversation as input"
                )
                raise RequestError(message, param, status=status, code="previous_response_not_found")
            self._stored.move_to_end(name)
            return self._stored[name]

    def item(self, name: str) -> dict[str, Any]:
        if (item := self._items.get(name)) is None:
            raise RequestError(f"the item {shown(name)} is not stored here any more; send it whole", "input")
        return item

    async def retrieve(self, request: Request) -> Response:
        return json_response(self._named_by(request))

    async def delete(self, request: Request) -> Response:
        name = self._named_by(request)["id"]
        with self._lock:
            self._remove(name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    def _named_by(self, request: Request) -> dict[str, Any]:
        return self.get(request.path.partition("/responses/")[2].rstrip("/"), "response_id", 404).response

    def _remove(self, name: str) -> None:
        if stored := self._stored.pop(name, None):
            self._nbytes -= stored.nbytes
            for item in stored.response["output"]:
                del self._items[item["id"]]
