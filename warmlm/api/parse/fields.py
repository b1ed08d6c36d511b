"""Reads typed values out of a request's JSON. A null is the same as an absent field."""

import json
import math
import threading
from collections.abc import Collection
from typing import NoReturn, TypeVar

from warmlm.errors import RequestError
from warmlm.json_types import Json, JsonObject

_SHOWN_CHARACTERS = 80

_Value = TypeVar("_Value")


class Fields:
    """One JSON object of a request. Each reader raises a `RequestError` that names the field by its whole path."""

    def __init__(self, values: JsonObject, path: str = "", *, abandoned: threading.Event | None = None) -> None:
        self.values = values
        self._path = path
        self._abandoned = abandoned

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def stop_if_abandoned(self) -> None:
        """Raise if no client waits for this request any more. A reader calls this between slow steps."""
        if self._abandoned and self._abandoned.is_set():
            raise RequestError("the request was cancelled", status=503)

    def get(self, name: str) -> Json:
        return self.values.get(name)

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def first_of(self, *names: str) -> str:
        """Return the first of a field's names that the object has, or else its first name."""
        return next((name for name in names if name in self), names[0])

    def invalid(self, name: str, expected: str) -> NoReturn:
        """Raise the error for a field that has the wrong type or value."""
        got = f"got {shown(self.get(name))}" if name in self else "and is missing"
        self.refuse(name, f"must be {expected}, {got}")

    def refuse(self, name: str, reason: str) -> NoReturn:
        """Raise an error whose message is the field's path and then `reason`."""
        raise RequestError(f"{self.path(name)} {reason}", self.path(name))

    def string(self, name: str) -> str | None:
        return self._typed(name, str, "a string")

    def required_string(self, name: str) -> str:
        value = self.string(name)
        if value is None:
            self.invalid(name, "a string")
        return value

    def strings(self, name: str) -> list[str]:
        values = self._typed(name, list, "a list of strings") or []
        if not all(isinstance(value, str) for value in values):
            self.invalid(name, "a list of strings")
        return values

    def one_of(self, name: str, options: Collection[str], default: str | None = None) -> str:
        value = self.get(name) if name in self else default
        if not isinstance(value, str) or value not in options:
            self.invalid(name, f"one of {', '.join(options)}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._typed(name, bool, "true or false")
        return default if value is None else value

    def integer(self, name: str, low: float = -math.inf, high: float = math.inf) -> int | None:
        value = self.get(name)
        if isinstance(value, float) and value.is_integer():  # Some clients have only one kind of number.
            value = int(value)
        if value is None or (type(value) is int and low <= value <= high):
            return value
        is_positive = low == 1 and high == math.inf
        return self.invalid(name, "a positive integer" if is_positive else f"an integer{_bounds(low, high)}")

    def number(self, name: str, low: float, high: float) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if type(value) not in (int, float) or not low <= value <= high:
            self.invalid(name, f"a number{_bounds(low, high)}")
        return float(value)

    def object(self, name: str, *, required: bool = False) -> "Fields":
        """Return a nested object. An absent one is empty, unless it is `required`."""
        if required and name not in self:
            self.invalid(name, "an object")
        return Fields(self._typed(name, dict, "an object") or {}, self.path(name))

    def members(self, name: str, limit: int) -> "Fields":
        """Return a list of up to `limit` members as an object, with `name[0]`, `name[1]` and so on as its fields."""
        members = self._typed(name, list, "a list") or []
        if len(members) > limit:
            self.refuse(name, f"may have {limit} members at most, got {len(members)}")
        return Fields({f"{name}[{index}]": member for index, member in enumerate(members)}, self._path)

    def objects(self, name: str, limit: int) -> list["Fields"]:
        """Return a list of up to `limit` objects. An absent list is empty."""
        self._typed(name, list, "a list of objects")
        members = self.members(name, limit)
        return [members.object(key, required=True) for key in members.values]

    def token_ids(self, name: str, value: Json, count: int) -> list[int]:
        """Check that `value`, which is the field or a member of it, is a list of token ids below `count`."""
        if not isinstance(value, list) or not all(type(token) is int and 0 <= token < count for token in value):
            self.invalid(name, f"a list of token ids from 0 to {count - 1}")
        return value

    def _typed(self, name: str, kind: type[_Value], expected: str) -> _Value | None:
        value = self.get(name)
        if value is None or isinstance(value, kind):
            return value
        return self.invalid(name, expected)


def shown(value: Json) -> str:
    """Quote the start of a client's value, for an error message."""
    start = value[:_SHOWN_CHARACTERS] if isinstance(value, str | list) else value
    text = json.dumps(start, default=repr)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def _bounds(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of {low:g} or more"
    return f" from {low:g} to {high:g}"
