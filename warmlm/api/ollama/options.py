"""Reads the fields that Ollama's routes share: `options`, `format`, `think` and `keep_alive`."""

import math
import re

from warmlm.api.parse.conversation import read_variables
from warmlm.api.parse.field_rules import enforce, merged, refused
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_TOP_LOGPROBS
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject

# The samplers that we lack, each with the value that turns it off.
_LACKING = merged(
    refused("options.typical_p options.tfs_z", "would change the answer, and warmlm lacks it; leave it out", 1),
    refused("options.mirostat", "would change the answer, and warmlm lacks it; leave it out", 0),
)
_EFFORTS = ("low", "medium", "high", "max")

# Go's durations, such as 1h30m.
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})")
_LONGEST_DURATION_TEXT = 100
_FOREVER_SECONDS = 10**9


def read_options(fields: Fields, model: LoadedModel) -> Fields:
    """Return `options`, whose sampling fields have the names that the other dialects take too."""
    options = fields.object("options")
    enforce(_LACKING, fields.values)
    implied = {"repeat_last_n": model.repeat_last_n, "cache_salt": fields.get("cache_salt")}
    stated = {name: value for name, value in options.values.items() if value is not None}
    return Fields(implied | stated, "options")


def read_token_cap(options: Fields) -> int | None:
    cap = options.integer("num_predict")
    return None if cap is None or cap < 0 else cap


def read_top_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS) or 0
    return top if fields.flag("logprobs") else None


def read_format(fields: Fields) -> JsonObject | None:
    """Return the JSON schema that the reply must fit."""
    value = fields.get("format")
    if value in (None, ""):
        return None
    if value == "json":
        return {"type": "object"}
    if not isinstance(value, dict):
        fields.invalid("format", '"json" or a JSON schema')
    return value


def read_think(fields: Fields, model: LoadedModel) -> JsonObject:
    """Return the chat template's variables."""
    think = fields.get("think")
    if not (think is None or isinstance(think, bool) or think in _EFFORTS):
        fields.invalid("think", f"true, false or one of {', '.join(_EFFORTS)}")
    if think and not model.prompter.can_think:
        fields.refuse("think", f"can't be honoured: {model.name} does not support thinking")  # Apps match on it.
    if isinstance(think, str):
        return read_variables(fields, think)
    return read_variables(fields, None, think)


def read_keep_alive(fields: Fields) -> float | None:
    """Return the idle seconds after which the model is to be unloaded. A negative duration means never."""
    value = fields.get("keep_alive")
    if value is None:
        return None
    seconds = _duration_seconds(value) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        fields.invalid("keep_alive", 'a number of seconds, or a duration such as "5m" or "1h30m"')
    return float(seconds) if 0 <= seconds < _FOREVER_SECONDS else math.inf


def _duration_seconds(text: str) -> float | None:
    terms = text[1:] if text.startswith(("+", "-")) else text
    if terms == "0":
        return 0
    if not terms or len(terms) > _LONGEST_DURATION_TEXT or _TERM.sub("", terms):
        return None
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(terms))
    return -seconds if text.startswith("-") else seconds
