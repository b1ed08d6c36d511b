"""Picks out the schemas that are simple enough to enforce in a syntax other than JSON."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from warmlm.chat.formats.values import type_of, types_in
from warmlm.chat.schema.document import Document
from warmlm.json_types import Json, JsonObject

_MAX_PROPERTIES = 128  # of one object
_MAX_DEPTH = 12  # of values, references and unions inside each other
_MAX_VALUES = 2000  # of one tool, since references can multiply them
_MAX_ITEMS = 1000

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs"}
_ANNOTATIONS |= {"definitions", "readOnly", "writeOnly"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_LOGIC_KEYWORDS = {"$ref", "$dynamicRef", "$id", "allOf", "anyOf", "oneOf", "not", "if"}
_PLAIN_KEY = re.compile(r"[\w.:/@-]+")  # Any other may clash with a format's own syntax.


class NotPlain(Exception):
    """The schema says more than the format's syntax can enforce."""


def _constraints_of(schema: JsonObject) -> JsonObject:
    """Returns a schema without the keywords that allow every value."""
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def listed_properties(schema: JsonObject) -> tuple[JsonObject, frozenset[str]]:
    """Returns the properties and the required keys of an object that has no other members."""
    properties = schema.get("properties")
    required = schema.get("required") or []
    if not isinstance(properties, dict) or len(properties) > _MAX_PROPERTIES or not isinstance(required, list):
        raise NotPlain
    is_open = schema.get("additionalProperties", not properties) is not False
    if is_open or _constraints_of(schema).keys() - _OBJECT_KEYWORDS:
        raise NotPlain
    if not all(map(_PLAIN_KEY.fullmatch, properties)) or not all(str(key) in properties for key in required):
        raise NotPlain
    return properties, frozenset(required)


class PlainSchemas:
    """Follows the references and unions of one tool's schema, within limits on their depth and number."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._depth = 0
        self._visited = 0

    @contextmanager
    def options(self, schema: Json) -> Iterator[list[JsonObject]]:
        """Gives the schemas that a value may fit, each with one type. Nested values are visited inside the block."""
        self._depth += 1
        self._visited += 1
        try:
            if self._depth > _MAX_DEPTH or self._visited > _MAX_VALUES or not isinstance(schema, dict):
                raise NotPlain
            yield self._options(_constraints_of(schema))
        finally:
            self._depth -= 1

    def _options(self, schema: JsonObject) -> list[JsonObject]:
        if schema.keys() == {"$ref"}:
            return self._options_of_all([self._document.target_or_none(schema)])
        if schema.keys() == {"anyOf"} and schema["anyOf"]:
            return self._options_of_all(schema["anyOf"])
        if schema.keys() & _LOGIC_KEYWORDS or not types_in(schema):
            raise NotPlain
        return [_of_type(schema, kind) for kind in types_in(schema)]

    def _options_of_all(self, schemas: list[Json]) -> list[JsonObject]:
        found = []
        for schema in schemas:
            with self.options(schema) as options:
                found += options
        return found


def _of_type(schema: JsonObject, kind: str) -> JsonObject:
    listed = schema.get("enum")
    if isinstance(listed, list) and kind not in map(type_of, listed):
        raise NotPlain
    if kind == "array":
        bounds = (schema.get("minItems", 0), schema.get("maxItems", _MAX_ITEMS))
        has_usual_bounds = all(type(each) is int for each in bounds) and max(bounds[0], 1) <= bounds[1] <= _MAX_ITEMS
        if schema.keys() - _ARRAY_KEYWORDS or not has_usual_bounds:
            raise NotPlain
    return {**schema, "type": kind}
