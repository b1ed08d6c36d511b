"""Keeps variants: models that were made from another at run time, with options of their own.

Each is one JSON file that holds a name and the keys of a model's table. It copies no weights.
"""

import hashlib
import json
import logging
import os
import re
from functools import cache
from pathlib import Path

from warmlm import machine
from warmlm.atomic import replacing
from warmlm.config.tables import Mistake, model_table, read_model
from warmlm.errors import StartupError, one_line
from warmlm.settings import ModelChoice

log = logging.getLogger("warmlm")

MAX_VARIANTS = 1000
MAX_BYTES = 2**20  # of one variant, with its system prompt and its messages
_NAME = re.compile(r"\w[\w.-]{0,79}(/\w[\w.-]{0,79}){0,2}(:\w[\w.-]{0,79})?")


def list_variants() -> list[ModelChoice]:
    """Return the variants, by name. A file that can't be read is left out, and logged."""
    variants = []
    for path in _folder().glob("*.json"):
        try:
            table = json.loads(path.read_bytes())
            variants.append(read_model(str(table.pop("name")), table, path.parent, "variant"))
        except (OSError, ValueError, RecursionError, AttributeError, KeyError, TypeError, Mistake) as error:
            _warn_once(f"the variant in {path} is left out: {one_line(error)}")
    return sorted(variants, key=lambda variant: str(variant.alias))


def save_variant(variant: ModelChoice) -> None:
    """Keep a variant, in the place of any of that name. Raise `StartupError` if it can't be kept."""
    name = str(variant.alias)
    if not _NAME.fullmatch(name):
        raise StartupError(f"{name[:100]!r} can't be a model's name; use letters, digits, '.', '-' and '_'.")
    data = json.dumps({"name": name, **model_table(variant)}, indent=2).encode()
    if len(data) > MAX_BYTES:
        raise StartupError(f"a variant may have {MAX_BYTES} bytes, with its messages, and this one has {len(data)}.")
    path = _file_of(name)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists() and len(os.listdir(path.parent)) >= MAX_VARIANTS:
            raise StartupError(f"there are {MAX_VARIANTS} variants, which is the limit; remove some.")
        with replacing(path, durable=True) as file:
            file.write(data)
    except OSError as error:
        raise StartupError(f"can't save {name}: {error.strerror}.") from None


def remove_variant(name: str) -> bool:
    """Remove a variant. Return False if there is none of this name."""
    try:
        _file_of(name).unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StartupError(f"can't remove {name}: {error.strerror}.") from None
    return True


def _folder() -> Path:
    return machine.config_folder() / "variants"


def _file_of(name: str) -> Path:
    """Names that differ only in case are one variant, as they are in Ollama."""
    digest = hashlib.sha256(name.casefold().encode(errors="replace")).hexdigest()[:16]
    return _folder() / f"{digest}.json"


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
