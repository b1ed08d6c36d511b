"""Builds a checkpoint's tokenizer once, with transformers as the source of truth, and keeps it for later starts."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tokenizers import Tokenizer

from warmlm.chat.tokenizer import PretrainedTokenizer
from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.tokenizer import convert
from warmlm.models.store.prepared import PreparedFile
from warmlm.settings import Settings
from warmlm.upstream import import_mlx_lm_utils

if TYPE_CHECKING:
    from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint


def load_pretrained(source: Checkpoint, settings: Settings, owner: Checkpoint | None = None) -> PretrainedTokenizer:
    """Return the tokenizer in `source`. It is kept with the model `owner`, if that is another one."""
    options = {"trust_remote_code": settings.trust_remote_code, **settings.tokenizer_config}
    inputs = [json.dumps(options, sort_keys=True, default=repr).encode(), *_contents(source)]
    file = PreparedFile(owner or source, settings.cache_root, "tokenizer", inputs)
    del inputs
    parts = file.read()
    if parts is None:
        built = _build(source, options, settings)
        parts = convert.serialize(built)
        if parts is None:
            return built
        del built  # a first start also runs what was kept, so that it gives the same tokens as a later one
        source.stamp.verify()
        file.write(parts)
    return convert.deserialize(parts)


def _contents(source: Checkpoint) -> list[bytes]:
    """Return all that the tokenizer is built from, or a digest of it."""
    if source.format == "gguf":
        return [cast("GGUFCheckpoint", source).tokenizer_digest()]
    return [part for name, data in sorted(source.tokenizer_files().items()) for part in (ascii(name).encode(), data)]


def _build(source: Checkpoint, options: dict[str, object], settings: Settings) -> PretrainedTokenizer:
    files = source.tokenizer_files()
    try:
        if source.format == "gguf" and not settings.tokenizer_config:  # it leaves transformers nothing to decide
            backend = Tokenizer.from_buffer(files["tokenizer.json"])
            built = convert.from_backend(backend, json.loads(files["tokenizer_config.json"]))
        else:
            built = convert.from_transformers(_from_files(files, options, settings))
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                "the tokenizer brings its own Python code; pass --trust-remote-code if you trust it."
            ) from None
        for name in ("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"):
            read_json(source.path / name)  # names the file, if one is not JSON
        raise StartupError(f"can't load the tokenizer in {source.path}: {one_line(error)}.") from None
    if len(built.token_bytes) <= len(built.added) + 1:  # transformers makes an empty one from no files
        raise StartupError(f"there is no tokenizer in {source.path}; name one with --tokenizer.")
    return built


def _from_files(files: Mapping[str, bytes], options: dict[str, object], settings: Settings) -> Any:
    """transformers picks a tokenizer's class, and builds it, only from files on disk."""
    with _scratch_folder(settings) as scratch:
        folder = Path(scratch, "tokenizer")  # transformers caches remote code under the folder's name
        folder.mkdir()
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        return import_mlx_lm_utils().load_tokenizer(folder, options)


def _scratch_folder(settings: Settings) -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory()
    except OSError:  # in a container, the cache folder may be the only one that can be written
        settings.cache_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=settings.cache_root)
