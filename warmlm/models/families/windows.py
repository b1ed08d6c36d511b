"""Applies the sliding window that a configuration states, in the families where mlx-lm leaves it out."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.config import stated_context
from warmlm.models.families.patching import mix_in, modules_with

Pattern = Callable[[JsonObject, int], bool]  # says from the configuration whether the layer at an index slides


def _every_layer(config: JsonObject, index: int) -> bool:
    return True


def _even_layers(config: JsonObject, index: int) -> bool:
    return index % 2 == 0


def _later_layers(config: JsonObject, index: int) -> bool:
    return bool(index >= config["max_window_layers"])


def _even_early_layers(config: JsonObject, index: int) -> bool:
    return index % 2 == 0 and not _later_layers(config, index)


def _layers_without_rope(config: JsonObject, index: int) -> bool:
    if config.get("no_rope_layers"):
        return not config["no_rope_layers"][index]
    return bool((index + 1) % config.get("no_rope_layer_interval", 4) == 0)


# Which layers slide in transformers, when a configuration has no `layer_types`.
_PATTERNS: dict[str, Pattern] = {
    **dict.fromkeys(("ministral3", "mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2"), _every_layer),
    **dict.fromkeys(("dots1", "qwen2", "qwen2_5_vl", "qwen2_vl", "qwen3"), _later_layers),
    "gemma2": _even_layers,
    "qwen2_moe": _even_early_layers,
    "smollm3": _layers_without_rope,
}


def apply_window(model: nn.Module, family: str, config: JsonObject) -> None:
    """Give a sliding window to the layers that have one in transformers. `config` is the language model's."""
    window = _window_within(config, stated_context(config))
    if not window or family not in _PATTERNS:
        return
    (decoder,) = modules_with(model, "embed_tokens")
    if any(getattr(layer, "use_sliding", False) for layer in decoder.layers):
        return  # mlx-lm has read them from `layer_types`
    layer_types = config.get("layer_types")
    slides = [
        layer_types[index] == "sliding_attention" if layer_types else _PATTERNS[family](config, index)
        for index in range(len(decoder.layers))
    ]
    if not any(slides):
        return
    mix_in(model, _WindowedCaches)
    for layer, layer_slides in zip(decoder.layers, slides, strict=True):
        layer.window = window if layer_slides else None
        layer.needs_mask_array = family == "gemma2"  # it writes attention out, for its soft cap
        mix_in(layer, _OwnMask)


def require_window(model: nn.Module, family: str, config: JsonObject, context: int) -> None:
    """Raise `StartupError` if a context of this length is longer than a window that the model does not apply."""
    window = _window_within(config, context)
    if not window or family in _PATTERNS or _reads_window(model) or _ignored_by_transformers(family):
        return
    raise StartupError(
        f"config.json states a sliding_window of {window} tokens, which mlx-lm does not apply in {family} models; "
        f"pass --max-seq-len {window}."
    )


def _window_within(config: JsonObject, context: int | None) -> int | None:
    """Return the stated window, if it is enabled and shorter than the context."""
    window = config.get("sliding_window")
    if not isinstance(window, int) or window <= 0 or not config.get("use_sliding_window", True):
        return None
    return window if context is None or window < context else None


def _reads_window(model: nn.Module) -> bool:
    if any(hasattr(module.args, "sliding_window") for module in modules_with(model, "args")):
        return True
    return hasattr(model, "make_cache") and any(isinstance(each, RotatingKVCache) for each in make_prompt_cache(model))


def _ignored_by_transformers(family: str) -> bool:
    """A fine-tuned or merged checkpoint may carry the key though its family has no such setting."""
    from transformers import CONFIG_MAPPING  # slow to import, and seldom needed

    return family in CONFIG_MAPPING and not hasattr(CONFIG_MAPPING[family], "sliding_window")


class _WindowedCaches(nn.Module):
    """A model whose caches state each layer's window. The runners and the prefix cache read the windows from them."""

    def make_cache(self) -> list[KVCache | RotatingKVCache]:
        return [RotatingKVCache(layer.window) if layer.window else KVCache() for layer in self.layers if layer]


class _OwnMask(nn.Module):
    """A decoder layer that takes its mask from its own cache. mlx-lm gives every layer the first one's mask."""

    def __call__(self, x: mx.array, *arguments: object, **options: object) -> mx.array:
        *others, _, cache = (*arguments, *options.values())  # the mask and the cache come last in every family
        mask = create_attention_mask(x, cache, window_size=self.window, return_array=self.needs_mask_array)
        output: mx.array = super().__call__(x, *others, mask, cache)
        return output
