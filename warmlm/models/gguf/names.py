"""The conventions by which GGUF files are named. Importing this module is cheap."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from warmlm.errors import StartupError

MAGIC = b"GGUF"

_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|MXFP4\w*|BF16|FP?16|FP?32))$", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-|^\.", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """Return the names of all the parts of a split file, given any one of them. A whole file is its only part."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{index:05}-of-{count}{suffix}" for index in range(1, max(1, int(count)) + 1)]


def models_among(paths: Iterable[str]) -> list[str]:
    """Return the GGUF files that start a language model: not later parts, and not vision encoders."""
    files = [path for path in paths if path.lower().endswith(".gguf")]
    return sorted(path for path in files if path == parts_of(path)[0] and not _NOT_A_MODEL.search(_file_name(path)))


def tag_of(path: str) -> str:
    """Return what picks this file in its repository: its quantisation type, such as Q4_K_M, or else its name."""
    part = _PART.fullmatch(_file_name(path))
    stem = part[1] if part else _file_name(path)[: -len(".gguf")]
    match = _TAG.search(stem)
    return match[1].upper() if match else stem


def bits_of(type_name: str) -> int | None:
    """Return the nominal bits of a quantised type, such as 4 for IQ4_XS. A float type has none."""
    match = re.search(r"(?:Q|MXFP)(\d)", type_name)
    return int(match[1]) if match else None


def with_tag(paths: Iterable[str], tag: str) -> list[str]:
    """Return the models that a tag picks. It may also be a file's name."""
    models = models_among(paths)
    exact = [path for path in models if tag.upper() in (tag_of(path).upper(), _file_name(path).upper())]
    return exact or [path for path in models if tag_of(path) == f"UD-{tag.upper()}"]


def choose(repo: str, paths: Iterable[str], tag: str | None) -> str:
    """Return the file that `repo:tag` names. Without a tag, that is the only model or the usual type."""
    models = models_among(paths)
    if not models:
        raise StartupError(f"{repo} has no GGUF files; drop :{tag}, or name a repository that has them.")
    found = models if tag is None and len(models) == 1 else with_tag(models, tag or _DEFAULT_TAG)
    if not found:
        tags = ", ".join(dict.fromkeys(map(tag_of, models)))
        raise StartupError(f"{repo} has no {tag or _DEFAULT_TAG} file; put one of these after a colon: {tags}.")
    return min(found, key=len)


def _file_name(path: str) -> str:
    return PurePosixPath(path).name
