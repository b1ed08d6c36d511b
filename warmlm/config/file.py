"""Reads the TOML config file: a [server] table of flags, and a table for each model, under its name."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from warmlm import machine
from warmlm.config.tables import Mistake, as_table, read_model, read_server
from warmlm.errors import StartupError, one_line
from warmlm.settings import ModelChoice

_MAX_CHARACTERS = 2**20


@dataclass(frozen=True)
class Config:
    server: Mapping[str, object] = field(default_factory=dict)  # by the field of `Settings`
    models: tuple[ModelChoice, ...] = ()


def read_config(given: Path | None) -> Config:
    """Read the file that --config names, or else the one in the usual place, which need not exist."""
    path = given or machine.config_folder() / "config.toml"
    if not (given or os.path.exists(path)):
        return Config()
    source = f"--config {path}" if given else str(path)
    document = _read_toml(path, source)
    try:
        for key in document.keys() - {"server", "models"}:
            raise Mistake(key, "unknown key; flags go under [server], and each model is a table, written [models.NAME]")
        tables = as_table("models", document.get("models", {}))
        if given and not (tables or document.get("server")):
            raise Mistake("models", "no model is named; add a table such as [models.chat]")
        if not all(map(str.strip, tables)):
            raise Mistake("models", "a model's name is empty")
        models = tuple(read_model(name, table, path.parent, f"models.{name}") for name, table in tables.items())
        return Config(read_server(document.get("server", {}), path.parent), models)
    except Mistake as mistake:
        raise StartupError(f"{source}: {mistake}.") from None


def _read_toml(path: Path, source: str) -> dict[str, object]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise StartupError(f"{source} is longer than {_MAX_CHARACTERS} characters.")
        return tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"can't read {source}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"{source} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{source} is not valid TOML: {one_line(error)}.") from None
