"""Turns a checkpoint into a model in memory, in this order: read, quantise, shard."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from warmlm.errors import StartupError, one_line
from warmlm.kernels.backend import choose_backend
from warmlm.models import copies
from warmlm.models import quantize as quantizer
from warmlm.models.checkpoint import BetweenSteps, Checkpoint, CheckSize, ReadOptions, do_nothing
from warmlm.models.folder import FolderCheckpoint
from warmlm.models.kinds import Kind, require_kind
from warmlm.settings import Settings

log = logging.getLogger(__name__)


def load_model(
    checkpoint: Checkpoint,
    settings: Settings,
    *,
    kind: Kind | None = None,
    vision: bool = False,
    shard: Callable[[nn.Module], None] | None = None,
    check_size: CheckSize | None = None,
    between_steps: BetweenSteps | None = None,
) -> nn.Module:
    """Return the model, whose weights may still be lazy. None is read until `check_size` has accepted them all.

    `shard` cuts the model down to this rank's shard. --quantize leaves a checkpoint that is quantised already as it is.
    """
    kind = kind or checkpoint.kind
    require_kind(checkpoint, kind)
    own_kernels = choose_backend(settings.device).tier is not None
    options = ReadOptions(
        kind, settings.trust_remote_code, own_kernels, check_size or do_nothing, between_steps or do_nothing
    )
    reader = _Reader(checkpoint, options, settings.cache_root, vision)
    copies.remove_abandoned(settings.cache_root)
    stored_bits = checkpoint.config.quantized_bits
    new_bits = settings.quantize if stored_bits is None else None
    folder = reader.copy_folder(new_bits) if new_bits else None

    kept = reader.read_copy(folder) if folder else None
    model = kept or reader.read(checkpoint)
    if new_bits and not kept:
        quantizer.quantize(model.language_model if vision else model, new_bits)
    if shard:
        shard(model)
    if check_size and checkpoint.reads_lazily:
        check_size(sum(array.nbytes for array in weights_of(model).values()), new_bits or stored_bits)
    # Writing a copy takes the whole model in memory, which a rank need not have room for.
    if new_bits and folder and not kept and not shard and reader.write_copy(model, new_bits, folder):
        return reader.read_copy(folder) or model  # lazy again, so that repacking never holds the weights twice
    return model


def refuse_requantizing(checkpoint: Checkpoint, settings: Settings) -> None:
    """Raise `StartupError` if --quantize asks for other bits than a quantised checkpoint has."""
    if settings.quantize and checkpoint.config.quantized_bits not in (None, settings.quantize):
        raise StartupError(f"{checkpoint.name} is quantised already; drop --quantize, or give the unquantised model.")


def weights_of(model: nn.Module) -> dict[str, mx.array]:
    """Return the model's arrays by their dotted names."""
    return dict(tree_flatten(model.parameters()))


def read_weights(model: nn.Module, between_steps: BetweenSteps | None = None) -> None:
    """Bring lazy weights into memory one tensor at a time, so that what they are made from is never all there."""
    for array in weights_of(model).values():
        mx.eval(array)
        if between_steps:
            between_steps()


@dataclass(frozen=True)
class _Reader:
    """Reads one checkpoint, or its quantised copy, for one kind of job."""

    original: Checkpoint
    options: ReadOptions
    cache_root: Path
    vision: bool

    def read(self, source: Checkpoint) -> nn.Module:
        if not self.vision:
            return source.read_model(self.options)
        from warmlm.models.vision.model import read_vision_model

        try:
            return read_vision_model(source.path, self.options.trust_remote_code)[0]
        except Exception as error:
            raise StartupError(f"mlx-vlm can't load {source.name}: {one_line(error)}.") from None

    def copy_folder(self, bits: int) -> Path | None:
        """Return where the copy belongs, or None for a model whose own code or format can't be kept with it."""
        if self.original.format != "safetensors" or self.original.config.values.get("model_file"):
            return None
        return copies.copy_folder(self.cache_root, self.original, self.options.kind, bits)

    def read_copy(self, folder: Path) -> nn.Module | None:
        """Return the kept model. A damaged copy is removed, so that it is made again."""
        if not folder.is_dir():
            return None
        try:
            model = self.read(copies.QuantizedCopy(self.original.name, folder, self.original.config.overrides))
        except StartupError as error:
            log.warning("the kept copy of %s is damaged, so it is quantised again", self.original.name)
            log.debug("%s", error)
            shutil.rmtree(folder, ignore_errors=True)
            return None
        with suppress(OSError):  # a read-only cache still serves
            copies.complete(folder, self.original, self.options.between_steps)
        return model

    def write_copy(self, model: nn.Module, bits: int, folder: Path) -> bool:
        """Keep the quantised model. Return False if the disk would not take it."""
        weights = weights_of(model)
        config = self.original.config
        quantization = {"group_size": quantizer.GROUP_SIZE, "bits": bits}

        def fill(unfinished: Path) -> None:
            read_weights(model, self.options.between_steps)
            mx.save_safetensors(str(unfinished / copies.WEIGHTS), weights, {"format": "mlx"})
            (unfinished / "config.json").write_text(json.dumps(config.values | {"quantization": quantization}))
            copies.complete(unfinished, self.original, self.options.between_steps)

        try:
            copies.write_copy(folder, sum(array.nbytes for array in weights.values()), fill)
        except (OSError, RuntimeError) as error:
            if not folder.is_dir():  # or another server was quicker
                log.warning("can't keep the quantised weights in %s: %s", folder.parent, one_line(error))
        return folder.is_dir()


# Until their callers have moved to `Checkpoint`.


def is_dflash(folder: Path) -> bool:
    return FolderCheckpoint("", folder).kind is Kind.DRAFTER


def quantized_bits(folder: Path) -> int | None:
    return FolderCheckpoint("", folder).config.quantized_bits


def build_model(
    name: str,
    folder: Path,
    settings: Settings,
    *,
    overrides: Mapping[str, object] | None = None,
    vision: bool = False,
    split: Callable[[nn.Module], None] | None = None,
) -> nn.Module:
    from warmlm.inference.budget import refuse_if_too_large

    kind = Kind.EMBEDDER if overrides == {"architectures": []} else None
    return load_model(
        FolderCheckpoint(name, folder, None if kind else overrides),
        settings,
        kind=kind,
        vision=vision,
        shard=split,
        check_size=lambda nbytes, bits: refuse_if_too_large(name, nbytes, settings.memory_limit, bits),
    )


def apply_adapter(model: nn.Module, folder: Path) -> None:
    from warmlm.models import lora

    lora.apply_adapter(model, lora.read_adapter(folder))
