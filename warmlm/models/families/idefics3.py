"""Gives Idefics3's and SmolVLM's language model, which mlx-lm lacks: a Llama under other tensor names."""

import mlx.core as mx
from mlx_lm.models import llama

from warmlm.json_types import JsonObject

MODEL_TYPES = ("idefics3", "smolvlm")
# Each name as transformers or mlx-vlm has it, and as a Llama does. The first match wins.
_PREFIXES = (("model.text_model.", "model."), ("language_model.lm_head.", "lm_head."), ("language_model.", "model."))
_ENCODER = ("vision_model.", "connector.")


class ModelArgs:
    @staticmethod
    def from_dict(config: JsonObject) -> llama.ModelArgs:
        # These are transformers' defaults, which some checkpoints leave out.
        defaults = {"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6}
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
        return llama.ModelArgs.from_dict(defaults | config["text_config"] | tied)


class Model(llama.Model):
    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        own = {name: tensor for name, tensor in weights.items() if not name.removeprefix("model.").startswith(_ENCODER)}
        sanitized: dict[str, mx.array] = super().sanitize({_rename(name): tensor for name, tensor in own.items()})
        return sanitized


def _rename(name: str) -> str:
    for prefix, own_prefix in _PREFIXES:
        if name.startswith(prefix):
            return own_prefix + name.removeprefix(prefix)
    return name
