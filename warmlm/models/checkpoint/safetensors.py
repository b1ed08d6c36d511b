"""A checkpoint in the Hugging Face layout: a folder with config.json, safetensors files and a tokenizer."""

import copy
import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint.base import ReadOptions
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.files import fingerprint, read_file, read_json, read_json_list, sample
from warmlm.models.checkpoint.formats.scheme import unreadable
from warmlm.models.checkpoint.generation import settings_among
from warmlm.models.checkpoint.kinds import Kind, kind_of
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.normalize import with_output_layer
from warmlm.models.checkpoint.stamp import Stamp

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

    from warmlm.kernels.experts.stored import Extent

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")  # all that a model needs but weights

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"model-\d+-of-(\d{1,5})\.safetensors")
_READABLE_NARROW_FLOATS = ("F8_E4M3", "F8_E8M0")
_TOKENIZER_FILE = re.compile(
    r"(config|special_tokens_map|added_tokens|tekken)\.json|tokenizer[._].*|.*(vocab|merges).*\.(json|txt|bpe)"
    r"|.*\.(jinja|model|tiktoken|codes|py)"
)


class _Entry(NamedTuple):
    """One tensor in a file's header."""

    dtype: str
    shape: tuple[int, ...]
    start: int  # the offset of its first byte in the file
    end: int


class FolderCheckpoint:
    format = "safetensors"
    reads_lazily = True
    modelfile = Modelfile()

    def __init__(self, name: str, path: Path, overrides: Mapping[str, object] | None = None) -> None:
        self.name = name
        self.path = path
        self.stamp = Stamp(name, path)
        self.config = _read_config(path, overrides or {})

    @property
    def kind(self) -> Kind:
        return kind_of(self.name, self.config, sentence_modules(self.path))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.path))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(entry.shape) for entry in self._headers().values())

    def fingerprint(self) -> bytes:
        with self.stamp.verified():
            return folder_fingerprint(self.path)

    def contents_digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.config.stated, sort_keys=True).encode())
        for path in weight_files(self.path):
            digest.update(f"{path.name} {path.stat().st_size}".encode() + sample(path))
        return digest.hexdigest()

    def tensors(self) -> dict[str, "mx.array"]:
        from warmlm.models.checkpoint.formats.convert import convert

        self.config.check_format(self.name)
        scheme = self.config.scheme
        types = {name: entry.dtype for name, entry in self._headers().items()}
        for name, stored_type in types.items():
            if re.match(r"F[468](_|$)", stored_type) and stored_type not in _READABLE_NARROW_FLOATS:
                raise unreadable(self.name, scheme, f"{name} has the type {stored_type}, and only E4M3 is decoded")
        tensors = {}
        for path in weight_files(self.path):
            tensors.update(read_tensors(path))
        if self.config.stated.get("quantization") or (scheme and scheme.layout == "mlx-lm"):
            return tensors
        try:
            return convert(tensors, types, scheme)
        except ValueError as error:
            raise unreadable(self.name, scheme, one_line(error)) from None

    def tokenizer_files(self) -> dict[str, bytes]:
        paths = [*self.path.glob("*"), *self.path.glob("additional_chat_templates/*")]
        wanted = [path for path in paths if _TOKENIZER_FILE.fullmatch(path.name) and path.is_file()]
        return {str(path.relative_to(self.path)): read_file(path) for path in wanted}

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from warmlm.models.checkpoint.build import build_model
        from warmlm.models.checkpoint.locate import mark_experts

        if self.config.values.get("model_file") and not options.trust_remote_code:
            raise StartupError(f"{self.name} brings its own Python code; pass --trust-remote-code if you trust it.")
        tensors = self.tensors()
        config = with_output_layer(copy.deepcopy(self.config.values), tensors)
        scheme = self.config.scheme
        try:
            model = build_model(config, tensors, scheme, options.kind, self.path)
        except StartupError:
            raise
        except Exception as error:
            # MLX lists missing and surplus tensors on the lines after the first.
            reason = one_line(ValueError(" ".join(str(error).split()) or repr(error)))
            if scheme:
                raise unreadable(self.name, scheme, f"mlx-lm can't load the model: {reason}") from None
            raise StartupError(f"mlx-lm can't load {self.name}: {reason}.") from None
        if not scheme or scheme.layout == "mlx-lm":  # any other is converted as it is read
            mark_experts(model, self._extents, partial(self._sanitized, options.kind))
        return model

    def _extents(self) -> dict[str, "Extent"]:
        from warmlm.kernels.experts.stored import Extent

        tensors = self.tensors()
        return {
            name: Extent.whole(path, entry.start, entry.shape, tensors[name].dtype)
            for path in weight_files(self.path)
            for name, entry in _read_header(path).items()
        }

    def _sanitized(self, kind: Kind, stand_ins: Mapping[str, Any]) -> Mapping[str, Any]:
        from warmlm.models.checkpoint.build import sanitized

        tensors = {**self.tensors(), **stand_ins}
        return sanitized(with_output_layer(copy.deepcopy(self.config.values), tensors), tensors, kind, self.path)[1]

    def _headers(self) -> dict[str, _Entry]:
        return {name: entry for path in weight_files(self.path) for name, entry in _read_header(path).items()}


