"""Turns a checkpoint into a model in memory, in this order: read, quantise, shard."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
from mlx import nn

from warmlm.errors import StartupError, one_line
from warmlm.kernels.backend import choose_backend
from warmlm.migrations.nameless_copies import adopt_copy
from warmlm.models.checkpoint.base import BetweenSteps, Checkpoint, CheckSize, ReadOptions, do_nothing
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.families.corrections import fit_to_context
from warmlm.models.quantize import effort
from warmlm.models.quantize import rounding as quantizer
from warmlm.models.quantize.principal import save_directions
from warmlm.models.store import copies
from warmlm.models.weights import bytes_of, read_weights, weights_of
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

Shard = Callable[[nn.Module], None]  # cuts a model down to one rank's shard


def load_model(
    checkpoint: Checkpoint,
    settings: Settings,
    *,
    kind: Kind | None = None,
    shard: Shard | None = None,
    check_size: CheckSize | None = None,
    between_steps: BetweenSteps | None = None,
    left_on_disk: Callable[[nn.Module], int] = lambda model: 0,
) -> nn.Module:
    """Return the model, whose weights may still be lazy. None is read until `check_size` has accepted them all.

    `shard` cuts the model down to this rank's shard. --quantize leaves a checkpoint that is quantised already as it is.
    `left_on_disk` is given the unread model, and returns the bytes of its experts that will not be in memory.
    """
    kind = kind or checkpoint.kind
    require_kind(checkpoint, kind)
    backend = choose_backend(settings.device)
    options = ReadOptions(
        kind,
        settings.trust_remote_code,
        own_kernels=backend.tier is not None,
        check_size=check_size or do_nothing,
        between_steps=between_steps or do_nothing,
        on_gpu=backend.on_gpu,
        left_on_disk=left_on_disk,
    )
    reader = _Reader(checkpoint, options, settings)
    copies.remove_abandoned(settings.cache_root)
    stored_bits = checkpoint.config.quantized_bits
    if settings.quantize and stored_bits is None:
        model, calibrated = _load_quantized(reader, settings.quantize, shard)
    else:
        model = reader.read(checkpoint)
        _check(reader, model, stored_bits, shard)
        origin = checkpoint.origin if isinstance(checkpoint, copies.QuantizedCopy) else None
        calibrated = bool(origin and origin.calibrated)
    model.is_calibrated = calibrated
    # This comes last, so that a quantised copy is the same for any context.
    fit_to_context(model, checkpoint.config.values, settings.max_seq_len or checkpoint.config.context_length())
    return model


def is_calibrated(model: nn.Module) -> bool:
    """Return whether --quantize calibrated the weights of a model that `load_model` returned."""
    return getattr(model, "is_calibrated", False)


def _load_quantized(reader: "_Reader", bits: int, shard: Shard | None) -> tuple[nn.Module, bool]:
    """Read the kept copy that suits --quantize-effort, or make it. Also return whether it is calibrated."""
    checkpoint = reader.original
    settings = reader.settings
    for calibrated in copies.kinds_for(settings.quantize_effort):
        # Every rank has to get the same weights, and another machine may lack this one's calibrated copy.
        kept = None if calibrated and shard else reader.read_copy(bits, calibrated)
        if kept:
            _check(reader, kept, bits, shard)
            return kept, calibrated

    model = reader.read(checkpoint)
    calibrated = effort.wants_calibration(checkpoint, model, settings, reader.options.kind, bool(shard))
    if calibrated:
        reader.options.check_size(effort.calibrated_bytes(checkpoint, bits, reader.options), bits)
        calibrated = effort.calibrate(checkpoint, model, bits, settings, reader.options)
        if not calibrated:
            model = reader.read(checkpoint)
    is_whole = True
    if not calibrated:
        quantizer.quantize(model, bits)
        is_whole = _check(reader, model, bits, shard)
    # Writing a copy takes the whole model in memory.
    if is_whole and not shard and reader.write_copy(model, bits, calibrated):
        model = reader.read_copy(bits, calibrated) or model  # lazy again, so that repacking never holds it twice
    return model, calibrated


def _check(reader: "_Reader", model: nn.Module, bits: int | None, shard: Shard | None) -> bool:
    """Cut a lazy model down to this rank's shard, and have its size accepted. Return False if experts stay on disk."""
    if shard:
        shard(model)
    if not reader.original.reads_lazily:
        return True
    on_disk = reader.options.left_on_disk(model)
    reader.options.check_size(bytes_of(model) - on_disk, bits)
    return not on_disk


@dataclass(frozen=True)
class _Reader:
    """Reads one checkpoint, or its quantised copy, for one kind of job."""

    original: Checkpoint
    options: ReadOptions
    settings: Settings

    def read(self, source: Checkpoint) -> nn.Module:
        return source.read_model(self.options)

    def copy_folder(self, bits: int, calibrated: bool) -> Path | None:
        """Return where the copy belongs, or None for a model whose own code or format can't be kept with it."""
        if self.original.format != "safetensors" or self.original.config.values.get("model_file"):
            return None
        return copies.copy_folder(
            self.settings.cache_root, self.original, self.options.kind, bits, calibrated=calibrated
        )

    def read_copy(self, bits: int, calibrated: bool) -> nn.Module | None:
        """Return the kept model. A copy that fails its checksum is removed, so that it is made again."""
        folder = self.copy_folder(bits, calibrated)
        if not (folder and os.path.isdir(folder)):
            return None
        try:
            model = self.read(copies.QuantizedCopy(self.original.name, folder, self.original.config.overrides))
        except copies.DamagedCopy:
            self.original.stamp.verify()  # the original is still there
            log.warning("the kept copy of %s is damaged, so it is quantised again", self.original.name)
            shutil.rmtree(folder, ignore_errors=True)
            return None
        except StartupError as error:
            raise StartupError(
                f"{error} If that lasts, remove the copy with `warmlm rm`, to have it made again."
            ) from None
        adopt_copy(folder, self.original, bits, self.options.between_steps)
        return model

    def write_copy(self, model: nn.Module, bits: int, calibrated: bool) -> bool:
        """Keep the quantised model. Return False if it can't be kept, or if the disk would not take it."""
        folder = self.copy_folder(bits, calibrated)
        if not folder:
            return False
        weights = weights_of(model)
        values = {key: value for key, value in self.original.config.values.items() if key != "quantization_config"}
        usual = {"group_size": quantizer.GROUP_SIZE, "bits": bits}
        quantization = usual | {path: own for path, own in quantizer.formats_of(model).items() if own != usual}

        def fill(unfinished: Path) -> None:
            read_weights(model, self.options.between_steps)
            mx.save_safetensors(str(unfinished / copies.WEIGHTS), weights, {"format": "mlx"})
            save_directions(model, unfinished / copies.DIRECTIONS)
            (unfinished / "config.json").write_text(json.dumps(values | {"quantization": quantization}))
            copies.complete(unfinished, self.original, bits, calibrated, self.options.between_steps)

        try:
            copies.write_copy(folder, bytes_of(model), fill)
        except (OSError, RuntimeError) as error:
            if not folder.is_dir():  # or another server was quicker
                log.warning("can't keep the quantised weights in %s: %s", folder.parent, one_line(error))
        return folder.is_dir()
