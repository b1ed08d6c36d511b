"""Reads the tables of the config file and of a saved variant: one for the server, and one for each model."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from warmlm.config import values
from warmlm.config.options import FLAGS, MODEL_KEYS
from warmlm.config.values import BadValue, Parser
from warmlm.json_types import Json
from warmlm.machine import user_path
from warmlm.settings import MAX_STOP_LENGTH, MAX_STOPS, ModelChoice

_NAME_FILES = ("model", "draft", "tokenizer", "embedding_model", "rerank_model")  # each is a model's name, or a path
_SYNONYMS = {"context": "max_seq_len", "repeat_penalty": "repetition_penalty"}
_TAKE_LISTS = (values.names, values.addresses, values.adapter)
_ROLES = ("system", "user", "assistant")


class Mistake(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def read_server(table: object, folder: Path) -> dict[str, object]:
    """Return what the [server] table sets, by the field of `Settings`. Relative paths start from `folder`."""
    parsers = {flag.field: flag.parse for flag in FLAGS if flag.field != "config"}
    options: dict[str, object] = {}
    for key, field, value in _entries("server", table, list(parsers)):
        parse = parsers[field]
        if parse in _TAKE_LISTS:
            lists: list[Json] = [_parse(key, each, parse) for each in (value if isinstance(value, list) else [value])]
            options[field] = tuple(each for parsed in lists for each in parsed)
        else:
            options[field] = _located(field, _parse(key, value, parse), folder)
    adapters: Json = options.get("adapter")
    return options | {"adapter": tuple((name, folder / path) for name, path in adapters)} if adapters else options


def read_model(name: str, table: object, folder: Path, prefix: str) -> ModelChoice:
    """Return the model that a table describes. `prefix` is the table's own key, for messages."""
    options: dict[str, object] = {}
    for key, field, value in _entries(prefix, table, [*MODEL_KEYS, "adapters", "stop", "messages"]):
        if field == "adapters":
            paths = as_table(key, value).items()
            options[field] = tuple((own, folder / str(_parse(f"{key}.{own}", path, user_path))) for own, path in paths)
        elif field == "stop":
            options[field] = _stops(key, value)
        elif field == "messages":
            options[field] = _messages(key, value)
        else:
            options[field] = _located(field, _parse(key, value, MODEL_KEYS[field]), folder)
    if "model" not in options:
        raise Mistake(f"{prefix}.model", "this is missing; give a Hub id, a folder or a file")
    return ModelChoice(str(options.pop("model")), name, options)


def model_table(choice: ModelChoice) -> dict[str, Json]:
    """Return the table that `read_model` reads as this model, from any folder."""
    options: Mapping[str, Json] = {"model": choice.model, **choice.options}
    table: dict[str, Json] = {}
    for field, value in options.items():
        if field == "messages":
            table[field] = [{"role": role, "content": content} for role, content in value]
        elif isinstance(value, Path) or (field in _NAME_FILES and os.path.exists(user_path(value))):
            table[field] = str(user_path(str(value)).absolute())
        else:
            table[field] = list(value) if isinstance(value, tuple) else value
    return table


def as_table(key: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise Mistake(key, f"expected a table, written [{key}.NAME]" if key == "models" else "expected a table")
    return value


def _entries(prefix: str, table: object, fields: list[str]) -> Iterator[tuple[str, str, object]]:
    """Yield each entry's key as it was written, its field and its value."""
    seen = set()
    for written, value in as_table(prefix, table).items():
        key = f"{prefix}.{written}"
        field = written.replace("-", "_")
        field = _SYNONYMS.get(field, field)
        if field in seen:
            raise Mistake(key, "this is set twice")
        if field not in fields and isinstance(value, dict) and prefix.startswith("models."):
            quoted = f'[models."{key.removeprefix("models.")}"]'
            raise Mistake(key, f"unknown table; a name with a dot needs quotes, as in {quoted}")
        if field not in fields:
            known = [*fields, *(synonym for synonym, own in _SYNONYMS.items() if own in fields)]
            close = difflib.get_close_matches(field[:100], known, 1)
            advice = f"did you mean {close[0]}" if close else f"the keys are {', '.join(known)}"
            raise Mistake(key, f"unknown key; {advice}")
        seen.add(field)
        yield key, field, value


def _stops(key: str, value: object) -> tuple[str, ...]:
    stops: list[Json] = value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS or not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in stops):
        raise Mistake(key, f"expected a string or up to {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters")
    return tuple(stops)


def _messages(key: str, value: object) -> tuple[tuple[str, str], ...]:
    messages = []
    for message in value if isinstance(value, list) else [value]:
        match message:
            case {"role": role, "content": str(content), **more} if role in _ROLES and not more:
                messages.append((role, content))
            case _:
                raise Mistake(key, f"expected tables that have only a content and a role of {', '.join(_ROLES)}")
    return tuple(messages)


def _parse(key: str, value: object, parse: Parser) -> object:
    """Parse a value as its flag's text would be, so that `quantize = 4` and `quantize = "4"` are the same."""
    if not isinstance(value, str | int | float) or value == "":
        raise Mistake(key, "expected one value that is not empty")
    try:
        return parse(str(value))
    except BadValue as error:
        raise Mistake(key, str(error)) from None


def _located(field: str, value: object, folder: Path) -> object:
    """Read a relative path from the file's own folder, so that the file means the same wherever warmlm starts."""
    if isinstance(value, Path):
        return folder / value
    if field in _NAME_FILES and isinstance(value, str) and (value.startswith(".") or os.path.exists(folder / value)):
        return str(folder.absolute() / value)
    return value
