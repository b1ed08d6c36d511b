"""Encodes JSON piece by piece.

A reply with many log-probabilities or vectors can be a hundred megabytes. Built and encoded at once, it would take
ten times that in memory, and hold the GIL for seconds.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from warmlm.httpcore.json_body import dump_json
from warmlm.json_types import Json

_Item = TypeVar("_Item")
# Stands for a lazy list in the encoded text. It is random and is never sent, so no client's string can equal it.
_PLACEHOLDER = secrets.token_hex()


@dataclass(frozen=True)
class LazyList(Generic[_Item]):
    """A JSON array whose members are made one at a time, as it is encoded. They may not be lazy themselves."""

    items: Sequence[_Item]
    render: Callable[[_Item], Json]

    def __iter__(self) -> Iterator[Json]:
        return map(self.render, self.items)


def iter_json(value: Json) -> Iterator[bytes]:
    """Yield the pieces of a JSON value that may hold `LazyList`s."""
    lazy_lists: list[LazyList[object]] = []

    def set_aside(lazy: LazyList[object]) -> str:
        lazy_lists.append(lazy)
        return _PLACEHOLDER

    first, *rest = dump_json(value, set_aside).split(f'"{_PLACEHOLDER}"'.encode())
    yield first
    for lazy, following in zip(lazy_lists, rest, strict=True):
        yield b"["
        for index, member in enumerate(lazy):
            yield (b"," if index else b"") + dump_json(member)
        yield b"]" + following


def encode_json(value: Json) -> bytes:
    """Encode a JSON value that may hold `LazyList`s."""
    return b"".join(iter_json(value))
