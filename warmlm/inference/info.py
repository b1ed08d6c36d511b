"""Describes one version of a model from its small files alone, for listings. It keeps no tokenizer and no weights."""

import hashlib
import math
import os
import re
import time
from dataclasses import dataclass

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.inference.spec import ModelSpec
from warmlm.models.checkpoint.base import Checkpoint, files_digest
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.stamp import Stamp
from warmlm.settings import Settings

_CAPABILITIES = {
    Kind.CHAT: ("chat", "completions", "tools", "structured_output"),
    Kind.DIFFUSION: ("chat", "completions", "tools", "diffusion"),
    Kind.EMBEDDER: ("embeddings",),
    Kind.RERANKER: ("rerank",),
}
_OUTSIDE_CAPABILITIES = ("chat", "completions", "tools")
_RETRY_SECONDS = 5
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/.])(~|\.\.?)?/\S*/")


@dataclass(frozen=True)
class ModelInfo:
    name: str
    stamp: Stamp | None = None  # of the files that it describes
    error: str | None = None  # why the files can't be served; nothing below is known then
    retry_at: float = math.inf  # for an error, whose cause may be a passing one, or in another file

    kind: Kind | None = None
    capabilities: tuple[str, ...] = ()  # as /v1/models lists them
    why_no_images: str = ""
    context: int | None = None  # a load may shorten it, to what the memory holds
    system: str = ""
    version: str = ""  # a digest of the files
    modified: float = 0
    format: str = ""
    family: str = ""
    file_bytes: int = 0
    parameters: int = 0
    precision: str = ""  # such as Q4 or BF16
    hidden_size: int = 0

    # These are known once it has been loaded.
    loaded: bool = False
    dimensions: int | None = None  # of an embedding
    mode: str | None = None  # the drafter, or the kind of engine
    kernels: str | None = None
    runner: str | None = None

    @property
    def is_stale(self) -> bool:
        return self.stamp is None or self.stamp.changed() or time.monotonic() > self.retry_at

    @property
    def digest(self) -> str:
        """Clients take models with one digest for aliases, so it covers the name, which stands for the options."""
        return hashlib.sha256(f"{self.version} {self.name}".encode(errors="replace")).hexdigest()


def read_info(spec: ModelSpec) -> ModelInfo:
    """Describe a model's files as they are now, or say why they can't be served."""
    path = machine.user_path(spec.location)
    stamp = Stamp(spec.name, path) if os.path.exists(path) else None
    try:
        return describe(spec, spec.open())
    except (StartupError, OSError) as error:
        reason = str(error) if isinstance(error, StartupError) else f"its files can't be read: {one_line(error)}."
        return ModelInfo(spec.name, stamp, without_paths(reason, spec), time.monotonic() + _RETRY_SECONDS)


def describe(spec: ModelSpec, checkpoint: Checkpoint) -> ModelInfo:
    """Describe a checkpoint. Raise `StartupError` for what its small files already show can't be served as asked."""
    kind = spec.kind_of(checkpoint)
    settings = spec.settings_for(checkpoint)
    config = checkpoint.config
    if not settings.sock:
        _refuse_unservable(checkpoint, settings, kind)
    why_no_images = _why_no_images(checkpoint, settings, kind)
    capabilities = _OUTSIDE_CAPABILITIES if settings.sock else _CAPABILITIES[kind]
    bits = config.quantized_bits or settings.quantize
    dtype = str(config.text.get("dtype") or config.text.get("torch_dtype"))
    return ModelInfo(
        spec.name,
        checkpoint.stamp,
        kind=kind,
        capabilities=capabilities if why_no_images else (*capabilities, "vision"),
        why_no_images=why_no_images,
        context=_context(checkpoint, settings, kind),
        system=settings.system or checkpoint.modelfile.system or "",
        version=files_digest([checkpoint]),
        modified=checkpoint.path.stat().st_mtime,
        format=checkpoint.format,
        family=config.model_type,
        file_bytes=checkpoint.weight_bytes,
        parameters=_parameters(checkpoint),
        precision=f"Q{bits}" if bits else _DTYPES.get(dtype, "unknown"),
        hidden_size=config.text.get("hidden_size") or 0,
    )


def without_paths(message: str, spec: ModelSpec) -> str:
    """Return an error's message as a client may read it. Where the files are on this machine stays private."""
    if spec.location.startswith(("/", "~", ".")):
        for location in (str(machine.user_path(spec.location)), spec.location):
            message = message.replace(location, spec.name) if len(location) > 2 else message
    return _FOLDERS_OF_A_PATH.sub("", message)


def _refuse_unservable(checkpoint: Checkpoint, settings: Settings, kind: Kind) -> None:
    from warmlm.models.store.runnable import refuse_unrunnable

    refuse_unrunnable(checkpoint)
    if kind in (Kind.CHAT, Kind.DIFFUSION):
        checkpoint.config.check_generation()
    if settings.quantize and checkpoint.config.quantized_bits not in (None, settings.quantize):
        raise StartupError(f"{checkpoint.name} is quantised already; drop --quantize, or give the unquantised model.")


def _why_no_images(checkpoint: Checkpoint, settings: Settings, kind: Kind) -> str:
    from warmlm.models.store.resolver import open_checkpoint
    from warmlm.models.vision.support import why_no_images

    if kind is not Kind.CHAT or settings.sock:
        return "this model reads only text"
    reason = why_no_images(settings, checkpoint.path)
    if not reason and settings.draft_model:
        draft = open_checkpoint(settings.draft_model, cache_root=settings.cache_root, download=False)
        if draft.kind is Kind.DRAFTER:
            return "a model with a DFlash drafter reads only text; drop --draft"
    return reason or ""


def _context(checkpoint: Checkpoint, settings: Settings, kind: Kind) -> int:
    """Return the most tokens of an input. sentence-transformers gives an encoder fewer than its config allows."""
    context = checkpoint.config.context_length(settings.max_seq_len)
    if kind not in (Kind.EMBEDDER, Kind.RERANKER):
        return context
    stated = read_json(checkpoint.path / "sentence_bert_config.json").get("max_seq_length")
    stated = stated or read_json(checkpoint.path / "tokenizer_config.json").get("model_max_length")
    return int(min(context, stated)) if isinstance(stated, int | float) else context


def _parameters(checkpoint: Checkpoint) -> int:
    """Return the number of parameters. For MLX's packed weights, it is an estimate from their size."""
    bits = checkpoint.config.quantized_bits
    if bits and checkpoint.format == "safetensors":
        return round(checkpoint.weight_bytes * 8 / (bits + 0.5))
    return checkpoint.parameter_count
