"""A checkpoint in the Hugging Face layout: a folder with config.json, safetensors files and a tokenizer."""

import copy
import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import ReadOptions
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.files import fingerprint, read_json, read_json_list, sample, tidy_view
from warmlm.models.checkpoint.formats.scheme import unreadable
from warmlm.models.checkpoint.generation import settings_among
from warmlm.models.checkpoint.kinds import Kind, kind_of
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.normalize import with_output_layer
from warmlm.models.checkpoint.stamp import Stamp

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

    from warmlm.models.families.table import ArgsClass

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")  # all that a model needs but weights

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"model-\d+-of-(\d{1,5})\.safetensors")
_READABLE_NARROW_FLOATS = ("F8_E4M3", "F8_E8M0")
_ANY_AFFINE = {"group_size": 64, "bits": 4}  # with this, mlx-lm takes each layer's format from its tensors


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
        return sum(math.prod(shape) for _, shape in self._headers().values())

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
        types = {name: stored_type for name, (stored_type, _) in self._headers().items()}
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

    def tokenizer_folder(self) -> AbstractContextManager[Path]:
        return tidy_view(self.path)

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from mlx_lm.utils import load_model

        from warmlm.models.families.table import classes_for

        if self.config.values.get("model_file") and not options.trust_remote_code:
            raise StartupError(f"{self.name} brings its own Python code; pass --trust-remote-code if you trust it.")
        tensors = self.tensors()
        config = with_output_layer(copy.deepcopy(self.config.values), tensors)  # mlx-lm changes it in place
        model_classes = partial(classes_for, kind=options.kind)
        scheme = self.config.scheme
        if scheme and scheme.layout != "mlx-lm":
            config |= {"quantization_config": None, "quantization": _ANY_AFFINE if scheme.bits else None}
            model_classes = partial(_classes_that_take, tensors, kind=options.kind)
        try:
            with tidy_view(self.path, weight_files(self.path)) as folder:
                model, _ = load_model(
                    folder,
                    lazy=True,
                    model_config=config,
                    get_model_classes=model_classes,
                    trust_remote_code=options.trust_remote_code,
                )
        except StartupError:
            raise
        except Exception as error:
            # mlx-lm lists missing and surplus tensors on the lines after the first.
            reason = one_line(ValueError(" ".join(str(error).split()) or repr(error)))
            if scheme:
                raise unreadable(self.name, scheme, f"mlx-lm can't load the model: {reason}") from None
            raise StartupError(f"mlx-lm can't load {self.name}: {reason}.") from None
        return model

    def _headers(self) -> dict[str, tuple[str, list[int]]]:
        return {name: entry for path in weight_files(self.path) for name, entry in _read_header(path).items()}


def _classes_that_take(
    tensors: dict[str, "mx.array"], config: JsonObject, kind: Kind
) -> tuple[Callable[..., "nn.Module"], "ArgsClass"]:
    """Return what builds a model that takes our converted tensors, in place of those that mlx-lm reads."""
    from warmlm.models.checkpoint.formats.layers import settle
    from warmlm.models.families.table import classes_for
    from warmlm.models.weights import weights_of

    build, args_class = classes_for(config, kind)

    def build_taking(args: object) -> "nn.Module":
        model = build(args)
        rename = getattr(model, "sanitize", dict)

        def sanitize_once(_: object) -> dict[str, "mx.array"]:
            renamed = rename(tensors)
            vars(model).pop("sanitize", None)  # so that no cycle keeps the model alive
            return settle(renamed, weights_of(model))

        model.sanitize = sanitize_once
        return model

    return build_taking, args_class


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

    try:
        tensors = mx.load(str(path), format="safetensors")
    except (RuntimeError, ValueError) as error:
        if sample(path).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder.") from None
        raise StartupError(f"can't load {path}, which is damaged or cut short: {one_line(error)}.") from None
    assert isinstance(tensors, dict)
    return tensors


def _read_header(path: Path) -> dict[str, tuple[str, list[int]]]:
    """Return each tensor's type and shape. A damaged file gives none, and is reported when the model loads."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        return {name: (str(entry["dtype"]), list(map(int, entry["shape"]))) for name, entry in entries.items()}
    except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError):
        return {}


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
