"""Gives the values that a model wrote the types that the tool's schema asks for."""

import json
from contextlib import suppress
from decimal import Decimal
from functools import cached_property

from warmlm.chat.formats.cursor import Mismatch
from warmlm.chat.formats.literals import MAX_DEPTH, parse_literal
from warmlm.chat.schema.document import Document
from warmlm.json_types import Json, JsonObject

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
}
JSON_TYPES = ("string", "number", "boolean", "null", "object", "array")
_MAX_HOPS = 16  # through references and unions, for one value


def type_of(value: Json) -> str:
    """Returns JSON Schema's name for a value's type."""
    return _TYPE_NAMES.get(type(value), "null")


def types_in(schema: JsonObject) -> list[str]:
    """Returns the types that a schema states, or those of the values that it lists."""
    stated = schema.get("type")
    if isinstance(stated, str | list):
        return [stated] if isinstance(stated, str) else [each for each in stated if isinstance(each, str)]
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return list(dict.fromkeys(map(type_of, listed))) if isinstance(listed, list) else []


class Expected:
    """Tells what a tool's schema expects at one place in the arguments. It takes any schema, however malformed."""

    def __init__(self, schema: Json, document: Document) -> None:
        self._schema = schema
        self._document = document

    @classmethod
    def of_arguments(cls, parameters: JsonObject) -> "Expected":
        combines = parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"} and "properties" not in parameters
        own = {key: value for key, value in parameters.items() if key != "type"}
        return cls(own if combines else {**own, "type": "object"}, Document(parameters))

    @cached_property
    def options(self) -> list[JsonObject]:
        """The schemas that a value may fit, with references and unions followed. An empty one allows anything."""
        options: list[JsonObject] = []
        pending = [self._schema]
        hops = 0
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict):
                options.append({})
                continue
            branches = self._branches(schema) if "type" not in schema and hops < _MAX_HOPS else []
            if branches:
                pending += reversed(branches)
                hops += 1
            else:
                options.append(schema)
        return options

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that a value may have. There are none if the schema does not limit them."""
        stated = [types_in(option) for option in self.options]
        return frozenset().union(*stated) if all(stated) else frozenset()

    @cached_property
    def required(self) -> list[str]:
        """The keys that an object must have."""
        names = self.options[0].get("required") if len(self.options) == 1 else None
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    @cached_property
    def item(self) -> "Expected":
        """What is expected of an array's items."""
        arrays = self._options_of("array")
        return self._any_of([None if "prefixItems" in each else each.get("items") for each in arrays])

    def member(self, key: str) -> "Expected":
        """Returns what is expected under one key of an object."""
        objects = self._options_of("object")
        listed = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
        declared = [properties[key] for properties in listed if key in properties]
        return self._any_of(declared or [each.get("additionalProperties") for each in objects])

    def is_default(self, value: Json) -> bool:
        """Says whether the schema gives this value as the default."""
        holders = [each for each in (self._schema, *self.options) if isinstance(each, dict) and "default" in each]
        return any(each["default"] == value for each in holders)

    def allows(self, value: Json) -> bool:
        kind = type_of(value)
        return kind in self.types or (kind == "integer" and "number" in self.types)

    def coerce(self, value: Json, depth: int = 0) -> Json:
        """Converts a value that has none of the schema's types, if that loses nothing."""
        # A converted string may hold more strings of JSON, so the parser's limit alone does not bound the depth.
        if self.types and not self.allows(value) and depth < MAX_DEPTH:
            value = self._converted(value)
        if isinstance(value, float | Decimal):
            return int(value) if "integer" in self.types and value == int(value) else float(value)
        if isinstance(value, dict):
            return {key: self.member(key).coerce(member, depth + 1) for key, member in value.items()}
        if isinstance(value, list):
            return [self.item.coerce(member, depth + 1) for member in value]
        return value

    def from_text(self, text: str) -> Json:
        """Reads a value in a format that writes strings without quotes. Text that may be a string stays as it is."""
        if self.types == {"string"}:
            return text
        if self.types and "string" not in self.types:
            return self.coerce(text)
        try:
            parsed = parse_literal(text)
        except Mismatch:
            return text
        if isinstance(parsed, str) or (self.types and not self.allows(parsed)):
            return text
        value = self.coerce(parsed)
        if isinstance(value, dict | list):
            return value
        # A template never writes the number 3.1 as `3.10`, so that is a string.
        return value if text in (json.dumps(value), str(value)) else text

    def _converted(self, value: Json) -> Json:
        if isinstance(value, str):
            with suppress(Mismatch):
                parsed = parse_literal(value)
                if self.allows(parsed) or self._is_whole(parsed):
                    return parsed
            return value
        if "string" not in self.types or value is None or self._is_whole(value):
            return value
        return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False, default=float)

    def _is_whole(self, value: Json) -> bool:
        return "integer" in self.types and isinstance(value, float | Decimal) and value == int(value)

    def _options_of(self, kind: str) -> list[JsonObject]:
        return [option for option in self.options if kind in (types_in(option) or [kind])]

    def _any_of(self, schemas: list[Json]) -> "Expected":
        return Expected(schemas[0] if len(schemas) == 1 else {"anyOf": schemas}, self._document)

    def _branches(self, schema: JsonObject) -> list[Json]:
        if isinstance(schema.get("$ref"), str):
            return [self._document.target_or_none(schema)]
        parts = schema.get("allOf")
        if isinstance(parts, list) and len(parts) == 1:
            return parts
        members = schema.get("anyOf") or schema.get("oneOf")
        return members if isinstance(members, list) else []


# A value that a format's markup says is not a string.
NOT_A_STRING = Expected({"type": list(JSON_TYPES[1:])}, Document({}))
