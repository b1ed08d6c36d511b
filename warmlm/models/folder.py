"""A checkpoint in the Hugging Face layout: a folder with config.json, safetensors files and a tokenizer."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint import ReadOptions
from warmlm.models.config import ModelConfig
from warmlm.models.files import fingerprint, read_json, read_json_list, sample, tidy_view
from warmlm.models.kinds import Kind, kind_of
from warmlm.models.normalize import with_output_layer

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")  # all that a model needs but weights

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"model-\d+-of-(\d{1,5})\.safetensors")


class FolderCheckpoint:
    format = "safetensors"
    reads_lazily = True

    def __init__(self, name: str, path: Path, overrides: Mapping[str, object] | None = None) -> None:
        self.name = name
        self.path = path
        stated = read_json(path / "config.json")
        self.config = ModelConfig(stated, read_json(path / "generation_config.json"), overrides or {})

    @property
    def kind(self) -> Kind:
        return kind_of(self.name, self.config, sentence_modules(self.path))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.path))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for path in weight_files(self.path) for shape in _tensor_shapes(path))

    def fingerprint(self) -> bytes:
        return folder_fingerprint(self.path)

    def contents_digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.config.stated, sort_keys=True).encode())
        for path in weight_files(self.path):
            digest.update(f"{path.name} {path.stat().st_size}".encode() + sample(path))
        return digest.hexdigest()

    def tensors(self) -> dict[str, "mx.array"]:
        tensors = {}
        for path in weight_files(self.path):
            tensors.update(read_tensors(path))
        return tensors

    def tokenizer_folder(self) -> AbstractContextManager[Path]:
        return tidy_view(self.path)

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from mlx_lm.utils import load_model

        from warmlm.models.families.table import classes_for

        if self.config.values.get("model_file") and not options.trust_remote_code:
            raise StartupError(f"{self.name} brings its own Python code; pass --trust-remote-code if you trust it.")
        config = with_output_layer(copy.deepcopy(self.config.values), self.tensors())  # mlx-lm changes it in place
        try:
            with tidy_view(self.path, weight_files(self.path)) as folder:
                model, _ = load_model(
                    folder,
                    lazy=True,
                    model_config=config,
                    get_model_classes=partial(classes_for, kind=options.kind),
                    trust_remote_code=options.trust_remote_code,
                )
        except StartupError:
            raise
        except Exception as error:
            # mlx-lm lists missing and surplus tensors on the lines after the first.
            reason = one_line(ValueError(" ".join(str(error).split()) or repr(error)))
            raise StartupError(f"mlx-lm can't load {self.name}: {reason}.") from None
        return model


def read_tensors(path: Path) -> dict[str, "mx.array"]:
    """Return the tensors of a safetensors file, as lazy arrays."""
    import mlx.core as mx

    try:
        tensors = mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError) as error:
        if sample(path).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.") from None
        raise StartupError(f"can't load {path}, which is damaged or cut short: {one_line(error)}.") from None
    assert isinstance(tensors, dict)
    return tensors


def _tensor_shapes(path: Path) -> list[list[int]]:
    """Read a safetensors file's header. A damaged one gives no shapes, and is reported when the model loads."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    try:
        return [list(map(int, entry["shape"])) for entry in json.loads(header).values() if "shape" in (entry or ())]
    except (ValueError, TypeError, AttributeError):
        return []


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


def is_whole(folder: Path) -> bool:
    """Return whether the folder has a configuration and all of its weights."""
    return (folder / "config.json").is_file() and bool(weight_files(folder))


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
