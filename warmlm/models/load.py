"""Builds a model from its folder lazily, in this order: load, quantise, adapter or split."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.utils import load_adapters, load_model

from warmlm.cache.folder import quantized_folder
from warmlm.errors import StartupError, one_line
from warmlm.inference.budget import refuse_if_too_large
from warmlm.inference.kv.identity import files_digest
from warmlm.inference.kv.state import arrays_in
from warmlm.models import quantize as quantized
from warmlm.models.families import bert, llada
from warmlm.models.families.dflash import ARCHITECTURE, DFlash, DFlashConfig
from warmlm.models.families.layers import Config
from warmlm.models.hub import read_json
from warmlm.settings import Settings

_ENCODERS: dict[str, tuple[type, type]] = {
    **dict.fromkeys(bert.MODEL_TYPES, (bert.Bert, Config)),
    **dict.fromkeys(llada.MODEL_TYPES, (llada.LLaDA, Config)),
}


def is_dflash(folder: Path) -> bool:
    return ARCHITECTURE in (read_json(folder / "config.json").get("architectures") or ())


def quantized_bits(folder: Path) -> int | None:
    config = read_json(folder / "config.json")
    settings = config.get("quantization") or config.get("quantization_config")
    return settings.get("bits", 0) if isinstance(settings, dict) else None


def build_model(
    name: str,
    folder: Path,
    settings: Settings,
    *,
    overrides: Mapping[str, Any] | None = None,
    vision: bool = False,
    split: Callable[[Any], None] | None = None,
) -> Any:
    """No weight is read until all are known to fit. `split` cuts the model down to this machine's share."""
    config = read_json(folder / "config.json")
    if (own_code := config.get("model_file")) and not settings.trust_remote_code:
        raise StartupError(f"{name} brings its own Python code; pass --trust-remote-code if you trust it.")
    stored = quantized_bits(folder)
    bits, converts = (settings.quantize, bool(settings.quantize)) if stored is None else (stored, False)
    digest = files_digest([folder], {**(overrides or {}), "vision": True} if vision else overrides) if converts else ""
    kept = quantized_folder(settings.cache_root, digest, bits) if bits and converts and not own_code else None

    def read(source: Path) -> tuple[Any, dict[str, Any]]:
        try:
            return _read(source, config, settings.trust_remote_code, overrides, vision)
        except Exception as error:
            raise StartupError(f"{'mlx-vlm' if vision else 'mlx-lm'} can't load {name}: {one_line(error)}.") from None

    model = None
    if kept and kept.is_dir():
        try:
            model, converts = read(kept)[0], False
        except StartupError:
            shutil.rmtree(kept, ignore_errors=True)
    if model is None:
        model, loaded_config = read(folder)
        if bits and converts:
            quantized.quantize(model.language_model if vision else model, bits)
    if split:
        split(model)
    refuse_if_too_large(name, sum(each.nbytes for each in arrays_in(model.parameters())), settings.memory_limit, bits)
    # Keeping it takes the whole in memory, which a machine with a share need not have.
    if bits and converts and kept and not split and quantized.keep(model, loaded_config, bits, kept):
        return read(kept)[0]
    return model


def _read(
    folder: Path, config: dict[str, Any], trusted: bool, overrides: Mapping[str, Any] | None, vision: bool
) -> tuple[Any, dict[str, Any]]:
    if vision:
        from warmlm.models.vision.model import read_vision_model

        return read_vision_model(folder, trusted)
    own = (DFlash, DFlashConfig) if is_dflash(folder) else _ENCODERS.get(str(config.get("model_type")))
    options: dict[str, Any] = {"get_model_classes": lambda config: own} if own else {}
    model, loaded = load_model(folder, True, model_config=dict(overrides or {}), trust_remote_code=trusted, **options)
    return model, loaded


def apply_adapter(model: Any, folder: Path) -> None:
    if not all((folder / name).is_file() for name in ("adapter_config.json", "adapters.safetensors")):
        raise StartupError(f"{folder} lacks adapter_config.json or adapters.safetensors, which `mlx_lm.lora` writes.")
    try:
        load_adapters(model, str(folder))
    except Exception as error:
        raise StartupError(f"the adapter in {folder} does not fit this model: {one_line(error)}.") from None
    model.eval()
    for layer in [layer for layer in model.modules() if type(layer) is LoRALinear]:
        layer.down, layer.up = _linear(layer.pop("lora_a")), _linear(layer.pop("lora_b"))
        layer.__class__ = _Adapted


class _Adapted(nn.Module):
    """mlx-lm's LoRA layer, with its two matrices as linear layers, which our kernels can take."""

    def __call__(self, x: mx.array) -> Any:
        return self.linear(x) + (self.scale * self.up(self.down(x))).astype(x.dtype)


def _linear(matrix: mx.array) -> Any:
    layer = nn.Linear(*matrix.shape, bias=False)
    layer.weight = matrix.T
    return layer
