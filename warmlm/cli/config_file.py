"""Reads the TOML file that --config names: a table for each model, under the name that clients call it by."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path

from warmlm.errors import StartupError, one_line
from warmlm.machine import user_path
from warmlm.settings import ModelChoice
from warmlm.values import BadValue, Parser

_MAX_BYTES = 2**20
_NAME_FILES = ("model", "draft", "tokenizer")  # each is a Hub id, or a path
_SYNONYMS = {"context": "max_seq_len"}


class _Mistake(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def read_config(path: Path, parsers: Mapping[str, Parser]) -> tuple[ModelChoice, ...]:
    """Return the file's models. `parsers` has the keys that a model's table may have, as fields of `Settings`."""
    document = _read_toml(path)
    try:
        for key in document.keys() - {"models"}:
            raise _Mistake(key, "unknown key; each model is a table, written [models.NAME]")
        tables = _table("models", document.get("models", {}))
        if not tables:
            raise _Mistake("models", "no model is named; add a table such as [models.chat]")
        return tuple(_model(name, table, path.parent, parsers) for name, table in tables.items())
    except _Mistake as mistake:
        raise StartupError(f"--config {path}: {mistake}.") from None


def _read_toml(path: Path) -> dict[str, object]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise StartupError(f"--config {path} is longer than {_MAX_BYTES} characters.")
        return tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"can't read --config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"--config {path} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"--config {path} is not valid TOML: {one_line(error)}.") from None


def _model(name: str, table: object, folder: Path, parsers: Mapping[str, Parser]) -> ModelChoice:
    if not name.strip():
        raise _Mistake("models", "a model's name is empty")
    options: dict[str, object] = {}
    for written, value in _table(f"models.{name}", table).items():
        key = f"models.{name}.{written}"
        field = written.replace("-", "_")
        field = _SYNONYMS.get(field, field)
        if field in options:
            raise _Mistake(key, "this is set twice")
        if field == "adapters":
            options[field] = _adapters(key, value, folder)
        elif field in parsers:
            options[field] = _located(field, _parse(key, value, parsers[field]), folder)
        elif isinstance(value, dict):
            raise _Mistake(key, f'unknown table; a name with a dot needs quotes, as in [models."{name}.{written}"]')
        else:
            known = [*parsers, *_SYNONYMS, "adapters"]
            close = difflib.get_close_matches(field, known, 1)
            advice = f"did you mean {close[0]}" if close else f"the keys are {', '.join(known)}"
            raise _Mistake(key, f"unknown key; {advice}")
    if "model" not in options:
        raise _Mistake(f"models.{name}.model", "this is missing; give a Hub id, a folder or a file")
    return ModelChoice(str(options.pop("model")), name, options)


def _adapters(key: str, table: object, folder: Path) -> tuple[tuple[str, Path], ...]:
    paths = _table(key, table)
    return tuple((name, folder / str(_parse(f"{key}.{name}", path, user_path))) for name, path in paths.items())


def _table(key: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise _Mistake(key, f"expected a table, written [{key}.NAME]" if key == "models" else "expected a table")
    return value


def _parse(key: str, value: object, parse: Parser) -> object:
    """Parse a value as its flag's text would be, so that `quantize = 4` and `quantize = "4"` are the same."""
    if not isinstance(value, str | int | float) or value == "":
        raise _Mistake(key, "expected one value that is not empty")
    try:
        return parse(str(value))
    except BadValue as error:
        raise _Mistake(key, str(error)) from None


def _located(field: str, value: object, folder: Path) -> object:
    """Read a relative path from the file's own folder, so that the file means the same wherever warmlm starts."""
    if isinstance(value, Path):
        return folder / value
    if field in _NAME_FILES and isinstance(value, str) and (value.startswith(".") or os.path.exists(folder / value)):
        return str(folder.absolute() / value)
    return value
