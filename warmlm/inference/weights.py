"""Builds a model from its folder with mlx-lm, lazily: load, quantise, adapter."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.tuner.lora import LoRALinear
from mlx_lm.utils import load_adapters, load_model

from warmlm.cache.folder import quantized_folder
from warmlm.errors import StartupError, one_line
from warmlm.inference import quantized
from warmlm.inference.drafters.dflash_model import ARCHITECTURE, DFlash, DFlashConfig
from warmlm.inference.hub import read_json
from warmlm.inference.identity import files_digest


def is_dflash(folder: Path) -> bool:
    return ARCHITECTURE in (read_json(folder / "config.json").get("architectures") or ())


def quantized_bits(folder: Path) -> int | None:
    config = read_json(folder / "config.json")
    settings = config.get("quantization") or config.get("quantization_config")
    return settings.get("bits", 0) if isinstance(settings, dict) else None


def build_model(
    name: str,
    folder: Path,
    bits: int | None,
    *,
    trust_remote_code: bool,
    overrides: Mapping[str, Any] | None = None,
    cache_root: Path | None = None,
) -> Any:
    """With `cache_root`, the result of quantising is kept there."""
    own_code = read_json(folder / "config.json").get("model_file")
    if own_code and not trust_remote_code:
        raise StartupError(f"{name} brings its own Python code; pass --trust-remote-code if you trust it.")

    def read(source: Path) -> tuple[Any, dict[str, Any]]:
        options: dict[str, Any] = (
            {"get_model_classes": lambda config: (DFlash, DFlashConfig)} if is_dflash(folder) else {}
        )
        try:
            model, config = load_model(
                source, True, model_config=dict(overrides or {}), trust_remote_code=trust_remote_code, **options
            )
        except Exception as error:
            raise StartupError(f"mlx-lm can't load {name}: {one_line(error)}.") from None
        return model, config

    if not bits or quantized_bits(folder) is not None:
        return read(folder)[0]
    kept = (
        quantized_folder(cache_root, files_digest([folder], overrides), bits) if cache_root and not own_code else None
    )
    if kept and kept.is_dir():
        try:
            return read(kept)[0]
        except StartupError:
            shutil.rmtree(kept, ignore_errors=True)
    model, config = read(folder)
    quantized.quantize(model, bits)
    return read(kept)[0] if kept and quantized.keep(model, config, bits, kept) else model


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
