"""Reads the keywords of a schema with their types checked, and finds what a `$ref` points to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote, urldefrag, urljoin

from warmlm.chat.schema.limits import SchemaError
from warmlm.json_types import Json, JsonObject

_ROOT_URI = "https://schema.invalid/root"  # relative ids need a base, which is never fetched


@dataclass(frozen=True, eq=False)
class Node:
    """A subschema that a value must fit or, if it is negated, must not fit."""

    schema: object
    negated: bool = False

    def __hash__(self) -> int:
        return hash((id(self.schema), self.negated))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and other.schema is self.schema and other.negated == self.negated

    def opposite(self) -> "Node":
        return Node(self.schema, not self.negated)

    @property
    def keywords(self) -> JsonObject:
        if isinstance(self.schema, bool):
            return {}
        if not isinstance(self.schema, dict):
            raise SchemaError(f"a schema must be an object or a boolean, got {self.schema!r:.60}")
        return self.schema

    def child(self, keyword: str) -> "Node":
        return Node(self.keywords.get(keyword, True))

    def array(self, keyword: str) -> list[object]:
        value = self.keywords.get(keyword, [])
        if not isinstance(value, list | tuple):
            raise _mistyped(keyword, "an array", value)
        return list(value)

    def children(self, keyword: str) -> list["Node"]:
        return [Node(schema) for schema in self.array(keyword)]

    def members(self, keyword: str) -> dict[str, "Node"]:
        value = self.keywords.get(keyword, {})
        if not isinstance(value, Mapping):
            raise _mistyped(keyword, "an object", value)
        return {name: Node(schema) for name, schema in value.items()}

    def names(self, keyword: str) -> list[str]:
        """Reads a keyword that holds a string or an array of them."""
        value = self.keywords.get(keyword)
        values = [value] if isinstance(value, str) else self.array(keyword)
        names = [name for name in values if isinstance(name, str)]
        if len(names) < len(values):
            raise _mistyped(keyword, "an array of strings", value)
        return names

    def text(self, keyword: str) -> str:
        value = self.keywords[keyword]
        if not isinstance(value, str):
            raise _mistyped(keyword, "a string", value)
        return value

    def number(self, keyword: str) -> float:
        value = self.keywords[keyword]
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise _mistyped(keyword, "a number", value)
        return value

    def count(self, keyword: str) -> int:
        value = self.number(keyword)
        if value < 0 or value % 1:
            raise _mistyped(keyword, "an integer of 0 or more", value)
        return int(value)


Nodes = tuple[Node, ...]  # a value must fit all of them


def _mistyped(keyword: str, wanted: str, value: object) -> SchemaError:
    return SchemaError(f"{keyword} must be {wanted}, got {value!r:.60}")


class Document:
    """A whole schema. References are resolved inside it, and nothing is fetched."""

    def __init__(self, root: JsonObject) -> None:
        self.root = root

    def target(self, node: Node) -> Node:
        """Returns the subschema that the node's `$ref` points to."""
        reference = node.text("$ref")
        bases, resources = self._index
        uri = _join(bases.get(id(node.schema), bases[id(self.root)]), reference)
        if uri in resources:
            return Node(resources[uri])
        address, _, pointer = uri.partition("#")
        try:
            return Node(_follow(resources[address], unquote(pointer)))
        except (LookupError, ValueError):
            raise SchemaError(f"$ref {reference!r:.200} points to nothing inside the schema") from None

    def target_or_none(self, schema: JsonObject) -> Json:
        """Returns what a subschema's `$ref` points to, or None if the reference is broken."""
        try:
            return self.target(Node(schema)).schema
        except SchemaError:
            return None

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, object]]:
        """Gives the base URI of each object by its id, and each subschema that has a URI of its own."""
        bases: dict[int, str] = {}
        resources: dict[str, object] = {_ROOT_URI: self.root}
        pending: list[tuple[object, str]] = [(self.root, _ROOT_URI)]
        while pending:
            value, base = pending.pop()
            if isinstance(value, list):
                pending += [(item, base) for item in value]
            elif isinstance(value, Mapping):
                # Before draft 6 the keyword was `id`, which later schemas use as a plain annotation.
                name = value.get("$id", value.get("id") if self._is_draft_4 else None)
                if isinstance(name, str):
                    uri = _join(base, name)
                    resources.setdefault(uri.removesuffix("#"), value)
                    base = urldefrag(uri).url
                    resources.setdefault(base, value)
                if isinstance(value.get("$anchor"), str):
                    resources[f"{base}#{value['$anchor']}"] = value
                bases[id(value)] = base
                pending += [(member, base) for member in value.values()]
        return bases, resources

    @cached_property
    def _is_draft_4(self) -> bool:
        return "draft-04" in str(self.root.get("$schema"))


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop a base such as urn:example
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        raise SchemaError(f"{reference!r:.200} is not a URI") from None


def _follow(value: object, pointer: str) -> object:
    if pointer and not pointer.startswith("/"):
        raise LookupError(pointer)
    for step in pointer.split("/")[1:]:
        if isinstance(value, Mapping):
            value = value[step.replace("~1", "/").replace("~0", "~")]
        elif isinstance(value, list):
            value = value[int(step)]
        else:
            raise LookupError(step)
    return value
