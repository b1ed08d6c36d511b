"""Parses a chat's options, as flags and `/set` give them. Each parser raises `BadValue`."""

import json
import shlex

from warmlm.config.values import BadValue, Parser, one_of, within
from warmlm.errors import one_line
from warmlm.json_types import JsonObject
from warmlm.machine import user_path

_LONGEST_SCHEMA = 1_000_000  # characters
THINK_VALUES = {"true": True, "false": False, "low": "low", "medium": "medium", "high": "high", "max": "max"}
think_value = one_of(synonyms=THINK_VALUES)


def _stops(text: str) -> list[str]:
    """Split words as a shell does. Backslashes stay, except that \\n is a line break."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = words.escape = ""
    try:
        return [word.replace("\\n", "\n") for word in words if word]
    except ValueError:
        raise BadValue(f"a quote is not closed in {text!r}") from None


# By their names in Ollama's `options`.
PARAMETERS: dict[str, Parser] = {
    "temperature": within(float, 0, 100),
    "top_p": within(float, 0, 1),
    "top_k": within(int, -1),
    "min_p": within(float, 0, 1),
    "seed": within(int, -(2**63)),
    "num_predict": within(int, -2),
    "stop": _stops,
    "repeat_penalty": within(float, 0, 100),
    "repeat_last_n": within(int, -1, 2**31),
    "presence_penalty": within(float, -2, 2),
    "frequency_penalty": within(float, -2, 2),
}


def reply_format(text: str) -> str | JsonObject:
    """Parse `json`, a JSON schema, or the path of a file that holds a schema."""
    if text.lower() == "json":
        return "json"
    try:
        if not text.lstrip().startswith("{"):
            with user_path(text).open(encoding="utf-8-sig") as file:
                text = file.read(_LONGEST_SCHEMA + 1)
        if len(text) > _LONGEST_SCHEMA:
            raise BadValue(f"the schema is too long (the limit is {_LONGEST_SCHEMA} characters)")
        schema = json.loads(text)
    except OSError as error:
        raise BadValue(f"expected json, a JSON schema or its file, got {text!r} ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise BadValue(f"the schema is not JSON: {one_line(error)}") from None
    if not isinstance(schema, dict):
        raise BadValue("the schema must be a JSON object")
    return schema
