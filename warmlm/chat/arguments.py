"""Reads the JSON that a model wrote for a call, and bends its values to the tool's schema."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = re.compile(rf'{_STRING}|,\s*+(?=[\]}}])|["\[\]{{}}]', re.DOTALL)
_FENCE = re.compile(r"\A```(?:json)?|```\Z")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_REFERENCE_LIMIT = 16  # hops through $ref and unions for one value


def read_json(text: str) -> Any:
    """Repairs what has one reading: a code fence, trailing commas, unclosed brackets, Python's literals."""
    text = _FENCE.sub("", text.strip()).strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, RecursionError):
        return json.loads(_balanced(text), strict=False)
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("not JSON") from None


def ends_inside_string(text: str) -> bool:
    return any(token[0] == '"' for token in _TOKEN.finditer(text))


def _balanced(text: str) -> str:
    unclosed: list[str] = []

    def mend(token: re.Match[str]) -> str:
        if token[0] == '"':  # it may have been cut short anywhere
            raise ValueError("an unclosed string")
        if token[0] in "[{":
            unclosed.append("]" if token[0] == "[" else "}")
        elif token[0] in "]}":
            return token[0] if unclosed and unclosed.pop() else ""
        return "" if token[0].startswith(",") else token[0]

    return _TOKEN.sub(mend, text) + "".join(reversed(unclosed))


def coerce(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """A value that has one of the schema's types keeps it. Any other is converted, if that loses nothing."""
    options = _options(schema, root, _REFERENCE_LIMIT)
    types = [kind for option in options for kind in _types_of(option)]
    if "integer" in types and isinstance(value, float) and value.is_integer():
        return int(value)
    if types and not _has_type(value, types) and all(map(_types_of, options)):
        value = _converted(value, types)
    if len(fitting := [option for option in options if _has_type(value, _types_of(option))]) != 1:
        return value
    if isinstance(value, dict) and isinstance(properties := fitting[0].get("properties"), dict):
        return {key: coerce(member, properties.get(key), root) for key, member in value.items()}
    if isinstance(value, list) and "prefixItems" not in fitting[0]:
        return [coerce(member, fitting[0].get("items"), root) for member in value]
    return value


def _converted(value: Any, types: list[str]) -> Any:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if "string" in types else value
    with suppress(ValueError):
        parsed = read_json(value)
        if "integer" in types and isinstance(parsed, float) and parsed.is_integer():
            return int(parsed)
        if _has_type(parsed, types):
            return parsed
    return value


def _has_type(value: Any, types: list[str]) -> bool:
    kind = _TYPES.get(type(value), "null")
    return kind in types or (kind == "integer" and "number" in types)


def _types_of(schema: Mapping[str, Any]) -> list[str]:
    stated = schema.get("type")
    return [stated] if isinstance(stated, str) else stated if isinstance(stated, list) else []


def _options(schema: Any, root: Mapping[str, Any], limit: int) -> list[Mapping[str, Any]]:
    """The plain schemas that a value may fit. The empty one stands for whatever we can't follow."""
    options: list[Mapping[str, Any]] = []
    pending = [schema]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping):
            options.append({})
        elif "type" in schema or not limit:
            options.append(schema)
        elif isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for name in reference.split("/")[1:]:
                target = target.get(name) if isinstance(target, Mapping) else None
            pending, limit = [*pending, target], limit - 1
        elif isinstance(members := schema.get("anyOf") or schema.get("oneOf"), list):
            pending, limit = [*pending, *members], limit - 1
        else:
            options.append(schema)
    return options
