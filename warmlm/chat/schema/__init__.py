"""Turns a user's JSON Schema into rules of llguidance's Lark grammars.

No schema reaches native code as the user wrote it. `solver` resolves its references and logic into shapes,
and `writer` writes those as a flat schema of bounded size.
"""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark

from warmlm.chat.schema.limits import SchemaError, blaming
from warmlm.chat.schema.patterns import whole_match
from warmlm.chat.schema.shapes import Shape
from warmlm.chat.schema.writer import UNIQUE, Writer
from warmlm.json_types import JsonObject

__all__ = ["SchemaError", "arguments_schema", "blaming", "fits", "json_rule", "property_schema", "text_terminal"]


def json_rule(schema: JsonObject, *, separators: tuple[str, str] = (", ", ": ")) -> str:
    """Returns the right-hand side of a rule for the JSON that fits the schema.

    The spacing is fixed: blank space can't run away, and templates write past calls the same way, so they stay cached.
    """
    writer = Writer(schema)
    flat = writer.write()
    between_items, after_key = separators
    options = {"whitespace_flexible": False, "item_separator": between_items, "key_separator": after_key}
    mark = {UNIQUE: "inside"} if writer.has_unique_items else {}
    return "%json " + json.dumps({**mark, **flat, "x-guidance": options})


def fits(value: object, schema: JsonObject) -> bool:
    """Says whether a value is sure to fit a schema."""
    try:
        writer = Writer({**schema, "const": value})
        writer.write()
    except SchemaError:
        return False
    return not (writer.has_unique_items and _has_duplicates(value))  # The solver leaves uniqueItems to the sampler.


def text_terminal(schema: JsonObject) -> str | None:
    """Returns the right-hand side of a terminal for the schema's strings, unquoted. None means that any text fits."""
    shapes = Writer(schema).strings()
    if not shapes:
        raise SchemaError("no string fits it")
    if Shape("string") in shapes:
        return None
    return " | ".join(map(_text_option, shapes))


def arguments_schema(parameters: JsonObject) -> JsonObject:
    """Returns the schema of a tool's arguments. One that lists its parameters means only those, by default."""
    listed = parameters.get("properties")
    required = parameters.get("required")
    needed = required if isinstance(required, list) else []
    lists_all = isinstance(listed, Mapping) and all(isinstance(name, str) and name in listed for name in needed)
    combines = parameters.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}
    closed = {"additionalProperties": False} if lists_all and not combines else {}
    return {"type": "object", **closed, **parameters}


def property_schema(parameters: JsonObject, name: str) -> JsonObject:
    """Returns the schema of one of a tool's listed parameters, with its references still working."""
    step = name.replace("~", "~0").replace("/", "~1").replace("%", "%25")
    whole = {**parameters, "$id": "urn:parameters"}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"} if "$schema" in parameters else {}
    return {**draft, "$ref": f"urn:parameters#/properties/{step}", "$defs": {"parameters": whole}}


def _text_option(shape: Shape) -> str:
    if shape.values is not None:
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in shape.values)
    longest = shape.size_keywords("Length").get("maxLength", "")
    regexes = [*map(whole_match, shape.all_patterns), f"(?s:.{{{shape.min_size},{longest}}})"]
    return "(" + " & ".join(f"/{regex_to_lark(regex, 'd')}/" for regex in regexes) + ")"


def _has_duplicates(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_duplicates, value.values()))
    if not isinstance(value, list):
        return False
    return any(item in value[:index] or _has_duplicates(item) for index, item in enumerate(value))
