"""Keeps recent responses in memory, for `previous_response_id`, item references and the routes that read them."""

import json
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl

from warmlm.api.parse.fields import Fields, shown
from warmlm.api.pipeline.recall import RecordStore
from warmlm.api.pipeline.reply import new_id
from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

RESPONSE = "response"  # the kind of record
_MAX_PAGE = 100
_DEFAULT_PAGE = 20
_ID_DIGITS = 24


class Stored(NamedTuple):
    """A stored response. Its parts are serialised apart, so that a request parses only those that it uses."""

    response: bytes
    history: bytes  # the list of all the input items that led to the response, without the instructions
    output: list[bytes]


def store_response(store: RecordStore, response: JsonObject, history: Sequence[JsonObject]) -> None:
    items = [item if isinstance(item.get("id"), str) else {**item, "id": new_id("item_")} for item in history]
    store.put(RESPONSE, response["id"], response, items, *map(_without_logprobs, response["output"]))


def stored_response(store: RecordStore, name: str, param: str, status: int = 400) -> Stored:
    record = store.get(RESPONSE, name)
    if record is None:
        message = f"the response {shown(name)} is not stored here any more; send the whole conversation as input"
        raise RequestError(message, param, status=status, code="previous_response_not_found")
    response, history, *output = record
    return Stored(response, history, output)


def stored_item(store: RecordStore, name: str) -> bytes:
    """Return an item of a stored response's output, by the id that `output_item_id` gave it."""
    digits = name.partition("_")[2]
    _, _, *output = store.get(RESPONSE, f"resp_{digits[:_ID_DIGITS]}") or (b"", b"")
    by_suffix = {f"{index:02d}": item for index, item in enumerate(output)}
    item = by_suffix.get(digits[_ID_DIGITS:])
    if item is None:
        raise RequestError(f"the item {shown(name)} is not stored here any more; send it whole", "input")
    return item


def _without_logprobs(item: JsonObject) -> JsonObject:
    """Strip an output item for use as input. Its log-probabilities may be a thousand times the size of its text."""
    return item | {"content": [item["content"][0] | {"logprobs": []}]} if item["type"] == "message" else item


def output_item_id(prefix: str, response_id: str, index: int) -> str:
    """Make an id for an item of a response's output. It holds the response's id, so the store needs no index."""
    return f"{prefix}{response_id.removeprefix('resp_')}{index:02d}"


def page_of_items(stored: Stored, query: str) -> JsonObject:
    """Return the page of a response's input items that a query string asks for."""
    options = Fields(dict(parse_qsl(query)))
    limit = options.string("limit") or str(_DEFAULT_PAGE)
    if limit not in map(str, range(1, _MAX_PAGE + 1)):
        options.invalid("limit", f"an integer from 1 to {_MAX_PAGE}")
    ordered = json.loads(stored.history)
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
    """Expand the short forms that a request may use, since the listing has only the full ones."""
    listed: JsonObject = {"status": "completed", **item, "type": item.get("type") or "message"}
    text = item.get("content")
    if listed["type"] == "message" and isinstance(text, str):
        is_reply = item["role"] == "assistant"
        part = {"type": "output_text", "annotations": []} if is_reply else {"type": "input_text"}
        listed["content"] = [{**part, "text": text}]
    return listed
