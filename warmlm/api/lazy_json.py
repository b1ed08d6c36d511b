"""Encodes JSON piece by piece.

A reply with many log-probabilities or vectors can be a hundred megabytes. Built and encoded at once, it would take
ten times that in memory, and hold the GIL for seconds.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from warmlm.httpcore.json_body import dump_json
from warmlm.json_types import Json

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class LazyList(Generic[_Item]):
    """A JSON array whose members are made one at a time, as it is encoded."""

    items: Sequence[_Item]
    render: Callable[[_Item], Json]


def iter_json(value: Json) -> Iterator[bytes]:
    """Yield the pieces of a JSON value that may hold `LazyList`s."""
    if isinstance(value, LazyList):
        yield from _array(map(value.render, value.items))
        return
    try:
        yield dump_json(value)
    except TypeError:  # There is a LazyList somewhere inside.
        if isinstance(value, dict):
            yield from _object(value)
        elif isinstance(value, list):
            yield from _array(iter(value))
        else:
            raise


def encode_json(value: Json) -> bytes:
    """Encode a JSON value that may hold `LazyList`s."""
    return b"".join(iter_json(value))


def json_size(value: Json) -> int:
    """Return the bytes that a JSON value takes when it is encoded."""
    return sum(map(len, iter_json(value)))


def _array(members: Iterator[Json]) -> Iterator[bytes]:
    yield b"["
    for index, member in enumerate(members):
        if index:
            yield b","
        yield from iter_json(member)
    yield b"]"


def _object(members: dict[str, Json]) -> Iterator[bytes]:
    yield b"{"
    for index, (name, member) in enumerate(members.items()):
        if index:
            yield b","
        yield dump_json(name) + b":"
        yield from iter_json(member)
    yield b"}"
