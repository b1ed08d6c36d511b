"""Keeps what --quantize makes, so that the second start is as quick as a ready-quantised model's."""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from warmlm.errors import one_line

log = logging.getLogger(__name__)


def quantize(model: Any, bits: int) -> None:
    def settings(path: str, layer: Any) -> bool | dict[str, int]:
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % 32:
            return False
        if layer.weight.shape[-1] % 64:
            return {"group_size": 32, "bits": bits}
        # Some models keep their sensitive layers, such as routers, at more bits.
        return getattr(model, "quant_predicate", None) is None or model.quant_predicate(path, layer)

    nn.quantize(model, group_size=64, bits=bits, class_predicate=settings)


def keep(model: Any, config: dict[str, Any], bits: int, folder: Path) -> bool:
    """Writes it as a model's folder, whole or not at all. False if the disk would not take it."""
    weights, unfinished = dict(tree_flatten(model.parameters())), None
    try:
        folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        if shutil.disk_usage(folder.parent).free < 2 * sum(array.nbytes for array in weights.values()):
            raise OSError("it would take more than half of the free space")
        unfinished = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=folder.parent))
        for array in weights.values():  # one at a time, so that the originals are never all in memory
            mx.eval(array)
        with (unfinished / "model.safetensors").open("wb") as file:
            mx.save_safetensors(file, weights)
            file.flush()
            os.fsync(file.fileno())
        (unfinished / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": 64, "bits": bits}}))
        unfinished.rename(folder)
    except (OSError, RuntimeError) as error:
        if not folder.is_dir():  # or another server was quicker
            log.warning("can't keep the quantised weights in %s: %s", folder.parent, one_line(error))
    finally:
        if unfinished:
            shutil.rmtree(unfinished, ignore_errors=True)
    return folder.is_dir()
