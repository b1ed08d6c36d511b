"""Lists the functions that a template can call: Go's built-in ones, and those that Ollama adds."""

import operator
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from functools import partial

from warmlm.chat.templates.go.printf import printf
from warmlm.chat.templates.go.values import Slice, Struct, Value, to_json, to_text, type_name
from warmlm.chat.templates.limits import join_within_limit

_ORDERED = (str, int, float)


def _countable(value: Value) -> Value:
    """Returns what `len`, `index` and `slice` work on. Go counts a string in bytes."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, Slice | dict):
        return value
    if isinstance(value, list):
        return Slice(value)
    raise ValueError(f"{type_name(value)} has no items")


def _position(index: Value, highest: int) -> int:
    if type(index) is not int:
        raise ValueError(f"the index is {type_name(index)}")
    if not 0 <= index <= highest:
        raise ValueError(f"the index {index} is out of range")
    return index


def _index(value: Value, *indexes: Value) -> Value:
    for index in indexes:
        items = _countable(value)
        if isinstance(items, dict) and not isinstance(index, str):
            raise ValueError(f"the key is {type_name(index)}")
        value = items.get(index) if isinstance(items, dict) else items[_position(index, len(items) - 1)]
    return value


def _slice(value: Value, start: Value = 0, stop: Value = None) -> Value:
    items = _countable(value)
    if isinstance(items, dict):
        raise ValueError("a map can't be sliced")
    stop = len(items) if stop is None else _position(stop, len(items))
    start = _position(start, stop)
    return items[start:stop].decode(errors="replace") if isinstance(items, bytes) else items.between(start, stop)


def _compare(test: Callable[[Value, Value], bool], left: Value, right: Value) -> bool:
    if type(left) is not type(right) or type(left) not in _ORDERED:
        raise ValueError(f"can't compare {type_name(left)} with {type_name(right)}")
    return test(left, right)


def _equal(left: Value, right: Value) -> bool:
    if left is None or right is None:
        return all(each is None or (isinstance(each, Slice) and not each.items) for each in (left, right))
    if type(left) is type(right) and isinstance(left, bool | Struct):
        return left is right
    return _compare(operator.eq, left, right)


def _equal_to_any(left: Value, right: Value, *others: Value) -> bool:
    return _equal(left, right) or any(_equal(left, other) for other in others)


def _printed(values: tuple[Value, ...], *, always_spaced: bool) -> Iterator[str]:
    for index, value in enumerate(values):
        beside_string = isinstance(value, str) or isinstance(values[index - 1], str)
        if index and (always_spaced or not beside_string):
            yield " "
        yield to_text(value)


def _typescript_type(value: Value) -> Value:
    return value.fields.get("ToTypeScriptType", "any") if isinstance(value, Struct) else "any"


# `and` and `or` are not here, since they evaluate only the arguments that they need.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "not": operator.not_,
    "len": lambda value: len(_countable(value)),
    "index": _index,
    "slice": _slice,
    "eq": _equal_to_any,
    "ne": lambda left, right: not _equal(left, right),
    "lt": partial(_compare, operator.lt),
    "le": partial(_compare, operator.le),
    "gt": partial(_compare, operator.gt),
    "ge": partial(_compare, operator.ge),
    "print": lambda *values: join_within_limit(_printed(values, always_spaced=False)),
    "println": lambda *values: join_within_limit(_printed(values, always_spaced=True)) + "\n",
    "printf": printf,
    "json": to_json,
    # Ollama takes a layout for a date, and ignores it.
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(days=1)).isoformat(),
    "toTypeScriptType": _typescript_type,
}
