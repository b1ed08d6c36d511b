"""Idefics3's and SmolVLM's language model, which mlx-lm lacks: a Llama under other tensor names."""

from mlx_lm.models import llama

from warmlm.json_types import JsonObject
from warmlm.models.families.layouts import Tensors, renamed

MODEL_TYPES = ("idefics3", "smolvlm")
# From transformers' and mlx-vlm's names to a Llama's.
_RENAMES = {r"^language_model\.lm_head\.": "lm_head.", r"^(model\.text_model|language_model)\.": "model."}
_ENCODER = ("vision_model.", "connector.")


class ModelArgs:
    @staticmethod
    def from_dict(config: JsonObject) -> llama.ModelArgs:
        # These are transformers' defaults, which some checkpoints leave out.
        defaults = {"model_type": "llama", "num_attention_heads": 32, "rms_norm_eps": 1e-6}
        tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
        return llama.ModelArgs.from_dict(defaults | config["text_config"] | tied)


class Model(llama.Model):
    def sanitize(self, weights: Tensors) -> Tensors:
        own = {name: tensor for name, tensor in weights.items() if not name.removeprefix("model.").startswith(_ENCODER)}
        sanitized: Tensors = super().sanitize(renamed(own, _RENAMES))
        return sanitized
