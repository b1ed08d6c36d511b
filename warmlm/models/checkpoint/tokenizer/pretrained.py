"""Builds a tokenizer from a checkpoint's tokenizer files with transformers, through mlx-lm."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_tokenizer

from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json


def load_pretrained(source: Checkpoint, trust_remote_code: bool, options: Mapping[str, object]) -> TokenizerWrapper:
    """Return mlx-lm's wrapper of the tokenizer, which also knows the chat templates that are written in Python."""
    files = source.tokenizer_files()
    try:
        wrapper = _from_files(files, {"trust_remote_code": trust_remote_code, **options})
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                "the tokenizer brings its own Python code; pass --trust-remote-code if you trust it."
            ) from None
        for name in ("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"):
            read_json(source.path / name)  # names the file, if one is not JSON
        raise StartupError(f"can't load the tokenizer in {source.path}: {one_line(error)}.") from None
    if len(wrapper) <= len(wrapper.added_tokens_decoder) + 1:  # transformers makes an empty one from no files
        raise StartupError(f"there is no tokenizer in {source.path}; name one with --tokenizer.")
    return wrapper


def _from_files(files: Mapping[str, bytes], options: dict[str, object]) -> TokenizerWrapper:
    """transformers picks a tokenizer's class, and builds it, only from files on disk."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tokenizer")  # transformers caches remote code under the folder's name
        folder.mkdir()
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        return load_tokenizer(folder, options)
