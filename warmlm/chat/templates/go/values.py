"""Defines the Go values that JSON's types can't stand for, and prints values as Go does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

Value = Any  # what `json.loads` returns, or one of the classes here

_ESCAPED_IN_JSON = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
_ENCODER = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True, eq=False)
class Struct:
    """Has fixed fields, is always true, and prints as JSON.

    Templates write `{{ .Function }}` for a tool's JSON. Some versions of Ollama print Go's struct syntax there.
    """

    fields: Mapping[str, Value]
    in_json: Mapping[str, Value]  # JSON may name the fields differently, and leave some out


class JsonMap(dict[str, Value]):
    """A map that prints as JSON."""


class Slice:
    """A view of a list. Templates slice the messages once for each message, so copies would be quadratic."""

    def __init__(self, items: Sequence[Value], indexes: range | None = None) -> None:
        self.items = items
        self._indexes = range(len(items)) if indexes is None else indexes

    def __len__(self) -> int:
        return len(self._indexes)

    def __iter__(self) -> Iterator[Value]:
        return (self.items[index] for index in self._indexes)

    def __getitem__(self, index: int) -> Value:
        return self.items[self._indexes[index]]

    def between(self, start: int, stop: int) -> Self:
        return type(self)(self.items, self._indexes[start:stop])


class JsonSlice(Slice):
    """A slice that prints as JSON."""


class TypeNames(Slice):
    """Holds a schema's `type`. A single name prints with no brackets."""


def type_name(value: Value) -> str:
    """Names a value's type for an error."""
    names = {str: "a string", bool: "a boolean", int: "an integer", float: "a float", Struct: "a struct"}
    if value is None:
        return "a missing value"
    return names.get(type(value), "a map" if isinstance(value, dict) else "a list")


def field_of(value: Value, name: str) -> Value:
    if isinstance(value, Struct) and name in value.fields:
        return value.fields[name]
    if name == "String" and isinstance(value, Struct | JsonMap | JsonSlice | TypeNames):
        return to_text(value)
    if isinstance(value, dict):
        return value.get(name)
    if value is None:
        return None
    raise ValueError(f"{type_name(value)} has no field {name}")


def to_text(value: Value) -> str:
    """Formats a value as Go's `%v` does."""
    if isinstance(value, str):
        return value
    if isinstance(value, Struct | JsonMap | JsonSlice | int):
        return to_json(value)
    if isinstance(value, TypeNames) and len(value) < 2:
        return "".join(value)
    if isinstance(value, Slice | list):
        return "[" + " ".join(map(to_text, value)) + "]"
    if isinstance(value, dict):
        return "map[" + " ".join(f"{key}:{to_text(value[key])}" for key in sorted(value)) + "]"
    if isinstance(value, float):
        return _float_text(value, plain_exponents=range(-4, 6), exponent_digits=2)
    return "<nil>"


def to_json(value: Value) -> str:
    """Serialises as Go does: with no spaces, with a map's keys sorted, and with HTML's characters escaped."""
    return _json(value).translate(_ESCAPED_IN_JSON)


def _json(value: Value) -> str:
    if isinstance(value, Struct | dict):
        members = sorted(value.items()) if isinstance(value, dict) else value.in_json.items()
        return "{" + ",".join(f"{_json(key)}:{_json(member)}" for key, member in members) + "}"
    if isinstance(value, Slice) and not value.items:
        return "null"  # Go's nil slice
    if isinstance(value, TypeNames) and len(value) == 1:
        return _json(value[0])
    if isinstance(value, Slice | list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, float):
        return _float_text(value, plain_exponents=range(-6, 21), exponent_digits=1)
    return _ENCODER.encode(value)


def _float_text(value: float, plain_exponents: range, exponent_digits: int) -> str:
    number = Decimal(repr(value)).normalize()
    exponent = number.adjusted()
    if exponent in plain_exponents:
        return f"{number:f}"
    return f"{number.scaleb(-exponent):f}e{exponent:+0{exponent_digits + 1}d}"
