"""Reads typed values out of a request's JSON. A null is the same as an absent field."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

from warmlm.errors import RequestError

_T = TypeVar("_T")


class Fields:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def invalid(self, name: str, expected: str) -> NoReturn:
        got = f"got {shown(self.get(name))}" if name in self else "and is missing"
        raise RequestError(f"{self.path(name)} must be {expected}, {got}", self.path(name))

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise RequestError(f"{self.path(name)} {reason}", self.path(name))

    def string(self, name: str) -> str | None:
        return self._typed(name, str, "a string")

    def required_string(self, name: str) -> str:
        value = self.string(name)
        return self.invalid(name, "a string") if value is None else value

    def one_of(self, name: str, options: Collection[str], default: str | None = None) -> str:
        value = self.get(name) if name in self else default
        return (
            value if isinstance(value, str) and value in options else self.invalid(name, f"one of {', '.join(options)}")
        )

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._typed(name, bool, "true or false")
        return default if value is None else value

    def integer(self, name: str, low: float = -math.inf, high: float = math.inf) -> int | None:
        value = self.get(name)
        if isinstance(value, float) and value.is_integer():  # some clients have only one kind of number
            value = int(value)
        if value is None or (type(value) is int and low <= value <= high):
            return value
        return self.invalid(
            name, "a positive integer" if (low, high) == (1, math.inf) else f"an integer{_bounds(low, high)}"
        )

    def number(self, name: str, low: float, high: float) -> float | None:
        value = self.get(name)
        if value is None or (type(value) in (int, float) and low <= value <= high):
            return None if value is None else float(value)
        return self.invalid(name, f"a number{_bounds(low, high)}")

    def object(self, name: str, *, required: bool = False) -> "Fields":
        if required and name not in self:
            self.invalid(name, "an object")
        return Fields(self._typed(name, dict, "an object") or {}, self.path(name))

    def objects(self, name: str, limit: int) -> list["Fields"]:
        members = self._typed(name, list, "a list of objects") or []
        if len(members) > limit:
            self.refuse(name, f"may have {limit} members at most, got {len(members)}")
        named = Fields({f"{name}[{index}]": member for index, member in enumerate(members)}, self._path)
        return [named.object(key, required=True) for key in named.values]

    def token_ids(self, name: str, value: Any, count: int) -> list[int]:
        if not isinstance(value, list) or not all(type(token) is int and 0 <= token < count for token in value):
            self.invalid(name, f"a list of token ids from 0 to {count - 1}")
        return value

    def _typed(self, name: str, kind: type[_T], expected: str) -> _T | None:
        value = self.get(name)
        return value if value is None or isinstance(value, kind) else self.invalid(name, expected)


def shown(value: Any) -> str:
    text = json.dumps(value[:80] if isinstance(value, str | list) else value, default=repr)
    return text if len(text) <= 80 else text[:77] + "..."


def _bounds(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of {low:g} or more"
    return f" from {low:g} to {high:g}"