def _read_config(folder: Path, overrides: Mapping[str, object]) -> ModelConfig:
    stated = read_json(folder / "config.json")
    modelopt = {} if stated.get("quantization_config") else read_json(folder / "hf_quant_config.json")
    if modelopt and not stated.get("quantization"):
        stated["quantization_config"] = modelopt
    generation = folder / "generation_config.json"
    if generation.exists():
        return ModelConfig(stated, read_json(generation), overrides, str(generation))
    return ModelConfig(stated, settings_among(stated), overrides, str(folder / "config.json"))


def read_tensors(path: Path) -> dict[str, "mx.array"]:
    """Return the tensors of a safetensors file, as lazy arrays."""
    import mlx.core as mx

    _read_header(path)  # its errors name the cause better than MLX's do
    try:
        tensors = mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"can't load {path}, which is damaged or cut short: {one_line(error)}.") from None
    assert isinstance(tensors, dict)
    return tensors


def _read_header(path: Path) -> dict[str, _Entry]:
    """Return a safetensors file's tensors by name. Raise `StartupError` unless the file is long enough for them."""
    try:
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.")
            file_bytes = os.fstat(file.fileno()).st_size
            header_bytes = int.from_bytes(file.read(8), "little")
            header = file.read(header_bytes) if header_bytes <= min(file_bytes, _MAX_HEADER_BYTES) else b""
    except OSError as error:
        raise StartupError(f"can't read {path}: {one_line(error)}.") from None
    damaged = f"can't load {path}, which is damaged or cut short"
    try:
        entries = {
            name: _Entry(
                str(entry["dtype"]),
                tuple(map(int, entry["shape"])),
                *(8 + header_bytes + int(offset) for offset in entry["data_offsets"]),
            )
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError):
        raise StartupError(f"{damaged}: its header is not valid; copy or download it again.") from None
    needed = max((entry.end for entry in entries.values()), default=0)
    if file_bytes < needed:
        raise StartupError(f"{damaged}: it has {file_bytes} of {needed} bytes; copy or download it again.")
    return entries


def weight_files(folder: Path) -> list[Path]:
    """Return the files that hold the weights, or nothing if a shard is missing.

    The index decides where it can. Converted models often carry the stale index of the model that they came from.
    """
    index = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(index, dict):
        listed = sorted({folder / Path(str(name)).name for name in index.values()})
        if listed and all(path.is_file() for path in listed):
            return listed
    found = sorted(path for path in folder.glob("model*.safetensors") if path.is_file())
    shard = _SHARD.fullmatch(found[0].name) if found else None
    return [] if shard and len(found) < int(shard[1]) else found


def check_whole(name: str, folder: Path) -> None:
    """Raise `StartupError` unless the folder has a config and all of its weights. Only the headers are read."""
    paths = weight_files(folder)
    if not (paths and (folder / "config.json").is_file()):
        raise StartupError(f"{name} lacks config.json or its model*.safetensors files, so MLX can't load it.")
    for path in paths:
        _read_header(path)


def is_whole(folder: Path) -> bool:
    """Return whether `check_whole` accepts the folder."""
    try:
        check_whole(folder.name, folder)
    except StartupError:
        return False
    return True


def folder_fingerprint(folder: Path) -> bytes:
    """Return the fingerprint of a model's or an adapter's folder."""
    configs = [folder / "config.json", folder / "adapter_config.json"]
    parts = [path.read_bytes() for path in configs if path.exists()]
    parts += [fingerprint(path) for path in sorted(folder.glob("*.safetensors"))]
    return b"".join(parts)


def sentence_modules(folder: Path) -> dict[str, Path]:
    """Return the folder of each sentence-transformers module that the model has, by the name of its class."""
    modules = {}
    for module in read_json_list(folder / "modules.json"):
        name = str(module.get("type")).rpartition(".")[2]
        modules[name] = folder / str(module.get("path", ""))
    return modules
