"""Keeps recent responses in memory, for `previous_response_id`, item references and the routes that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl

from warmlm.api.exchange import new_id
from warmlm.api.parse.fields import Fields, shown
from warmlm.api.recall import LruStore
from warmlm.errors import RequestError
from warmlm.json_types import Json, JsonObject

MAX_RESPONSES = 1000
MAX_BYTES = 64 * 2**20
_MAX_PAGE = 100
_DEFAULT_PAGE = 20
_ID_DIGITS = 24


@dataclass(frozen=True)
class Stored:
    items: tuple[JsonObject, ...]  # all the input that led to the response, without the instructions
    response: JsonObject


class ResponseStore:
    def __init__(self) -> None:
        self._stored: LruStore[Stored] = LruStore(MAX_RESPONSES, MAX_BYTES)

    def put(self, stored: Stored, size: int) -> None:
        self._stored.put(stored.response["id"], stored, size)

    def get(self, name: str, param: str, status: int = 400) -> Stored:
        stored = self._stored.get(name)
        if stored is None:
            message = f"the response {shown(name)} is not stored here any more; send the whole conversation as input"
            raise RequestError(message, param, status=status, code="previous_response_not_found")
        return stored

    def remove(self, name: str) -> None:
        self._stored.remove(name)

    def item(self, name: str) -> JsonObject:
        """Return an item of a stored response's output, by the id that `output_item_id` gave it."""
        digits = name.partition("_")[2][:_ID_DIGITS]
        stored = self._stored.get(f"resp_{digits}")
        for item in stored.response["output"] if stored else ():
            if item["id"] == name:
                return dict(item)
        raise RequestError(f"the item {shown(name)} is not stored here any more; send it whole", "input")


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    """Make an id for an item of a response's output. It holds the response's id, so the store needs no index."""
    return f"{prefix}{response_id.removeprefix('resp_')}{index:02d}"


def with_id(item: JsonObject) -> JsonObject:
    """Return an input item with an id, by which a page of items can start after it."""
    return item if isinstance(item.get("id"), str) else {**item, "id": new_id("item_")}


def page_of_items(items: Sequence[JsonObject], query: str) -> JsonObject:
    """Return the page of a response's input items that a query string asks for."""
    options = Fields(dict(parse_qsl(query)))
    limit = options.string("limit") or str(_DEFAULT_PAGE)
    if limit not in map(str, range(1, _MAX_PAGE + 1)):
        options.invalid("limit", f"an integer from 1 to {_MAX_PAGE}")
    ordered = list(items)
    if options.one_of("order", ("asc", "desc"), "desc") == "desc":
        ordered.reverse()
    ids = [item["id"] for item in ordered]
    if "after" in options and options.get("after") not in ids:
        options.invalid("after", "the id of one of this response's input items")
    start = ids.index(options.get("after")) + 1 if "after" in options else 0
    page = [_listed(item) for item in ordered[start : start + int(limit)]]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": start + len(page) < len(ordered),
    }


def _listed(item: JsonObject) -> JsonObject:
    """Spell out the short forms that a request may use, since the listing has only the full ones."""
    listed: dict[str, Json] = {"status": "completed", **item, "type": item.get("type") or "message"}
    text = item.get("content")
    if listed["type"] == "message" and isinstance(text, str):
        is_reply = item["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_reply else {"type": "input_text"}
        listed["content"] = [{**part, "text": text}]
    return listed
