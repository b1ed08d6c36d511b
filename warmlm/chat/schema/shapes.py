"""Defines a shape: what a schema asks of one JSON type, with no alternatives and no references left in it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, TypeVar

from warmlm.chat.schema.document import Node, Nodes

Kind = Literal["null", "boolean", "number", "string", "array", "object"]
Scalar = None | bool | int | float | str

Member = TypeVar("Member")

NOTHING = Node(False)


@dataclass(frozen=True)
class KeyRule:
    """What one subschema asks of the keys that its `properties` may not name."""

    named: frozenset[str]
    patterns: Mapping[tuple[str, ...], Node]  # by the translated pattern
    additional: Node


@dataclass(frozen=True)
class Shape:
    kind: Kind
    values: tuple[Scalar, ...] | None = None  # the only ones allowed
    min_size: int = 0  # in characters, items or properties
    max_size: float = math.inf

    # For numbers. The flag is set if the bound is exclusive, so that the tighter bound is the greater tuple.
    minimum: tuple[float, bool] = (-math.inf, False)
    negated_maximum: tuple[float, bool] = (-math.inf, False)
    integer: bool = False
    multiples: tuple[float, ...] = ()

    # For strings.
    patterns: tuple[str, ...] = ()
    format: str | None = None  # as a pattern

    # For arrays.
    prefix: tuple[Nodes, ...] = ()
    items: Nodes = ()
    unique: bool = False

    # For objects.
    properties: Mapping[str, Nodes] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    key_rules: tuple[KeyRule, ...] = ()
    names: Nodes = ()

    def at_least(self, bound: float, *, exclusive: bool) -> "Shape":
        return replace(self, minimum=max(self.minimum, (bound, exclusive)))

    def at_most(self, bound: float, *, exclusive: bool) -> "Shape":
        return replace(self, negated_maximum=max(self.negated_maximum, (-bound, exclusive)))

    def sized(self, low: int = 0, high: float = math.inf) -> "Shape":
        return replace(self, min_size=max(self.min_size, low), max_size=min(self.max_size, high))

    def among(self, values: Iterable[Scalar]) -> "Shape":
        allowed = dict.fromkeys(values)
        kept = allowed if self.values is None else [value for value in self.values if value in allowed]
        return replace(self, values=tuple(kept))

    def matching(self, *patterns: str) -> "Shape":
        return replace(self, patterns=joined(self.patterns, patterns))

    def requiring(self, *names: str) -> "Shape":
        return replace(self, required=joined(self.required, names))

    def with_properties(self, members: Mapping[str, Node]) -> "Shape":
        added = {name: joined(self.properties.get(name, ()), (node,)) for name, node in members.items()}
        return replace(self, properties={**self.properties, **added})

    def with_items(self, prefix: list[Node], rest: Node) -> "Shape":
        length = max(len(prefix), len(self.prefix))
        padded = prefix + [rest] * (length - len(prefix))
        merged = tuple(joined(self.item(index), (node,)) for index, node in enumerate(padded))
        return replace(self, prefix=merged, items=joined(self.items, (rest,)))

    def item(self, index: int) -> Nodes:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def string_schema(self) -> dict[str, object]:
        """Writes the rules for a string, other than its `values`, as llguidance takes them."""
        schema: dict[str, object] = {"type": "string", **self.size_keywords("Length")}
        if self.all_patterns:
            schema["allOf"] = [{"type": "string", "pattern": pattern} for pattern in self.all_patterns]
        return schema

    @property
    def all_patterns(self) -> tuple[str, ...]:
        """The patterns to match. The format counts only without `values` and patterns, which are more exact."""
        stands_alone = self.format is not None and self.values is None and not self.patterns
        return (str(self.format),) if stands_alone else self.patterns

    def size_keywords(self, noun: str) -> dict[str, object]:
        keywords: dict[str, object] = {f"min{noun}": self.min_size} if self.min_size else {}
        if self.max_size < 2**31 - 1:  # Java and Go write their largest integer for "no limit"
            keywords[f"max{noun}"] = self.max_size
        return keywords

    def holds(self, number: float) -> bool:
        """Says whether a number is within the bounds, and a multiple of what it must be."""
        if (number, False) < self.minimum or (-number, False) < self.negated_maximum:
            return False
        steps = (*self.multiples, 1) if self.integer else self.multiples
        return all(Fraction(str(number)) % Fraction(str(step)) == 0 for step in steps)

    @property
    def is_contradictory(self) -> bool:
        """Looks only at the shape itself, and not into its items or properties."""
        low, low_exclusive = self.minimum
        negated_high, high_exclusive = self.negated_maximum
        if low > -negated_high or (low == -negated_high and (low_exclusive or high_exclusive)):
            return True
        if self.values == () or max(self.min_size, len(self.required)) > self.max_size:
            return True
        return any(NOTHING in self.properties.get(name, ()) for name in self.required)


EVERYTHING = (
    Shape("null", values=(None,)),
    Shape("boolean", values=(True, False)),
    Shape("number"),
    Shape("string"),
    Shape("array"),
    Shape("object"),
)


def kind_of(value: object) -> Kind:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
        case Mapping():
            return "object"
    return "array"


def scalars(values: Iterable[object], kind: Kind) -> list[Scalar]:
    return [value for value in values if isinstance(value, Scalar) and kind_of(value) == kind]


def constant_schema(value: object) -> Node:
    """Returns the schema that only this array or object fits."""
    if isinstance(value, Mapping):
        properties = {name: {"const": member} for name, member in value.items()}
        return Node({"properties": properties, "required": list(value), "additionalProperties": False})
    assert isinstance(value, list | tuple)
    return Node({"prefixItems": [{"const": item} for item in value], "minItems": len(value), "maxItems": len(value)})


def joined(first: tuple[Member, ...], second: tuple[Member, ...]) -> tuple[Member, ...]:
    return tuple(dict.fromkeys(first + second))
