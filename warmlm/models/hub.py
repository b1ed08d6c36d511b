"""Finds a model's folder: one that the user named, or a download from the Hugging Face Hub."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from warmlm.errors import StartupError, one_line
from warmlm.machine import user_path
from warmlm.models.files import read_json as read_json
from warmlm.models.folder import is_whole

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
_GGUF = "{} is GGUF, which warmlm does not read; give it the model's safetensors version, with --quantize 4."


def find_folder(name: str, revision: str | None = None, *, weights: bool = True) -> Path:
    path = user_path(name)
    if name.lower().endswith(".gguf") and not os.path.isdir(path):
        raise StartupError(_GGUF.format(name))
    if os.path.exists(path) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        if not os.path.isdir(path):
            raise StartupError(f"there is no folder {name}; give a model's folder, or a Hub id such as owner/name.")
        if revision:
            raise StartupError(f"--revision is for a Hub id, and {name} is a folder.")
    else:
        path = _download(name, revision, weights)
    if weights and not is_whole(path):
        if any(path.glob("*.gguf")) or name.lower().endswith("gguf"):
            raise StartupError(_GGUF.format(name))
        raise StartupError(f"{name} lacks config.json or its model*.safetensors files, so MLX can't load it.")
    return path


def _download(name: str, revision: str | None, weights: bool) -> Path:
    patterns = SMALL_FILES + ["model*.safetensors"] * weights
    # What is here already is used as it is, so a start needs no network and a model never changes unasked.
    with suppress(Exception):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        if is_whole(folder) if weights else (folder / "tokenizer_config.json").exists():
            return folder
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise StartupError(_explain(name, revision, error)) from None


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated; accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}."
    if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
        return f"{name} is not a folder or a public model on the Hub; check the spelling, or run `hf auth login`."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"{name} is not downloaded yet, and the Hub can't be reached; check the network."
    return f"downloading {name} failed: {one_line(error)}."
