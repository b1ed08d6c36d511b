"""Puts the keys of a JSON schema in one order, so that a tool gives the same prompt whichever client sends it.

Go sorts an object's keys, and Swift shuffles them for each request. Arrays keep their order in every language.
"""

from collections.abc import Mapping, Sequence
from typing import Any

# The order in which people write these, and so in which models have seen them. The other keywords follow, sorted.
_USUAL_KEYWORDS = ("type", "description", "enum", "items", "properties", "required")


def in_usual_order(schema: Any) -> Any:
    """Returns the schema with its keys in an order that does not depend on the one that they came in."""
    if isinstance(schema, list):
        return [in_usual_order(member) for member in schema]
    if not isinstance(schema, Mapping):
        return schema
    ordered = {}
    for keyword in _ordered(schema, _USUAL_KEYWORDS):
        value = schema[keyword]
        if keyword == "properties" and isinstance(value, Mapping):
            # `required` nearly always has the order in which the tool's author declared the parameters.
            required = schema["required"] if isinstance(schema.get("required"), list) else []
            ordered[keyword] = {name: in_usual_order(value[name]) for name in _ordered(value, required)}
        else:
            ordered[keyword] = in_usual_order(value)
    return ordered


def _ordered(members: Mapping[str, Any], first: Sequence[Any]) -> list[str]:
    """Returns the keys: those in `first` in its order, and then the others, sorted."""
    leading = [key for key in first if isinstance(key, str) and key in members]
    return list(dict.fromkeys([*leading, *sorted(members)]))
