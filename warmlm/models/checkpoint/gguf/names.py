"""The conventions by which GGUF files are named. Importing this module is cheap."""

import re
import struct
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from warmlm.errors import StartupError

MAGIC = b"GGUF"
# What a file is, by its `general.architecture`, if it only works beside a model.
HELPER_ARCHITECTURES = {
    "clip": "a vision encoder",
    **dict.fromkeys(("mtp", "eagle3", "dflash", "dspark", "gemma4-assistant", "gemma4_assistant"), "a draft head"),
}

_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|MXFP4\w*|BF16|FP?16|FP?32))$", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)[-_.]|^\.", re.IGNORECASE)
# A model's own name may have such a word too, so it marks a draft head only beside the same name without it.
_DRAFT_WORD = re.compile(r"[-_.](eagle3|dflash|dspark|assistant)(?![a-z\d])", re.IGNORECASE)
_DRAFT_FOLDERS = ("mtp", "eagle3", "dflash", "dspark")
_HEADER_START_BYTES = 4096  # converters write the general keys first


def parts_of(name: str) -> list[str]:
    """Return the names of all the parts of a split file, given any one of them. A whole file is its only part."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{index:05}-of-{count}{suffix}" for index in range(1, max(1, int(count)) + 1)]


def models_among(paths: Iterable[str]) -> list[str]:
    """Return the GGUF files that start a language model: not later parts, vision encoders or draft heads."""
    files = [path for path in paths if path.lower().endswith(".gguf")]
    models = sorted(path for path in files if path == parts_of(path)[0] and not _NOT_A_MODEL.search(_file_name(path)))
    models = [path for path in models if PurePosixPath(path).parent.name.lower() not in _DRAFT_FOLDERS] or models
    names = {path: _TAG.sub("", _stem(path)).lower() for path in models}
    plain = {name for name in names.values() if not _DRAFT_WORD.search(name)}
    return [path for path, name in names.items() if name in plain or _DRAFT_WORD.sub("", name) not in plain]


def is_helper(file: Path) -> bool:
    """Return whether the start of a file says that it is a draft head, a vision encoder, an adapter or the like."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_HEADER_START_BYTES)
    except OSError:
        return False  # loading it reports the error
    entries = [_string_entry("general.architecture", name) for name in HELPER_ARCHITECTURES]
    entries += [_string_entry("general.type", name) for name in ("adapter", "imatrix", "mmproj")]
    return any(entry in start for entry in entries)


def _string_entry(key: str, value: str) -> bytes:
    """Return a key and its string as a header has them: the type, which is 8, and the length come between."""
    return key.encode() + struct.pack("<IQ", 8, len(value)) + value.encode()


def tag_of(path: str) -> str:
    """Return what picks this file in its repository: its quantisation type, such as Q4_K_M, or else its name."""
    match = _TAG.search(_stem(path))
    return match[1].upper() if match else _stem(path)


def is_file_tag(tag: str) -> bool:
    """Return whether a tag is a quantisation type or a file's name, as the Hub's are. Ollama's are such as 8b-q8_0."""
    return bool(_TAG.match(tag)) or tag.lower().endswith(".gguf")


def bits_of(type_name: str) -> int | None:
    """Return the nominal bits of a quantised type, such as 4 for IQ4_XS. A float type has none."""
    match = re.search(r"(?:Q|MXFP)(\d)", type_name)
    return int(match[1]) if match else None


def with_tag(paths: Iterable[str], tag: str) -> list[str]:
    """Return the models that a tag picks. It may also be a file's name or path."""
    models = models_among(paths)
    exact = [path for path in models if tag.upper() in (tag_of(path).upper(), _file_name(path).upper())]
    exact = [path for path in models if path == tag] or exact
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


def own_tag(path: str, paths: Collection[str]) -> str:
    """Return the shortest tag that picks this file and no other."""
    tags = (tag_of(path), _file_name(path))
    return next((tag for tag in tags if min(with_tag(paths, tag), key=len, default=path) == path), path)


def _stem(path: str) -> str:
    part = _PART.fullmatch(_file_name(path))
    return part[1] if part else _file_name(path)[: -len(".gguf")]


def _file_name(path: str) -> str:
    return PurePosixPath(path).name
