"""Applies the keywords that need no alternatives to a shape, and lists the ways to break them."""

from collections.abc import Iterator
from dataclasses import replace

from warmlm.chat.schema.document import Node
from warmlm.chat.schema.formats import DURATION_LOOKAHEADS, format_pattern
from warmlm.chat.schema.limits import SchemaError
from warmlm.chat.schema.patterns import complement, translate
from warmlm.chat.schema.shapes import NOTHING, KeyRule, Kind, Shape, joined

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_SIZE_NOUNS: dict[Kind, str] = {"string": "Length", "array": "Items", "object": "Properties"}
_ANYTHING = Node(True)


def types_of(node: Node) -> list[str]:
    types = node.names("type") if "type" in node.keywords else list(_TYPES)
    for name in types:
        if name not in _TYPES:
            raise SchemaError(f"type must be one of {', '.join(_TYPES)}, got {name!r:.60}")
    return types


def restrict(shape: Shape, node: Node, keyword: str, *, ascii_words: bool) -> Shape:
    """Applies one keyword. A keyword for another type, or one that is only an annotation, changes nothing."""
    noun = _SIZE_NOUNS.get(shape.kind)
    if noun and keyword == f"min{noun}":
        return shape.sized(low=node.count(keyword))
    if noun and keyword == f"max{noun}":
        return shape.sized(high=node.count(keyword))
    match shape.kind, keyword:
        case "number", "minimum" | "exclusiveMinimum" if _is_bound(node, keyword):
            return shape.at_least(node.number(keyword), exclusive=_is_exclusive(node, keyword))
        case "number", "maximum" | "exclusiveMaximum" if _is_bound(node, keyword):
            return shape.at_most(node.number(keyword), exclusive=_is_exclusive(node, keyword))
        case "number", "multipleOf":
            if node.number(keyword) <= 0:
                raise SchemaError("multipleOf must be greater than 0")
            return replace(shape, multiples=joined(shape.multiples, (node.number(keyword),)))
        case "string", "pattern":
            return shape.matching(*_patterns(node, ascii_words))
        case "string", "format":
            pattern = format_pattern(node.text(keyword), node.keywords.get("maxLength"))
            return replace(shape, format=pattern or shape.format)
        case "array", "items" | "prefixItems":
            return shape.with_items(*_items(node))
        case "array", "uniqueItems" if node.keywords[keyword]:
            return replace(shape, unique=True)
        case "object", "properties":
            return shape.with_properties(node.members(keyword))
        case "object", "required":
            return shape.requiring(*node.names(keyword))
        case "object", "propertyNames":
            return replace(shape, names=joined(shape.names, (node.child(keyword),)))
        case "object", "patternProperties":
            return replace(shape, key_rules=(*shape.key_rules, _key_rule(node, ascii_words)))
        case "object", "additionalProperties" if "patternProperties" not in node.keywords:
            return replace(shape, key_rules=(*shape.key_rules, _key_rule(node, ascii_words)))
    return shape


def violations(shape: Shape, node: Node, keyword: str, *, ascii_words: bool) -> Iterator[Shape]:
    """Gives parts of the shape that break one keyword. A part that no shape can describe is left out."""
    noun = _SIZE_NOUNS.get(shape.kind)
    if noun and keyword == f"min{noun}":
        yield shape.sized(high=node.count(keyword) - 1)
    if noun and keyword == f"max{noun}":
        yield shape.sized(low=node.count(keyword) + 1)
    match shape.kind, keyword:
        case "number", "minimum" | "exclusiveMinimum" if _is_bound(node, keyword):
            yield shape.at_most(node.number(keyword), exclusive=not _is_exclusive(node, keyword))
        case "number", "maximum" | "exclusiveMaximum" if _is_bound(node, keyword):
            yield shape.at_least(node.number(keyword), exclusive=not _is_exclusive(node, keyword))
        case "string", "pattern":
            others = complement(node.text(keyword), ascii_words=ascii_words)
            if others is not None:
                yield shape.matching(others)
        case "array", "items" | "prefixItems":
            prefix, rest = _items(node)
            for index, item in enumerate([*prefix, rest]):
                yield shape.with_items([_ANYTHING] * index + [item.opposite()], _ANYTHING).sized(low=index + 1)
        case "object", "required":
            for name in node.names(keyword):
                yield shape.with_properties({name: NOTHING})
        case "object", "properties":
            for name, member in node.members(keyword).items():
                yield shape.with_properties({name: member.opposite()}).requiring(name)
        case "object", "additionalProperties" if "patternProperties" not in node.keywords:
            named = node.members("properties")
            for name in shape.properties:
                if name not in named:
                    yield shape.with_properties({name: node.child(keyword).opposite()}).requiring(name)


def _is_bound(node: Node, keyword: str) -> bool:
    """In draft 4, `exclusiveMinimum` is a flag on `minimum`."""
    return not (keyword.startswith("exclusive") and isinstance(node.keywords[keyword], bool))


def _is_exclusive(node: Node, keyword: str) -> bool:
    return keyword.startswith("exclusive") or node.keywords.get(f"exclusive{keyword.capitalize()}") is True


def _patterns(node: Node, ascii_words: bool) -> tuple[str, ...]:
    pattern = node.text("pattern")
    if node.keywords.get("format") == "duration" and DURATION_LOOKAHEADS[0] in pattern:
        for lookahead in DURATION_LOOKAHEADS:
            pattern = pattern.replace(lookahead, "")
        return (*translate(pattern, ascii_words=ascii_words), str(format_pattern("duration", None)))
    return translate(pattern, ascii_words=ascii_words)


def _items(node: Node) -> tuple[list[Node], Node]:
    if isinstance(node.keywords.get("items"), list):  # a tuple, as drafts before 2020 write it
        return node.children("items"), node.child("additionalItems")
    return node.children("prefixItems"), node.child("items")


def _key_rule(node: Node, ascii_words: bool) -> KeyRule:
    members = node.members("patternProperties")
    patterns = {translate(pattern, ascii_words=ascii_words): member for pattern, member in members.items()}
    return KeyRule(frozenset(node.members("properties")), patterns, node.child("additionalProperties"))
