"""Writes shapes as a flat schema, in the part of JSON Schema that llguidance enforces exactly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from warmlm.chat.schema.document import Document, Node, Nodes
from warmlm.chat.schema.limits import MAX_LITERAL_LENGTH, MAX_PROPERTIES, Budget, SchemaError
from warmlm.chat.schema.native import Strings
from warmlm.chat.schema.shapes import EVERYTHING, NOTHING, KeyRule, Scalar, Shape
from warmlm.chat.schema.solver import Solver
from warmlm.json_types import JsonObject

Flat = dict[str, object]

# llguidance ignores this keyword. `unique.py` enforces it while the reply is generated.
UNIQUE = "x-unique"

# llguidance holds a bound as a double, and then as an int64. This is exact as both.
_LARGEST_BOUND = 92 * 10**17
_LARGEST_CONSTANT = 2**53
_LARGEST_MIN_SIZE = 100_000


class Writer:
    """Writes one schema. Each subschema goes to `$defs` once, and None stands for one that nothing fits."""

    def __init__(self, schema: JsonObject) -> None:
        self._root = (Node(schema),)
        self._budget = Budget()
        self._strings = Strings(self._budget)
        self._solver = Solver(Document(schema), self._budget, self._strings)
        self._written: dict[Nodes, Flat | None] = {}
        self._definitions: dict[str, Flat | bool] = {}
        self.has_unique_items = False

    def write(self) -> Flat:
        root = self._reference(self._root, "")
        if root is None:
            raise self._impossible(self._root)
        return {**root, "$defs": self._definitions}

    def strings(self) -> list[Shape]:
        """Returns the shapes of the strings that the schema allows, with their `values` checked."""
        shapes = [shape for shape in self._solver.shapes(self._root) if shape.kind == "string"]
        checked = [shape if shape.values is None else shape.among(self._solver.values(shape)) for shape in shapes]
        return [shape for shape in checked if self._shape(shape, "") is not None]

    def _impossible(self, nodes: Nodes) -> SchemaError:
        """Follows required properties down to the one that nothing fits."""
        path: list[str] = []
        seen = {nodes}
        while True:
            members = [
                (name, self._solver.simplified(self._solver.property_nodes(shape, name)))
                for shape in self._solver.shapes(nodes)
                for name in shape.required
            ]
            culprits = [each for each in members if each[1] not in seen and self._written.get(each[1], {}) is None]
            if not culprits:
                return SchemaError("no value fits it, or none that a grammar can tell from the rest", ".".join(path))
            name, nodes = culprits[0]
            seen.add(nodes)
            path.append(name)

    def _reference(self, nodes: Nodes, field: str) -> Flat | None:
        # The order of these calls is the order of llguidance's own recursion, so the depth limit holds for both.
        try:
            nodes = self._solver.simplified(nodes)
            if nodes in self._written:
                return self._written[nodes]
            if tuple(self._solver.shapes(nodes)) == EVERYTHING:
                return {}
            name = str(len(self._written))
            self._written[nodes] = {"$ref": f"#/$defs/{name}"}  # before the members, which may refer back
            with self._budget.deeper():
                definition = self._define(nodes, field)
        except SchemaError as error:
            raise SchemaError(error.reason, error.field or field) from None
        self._definitions[name] = False if definition is None else definition
        if definition is None:
            self._written[nodes] = None
        return self._written[nodes]

    def _member(self, nodes: Nodes, field: str) -> Flat | bool:
        reference = self._reference(nodes, field)
        return False if reference is None else reference

    def _define(self, nodes: Nodes, field: str) -> Flat | None:
        shapes = self._solver.shapes(nodes)
        written = [self._shape(part, field) for shape in shapes for part in self._counted(shape)]
        options = [option for option in written if option is not None]
        if len(options) > 1:
            return {"anyOf": options}
        return options[0] if options else None

    def _shape(self, shape: Shape, field: str) -> Flat | None:
        if shape.values is not None:
            values = self._solver.values(shape)
            return {"enum": [_checked(value) for value in values]} if values else None
        if shape.min_size > _LARGEST_MIN_SIZE:
            raise SchemaError(f"its least size is too large (the limit is {_LARGEST_MIN_SIZE})")
        if shape.kind == "number":
            return _number(shape)
        if shape.kind == "array":
            return self._array(shape, field)
        if shape.kind == "object":
            return self._object(shape, field)
        schema = shape.string_schema()
        return schema if not shape.all_patterns or self._strings.exist(schema) else None

    def _array(self, shape: Shape, field: str) -> Flat | None:
        if len(shape.prefix) > MAX_PROPERTIES:
            raise SchemaError(f"a tuple has too many items (the limit is {MAX_PROPERTIES})")
        prefix = [self._member(nodes, f"{field}[{index}]") for index, nodes in enumerate(shape.prefix)]
        items = self._member(shape.items, f"{field}[]")
        if False in [*prefix, items]:
            shape = shape.sized(high=[*prefix, items].index(False))
        if shape.unique and not prefix:
            choices = self._solver.shapes(shape.items)
            if all(choice.values is not None for choice in choices):
                distinct = {(each.kind, value) for each in choices for value in self._solver.values(each)}
                shape = shape.sized(high=len(distinct))
        if shape.is_contradictory:
            return None
        schema: Flat = {"type": "array", "prefixItems": prefix, "items": items, **shape.size_keywords("Items")}
        if shape.unique and shape.max_size > 1:
            self.has_unique_items = True
            schema[UNIQUE] = True
        return schema

    def _object(self, shape: Shape, field: str) -> Flat | None:
        names = self._names(shape)
        if len(names) > MAX_PROPERTIES:
            raise SchemaError(f"an object has too many properties (the limit is {MAX_PROPERTIES})")
        properties = {}
        for name, nodes in names.items():
            _checked(name)
            properties[name] = self._member(nodes, f"{field}.{name}" if field else name)
        if any(properties[name] is False for name in shape.required):
            return None
        patterns, additional = self._other_keys(shape)
        schema: Flat = {
            "type": "object",
            "properties": properties,
            "required": list(shape.required),
            "patternProperties": {pattern: self._member(nodes, f"{field}.*") for pattern, nodes in patterns.items()},
            "additionalProperties": self._member(additional, f"{field}.*"),
        }
        return schema | shape.size_keywords("Properties")

    def _names(self, shape: Shape) -> dict[str, Nodes]:
        """Returns what the value must fit for each key that the object names, in the order of the reply."""
        listed = [
            str(value)  # pydantic lists the keys of a dict[IntEnum, ...] as numbers
            for each in self._solver.shapes(shape.names)
            if each.kind in ("string", "number")
            for value in self._solver.values(each)
        ]
        allowed = set(listed)
        names = {}
        for name in dict.fromkeys([*shape.properties, *listed, *shape.required]):
            self._budget.spend()
            is_allowed = not shape.names or name in allowed or self._solver.allows_text(shape.names, name)
            names[name] = self._solver.property_nodes(shape, name) if is_allowed else (NOTHING,)
        return names

    def _other_keys(self, shape: Shape) -> tuple[dict[str, Nodes], Nodes]:
        """Returns what the values of the other keys must fit: those that match each pattern, and the rest."""
        patterns: dict[str, Nodes] = {}
        for key in dict.fromkeys(key for rule in shape.key_rules for key in rule.patterns):
            if len(key) > 1:
                raise SchemaError("a pattern in patternProperties has a lookahead")
            patterns[key[0]] = tuple(rule.patterns.get(key, rule.additional) for rule in shape.key_rules)
        additional = tuple(rule.additional for rule in shape.key_rules)
        if patterns and not shape.properties and all(node.schema is True for node in additional):
            additional = (NOTHING,)  # pydantic writes this for keys with a pattern, and reads no others
        free = [each for each in self._solver.shapes(shape.names) if each.kind == "string" and each.values is None]
        if Shape("string") in free:
            return patterns, additional
        if free and patterns:
            raise SchemaError("propertyNames can't be combined with patternProperties")
        by_name = {"|".join(map(_key_pattern, free)): additional} if free else {}
        return by_name, (NOTHING,)

    def _counted(self, shape: Shape) -> Iterator[Shape]:
        """Yields a shape for each allowed set of optional keys, since llguidance can count only unnamed keys."""
        if shape.kind != "object" or not shape.size_keywords("Properties"):
            yield shape
            return
        required = set(shape.required)
        optional = [name for name, nodes in self._names(shape).items() if name not in required and self._has(nodes)]
        if not optional:
            yield shape
            return
        missing = max(0, shape.min_size - len(required))
        room = shape.max_size - len(required)
        if missing > len(optional):
            yield shape.requiring(*optional)
            return
        uncounted = replace(shape, min_size=0, max_size=math.inf)
        if room < math.inf:
            closing = KeyRule(frozenset([*required, *optional]), {}, NOTHING)
            uncounted = replace(uncounted, key_rules=(*shape.key_rules, closing))
        for kept in combinations(optional, int(min(room, len(optional)))):
            narrowed = uncounted.with_properties(dict.fromkeys(set(optional) - set(kept), NOTHING))
            for chosen in combinations(kept, missing):
                self._budget.spend(10 * len(optional))
                yield narrowed.requiring(*chosen)

    def _has(self, nodes: Nodes) -> bool:
        return bool(self._solver.shapes(nodes))


def _key_pattern(shape: Shape) -> str:
    if not shape.all_patterns:
        return f"^(?s:.{{{shape.min_size},{shape.size_keywords('Length').get('maxLength', '')}}})$"
    if len(shape.all_patterns) > 1 or shape.size_keywords("Length"):
        raise SchemaError("propertyNames can have one pattern, one format or a length, but not several")
    return shape.all_patterns[0]


def _checked(value: Scalar) -> Scalar:
    if isinstance(value, str) and len(value) > MAX_LITERAL_LENGTH:
        raise SchemaError(f"a name or a constant is too long (the limit is {MAX_LITERAL_LENGTH} characters)")
    if isinstance(value, int | float) and abs(value) > _LARGEST_CONSTANT:
        raise SchemaError(f"a constant is too large (the limit is {_LARGEST_CONSTANT})")
    return value


def _number(shape: Shape) -> Flat | None:
    schema: Flat = {"type": "integer" if shape.integer else "number"}
    for name, sign, (bound, exclusive) in (("minimum", 1, shape.minimum), ("maximum", -1, shape.negated_maximum)):
        if bound == -math.inf:
            continue
        if bound > _LARGEST_BOUND:
            return None
        if shape.integer:
            bound = math.floor(bound) + 1 if exclusive else math.ceil(bound)
            exclusive = False
        inward = float(max(bound, -_LARGEST_BOUND))
        if inward < bound:
            inward = math.nextafter(inward, math.inf)
        schema[f"exclusive{name.capitalize()}" if exclusive else name] = sign * (
            int(inward) if inward.is_integer() else inward
        )
    if not all(1e-9 <= step <= 1e9 for step in shape.multiples):
        raise SchemaError("multipleOf is too small or too large (the limits are 1e-9 and 1e9)")
    if shape.multiples:
        schema["allOf"] = [{"multipleOf": step} for step in shape.multiples]
    return schema
