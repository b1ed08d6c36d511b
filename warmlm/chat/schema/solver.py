"""Works out the shapes that a schema allows, through its references and its logical keywords.

Every value of a shape fits the schema. The reverse holds too, except under `oneOf`, `not` and `if`, where
values are left out if a grammar can't tell them from invalid ones.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

from warmlm.chat.schema import keywords
from warmlm.chat.schema.document import Document, Node, Nodes
from warmlm.chat.schema.limits import Budget, SchemaError
from warmlm.chat.schema.native import Strings
from warmlm.chat.schema.patterns import none_of
from warmlm.chat.schema.shapes import EVERYTHING, NOTHING, Scalar, Shape, constant_schema, kind_of, scalars

_UNSUPPORTED = {
    "array": ("contains", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
    "object": ("unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_BARE_REFERENCE = {"$ref", "title", "description", "default"}
_WAYS_TO_DIFFER = 12  # kept for one option of a oneOf; their number multiplies with each rival
_COMPARED_DEPTH = 3


class Solver:
    """Solves one document. A `loose` solver ignores exclusions, so its shapes cover at least every valid value."""

    def __init__(self, document: Document, budget: Budget, strings: Strings, *, loose: bool = False) -> None:
        self._document = document
        self._budget = budget
        self._strings = strings
        self._is_loose = loose
        self._loose = self if loose else Solver(document, budget, strings, loose=True)
        self._known: dict[Nodes, list[Shape]] = {}
        # zod names the draft, in which \w is ASCII. pydantic names none, and reads \w as Unicode.
        self._ascii_words = "$schema" in document.root

    def shapes(self, nodes: Nodes) -> list[Shape]:
        if nodes not in self._known:
            shapes = list(EVERYTHING)
            for node in nodes:
                shapes = self._apply(shapes, node)
            self._known[nodes] = shapes
        return self._known[nodes]

    def simplified(self, nodes: Nodes) -> Nodes:
        """Drops nodes that say nothing and follows bare references, so that equal subschemas are written once."""
        followed = []
        for node in nodes:
            if not node.negated and "$ref" in node.keywords and node.keywords.keys() <= _BARE_REFERENCE:
                node = self._document.target(node)
            if node.negated or node.schema is not True:
                followed.append(node)
        return tuple(dict.fromkeys(followed))

    def values(self, shape: Shape) -> list[Scalar]:
        """Returns those of the shape's `values` that fit the rest of it."""
        values = shape.values or ()
        self._budget.spend(len(values))
        if shape.kind == "number":
            return [value for value in values if isinstance(value, int | float) and shape.holds(value)]
        if shape.kind == "string":
            sized = [text for text in map(str, values) if shape.min_size <= len(text) <= shape.max_size]
            return [text for text in sized if self._matches(shape.patterns, text)]
        return list(values)

    def property_nodes(self, shape: Shape, name: str) -> Nodes:
        """Returns all that an object's value for this key must fit."""
        nodes = list(shape.properties.get(name, ()))
        for rule in shape.key_rules:
            matched = [node for patterns, node in rule.patterns.items() if self._matches(patterns, name)]
            nodes += matched if matched or name in rule.named else [rule.additional]
        return tuple(nodes)

    def allows_text(self, nodes: Nodes, text: str) -> bool:
        strings = [shape for shape in self.shapes(nodes) if shape.kind == "string"]
        return any(self.values(shape.among([text])) for shape in strings)

    def _matches(self, patterns: tuple[str, ...], text: str) -> bool:
        return not patterns or self._strings.fits(Shape("string", patterns=patterns).string_schema(), text)

    def _apply(self, shapes: list[Shape], node: Node) -> list[Shape]:
        if node.negated:
            return self._exclude(shapes, node.opposite())
        if node.schema is False:
            return []
        with self._budget.deeper():
            types = keywords.types_of(node)
            integers = "number" not in types and "integer" in types
            shapes = [
                replace(shape, integer=True) if shape.kind == "number" and integers else shape
                for shape in shapes
                if shape.kind in types or (shape.kind == "number" and integers)
            ]
            # The order of the keywords gives the order of the properties. Exclusions come last, when most is known.
            for keyword in sorted(node.keywords, key=lambda name: name in ("not", "if", *_DEPENDENCIES)):
                if shapes:
                    shapes = self._possible(self._apply_keyword(shapes, node, keyword))
            return shapes

    def _apply_keyword(self, shapes: list[Shape], node: Node, keyword: str) -> Iterable[Shape]:
        match keyword:
            case "$ref":
                return self._apply(shapes, self._document.target(node))
            case "allOf":
                for member in node.children(keyword):
                    shapes = self._apply(shapes, member)
                return shapes
            case "anyOf":
                return [shape for member in node.children(keyword) for shape in self._apply(shapes, member)]
            case "oneOf":
                return self._one_of(shapes, node)
            case "const" | "enum":
                return self._among(shapes, _constants(node, keyword))
            case "not":
                kept = self._exclude(shapes, node.child(keyword))
                if not kept and node.child(keyword).keywords.keys() & {"pattern", "multipleOf", "format"}:
                    raise SchemaError("not can't exclude a format, a multipleOf or this pattern")
                return kept
            case "if":
                met = self._apply(self._apply(shapes, node.child("if")), node.child("then"))
                return met + self._apply(self._exclude(shapes, node.child("if")), node.child("else"))
            case _ if keyword in _DEPENDENCIES and not self._is_loose:
                for name, needs in node.members(keyword).items():
                    shapes = self._possible(each for shape in shapes for each in self._depend(shape, name, needs))
                return shapes
        if not self._is_loose and any(keyword in _UNSUPPORTED.get(shape.kind, ()) for shape in shapes):
            raise SchemaError(f"the keyword {keyword} is not supported")
        return [keywords.restrict(shape, node, keyword, ascii_words=self._ascii_words) for shape in shapes]

    def _possible(self, shapes: Iterable[Shape]) -> list[Shape]:
        kept = []
        for shape in shapes:
            self._budget.spend(3 + (len(shape.properties) + len(shape.required) + len(shape.prefix)) // 8)
            if not shape.is_contradictory:
                kept.append(shape)
        return kept

    def _among(self, shapes: list[Shape], values: list[object]) -> Iterator[Shape]:
        for shape in shapes:
            self._budget.spend(len(values) // 4)
            if shape.kind not in ("array", "object"):
                yield shape.among(scalars(values, shape.kind))
                continue
            for value in values:
                if kind_of(value) == shape.kind:
                    yield from self._apply([shape], constant_schema(value))

    def _depend(self, shape: Shape, name: str, needs: Node) -> list[Shape]:
        if shape.kind != "object":
            return [shape]
        if isinstance(needs.schema, list | str):
            needs = Node({"required": needs.schema})
            if set(needs.names("required")) <= set(shape.required):
                return [shape]
        return [shape.with_properties({name: NOTHING}), *self._apply([shape.requiring(name)], needs)]

    def _one_of(self, shapes: list[Shape], node: Node) -> Iterator[Shape]:
        options = node.children("oneOf")
        discriminator = node.keywords.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, Mapping) else None
        if isinstance(tag, str) and not self._is_loose:  # pydantic needs the tag even if it has a default
            shapes = [shape.requiring(tag) if shape.kind == "object" else shape for shape in shapes]
        for index, option in enumerate(options):
            for shape in self._apply(shapes, option):
                parts = [shape]
                for rival in options[:index] + options[index + 1 :]:
                    parts = self._exclude(parts, rival)[:_WAYS_TO_DIFFER]
                yield from parts

    def _exclude(self, shapes: list[Shape], node: Node) -> list[Shape]:
        """Returns the parts of the shapes that don't fit the node."""
        if self._is_loose:
            return shapes
        kept = []
        for shape in shapes:
            if all(self._disjoint(shape, other, _COMPARED_DEPTH) for other in self._loose.shapes((node,))):
                kept.append(shape)
                continue
            with self._budget.deeper():
                parts = (part for keyword in node.keywords for part in self._violations(shape, node, keyword))
                possible = (part for part in self._possible(parts) if not self._is_empty(part))
                kept += self._simplest(shape, node) or islice(possible, 4 * _WAYS_TO_DIFFER)
        return kept

    def _simplest(self, shape: Shape, node: Node) -> list[Shape]:
        """Excludes the node by forbidding a key that it requires and the shape doesn't list, which loses few values."""
        if shape.kind == "object" and shape.properties:
            for name in node.names("required"):
                if name not in shape.properties and name not in shape.required:
                    return [shape.with_properties({name: NOTHING})]
        return []

    def _violations(self, shape: Shape, node: Node, keyword: str) -> Iterable[Shape]:
        match keyword:
            case "$ref":
                return self._exclude([shape], self._document.target(node))
            case "allOf":
                return [part for member in node.children(keyword) for part in self._exclude([shape], member)]
            case "anyOf" | "oneOf":
                parts = [shape]
                for member in node.children(keyword):
                    parts = self._exclude(parts, member)[:_WAYS_TO_DIFFER]
                return parts
            case "not":
                return self._apply([shape], node.child(keyword))
            case "const" | "enum":
                return self._other_than(shape, _constants(node, keyword))
            case "pattern" if shape.kind == "string" and shape.values is not None:
                matching = keywords.restrict(shape, node, keyword, ascii_words=self._ascii_words)
                return self._other_than(shape, list(self.values(matching)))
        return keywords.violations(shape, node, keyword, ascii_words=self._ascii_words)

    def _other_than(self, shape: Shape, values: list[object]) -> list[Shape]:
        self._budget.spend(len(values))
        excluded = set(scalars(values, shape.kind))
        if shape.values is not None:
            return [shape.among(value for value in shape.values if value not in excluded)]
        if shape.kind == "string":
            return [shape.matching(none_of(sorted(map(str, excluded))))]
        parts = [shape]
        if shape.kind == "number":
            for number in sorted(value for value in excluded if isinstance(value, int | float)):
                above = parts.pop()
                parts += [above.at_most(number, exclusive=True), above.at_least(number, exclusive=True)]
            return parts
        for value in values:
            if kind_of(value) == shape.kind:
                parts = self._exclude(parts, constant_schema(value))
        return parts

    def _is_empty(self, shape: Shape) -> bool:
        members = [self.property_nodes(shape, name) for name in shape.required]
        members += [shape.item(index) for index in range(min(shape.min_size, len(shape.prefix) + 1))]
        return not all(self.shapes(nodes) for nodes in members)

    def _disjoint(self, first: Shape, second: Shape, depth: int) -> bool:
        """Returns True only if no value fits both."""
        self._budget.spend()
        if first.kind != second.kind:
            return True
        if first.values is not None and second.values is not None:
            self._budget.spend((len(first.values) + len(second.values)) // 32)
            if set(first.values).isdisjoint(second.values):
                return True
        if first.kind == "object":
            names = dict.fromkeys(first.required + second.required)
            pairs = ((self.property_nodes(first, name), self.property_nodes(second, name)) for name in names)
            if depth and any(self._disjoint_nodes(one, other, depth - 1) for one, other in pairs):
                return True
        both = replace(
            first.sized(second.min_size, second.max_size),
            values=second.values if first.values is None else first.values,
            minimum=max(first.minimum, second.minimum),
            negated_maximum=max(first.negated_maximum, second.negated_maximum),
            integer=first.integer or second.integer,
            patterns=first.all_patterns + second.all_patterns,
        )
        if both.is_contradictory:
            return True
        if both.values is not None:
            return not self.values(both)
        if both.kind == "array" and both.min_size and depth:
            return self._disjoint_nodes(first.item(0), second.item(0), depth - 1)
        return bool(both.patterns) and not self._strings.exist(both.string_schema())

    def _disjoint_nodes(self, first: Nodes, second: Nodes, depth: int) -> bool:
        others = self._loose.shapes(second)
        return all(self._disjoint(one, other, depth) for one in self._loose.shapes(first) for other in others)


def _constants(node: Node, keyword: str) -> list[object]:
    return [node.keywords["const"]] if keyword == "const" else node.array("enum")
