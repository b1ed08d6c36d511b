"""Loads the multi-token prediction (MTP) head that Qwen3.5 and GLM checkpoints carry, and that mlx-lm drops.

The head is one decoder layer. From the model's last hidden state at a position and the token after that position, it
predicts the token after that. It shares the model's embedding and output layers.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import KVCache

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.formats.layers import settle
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families.layouts import Tensors, renamed
from warmlm.models.families.table import classes_for
from warmlm.models.quantize.rounding import match_stored_formats, quantize
from warmlm.models.weights import weights_of


@dataclass(frozen=True)
class _Family:
    prefix: str  # of the head's tensors; {layers} is the number of the model's own layers
    renames: dict[str, str]  # maps the rest of a tensor's name to ours, or to that of a one-layer model
    settings: JsonObject  # config keys that make a one-layer model's layer like the head's
    has_zero_centred_norms: bool = False


_QWEN = _Family(
    prefix=r"(?:model\.|language_model\.)*mtp\.",
    renames={
        r"^pre_fc_norm_embedding\.": "embedding_norm.",
        r"^pre_fc_norm_hidden\.": "hidden_norm.",
        r"^fc\.": "projection.",
        r"^(?=layers\.0\.|norm\.)": "model.",
    },
    settings={"full_attention_interval": 1},
    has_zero_centred_norms=True,
)
_GLM = _Family(
    prefix=r"model\.layers\.{layers}\.",
    renames={
        r"^enorm\.": "embedding_norm.",
        r"^hnorm\.": "hidden_norm.",
        r"^eh_proj\.": "projection.",
        r"^shared_head\.norm\.": "model.norm.",
        r"^(?=self_attn\.|mlp\.|\w+_layernorm\.)": "model.layers.0.",
    },
    settings={"first_k_dense_replace": 0},
)
_FAMILIES = {"qwen3_5": _QWEN, "qwen3_5_moe": _QWEN, "glm4_moe": _GLM, "glm4_moe_lite": _GLM}
_OWN_LAYERS = ("embedding_norm.", "hidden_norm.", "projection.")


def text_model(model: nn.Module) -> nn.Module:
    """Return the part of a model that has the decoder, as `model`, and the output layer."""
    return getattr(model, "language_model", model)


def output_layer(model: nn.Module) -> Callable[[mx.array], mx.array]:
    text = text_model(model)
    layer: Callable[[mx.array], mx.array] = text.lm_head if "lm_head" in text else text.model.embed_tokens.as_linear
    return layer


@dataclass(frozen=True)
class _Shared:
    """Keeps the model out of the head's own modules, so that its weights are not packed or counted twice."""

    model: nn.Module


class MTPHead(nn.Module):
    """The head, as a model that any runner can run. Each token comes with its hidden state, as an embedding would."""

    takes_embeddings = True

    def __init__(self, decoder: nn.Module, size: int, eps: float, model: nn.Module) -> None:
        super().__init__()
        self.embedding_norm = nn.RMSNorm(size, eps)
        self.hidden_norm = nn.RMSNorm(size, eps)
        self.projection = nn.Linear(2 * size, size, bias=False)
        self.decoder = decoder
        decoder.embed_tokens = nn.Identity()
        decoder.ssm_idx = None  # Qwen3.5's decoder would look for a recurrent layer
        self.shared = _Shared(model)

    def make_cache(self) -> list[KVCache]:
        return [KVCache()]

    def __call__(
        self, tokens: mx.array, cache: list[KVCache], substitute: Callable[[mx.array], mx.array] | None = None
    ) -> mx.array:
        """Return the logits, and after them the head's own hidden state, from which it drafts a further token."""
        embedded = text_model(self.shared.model).model.embed_tokens(tokens)
        previous = substitute(embedded) if substitute else embedded
        joined = mx.concatenate([self.embedding_norm(embedded), self.hidden_norm(previous)], axis=-1)
        hidden = self.decoder(self.projection(joined), cache)
        return mx.concatenate([output_layer(self.shared.model)(hidden), hidden], axis=-1)


def load_mtp_head(checkpoint: Checkpoint, model: nn.Module, bits: int | None) -> MTPHead:
    """Return the head of the checkpoint that `model` came from, with lazy weights. `bits` is --quantize."""
    config = checkpoint.config
    family = _FAMILIES.get(config.model_type)
    if not family:
        raise StartupError(f"--draft mtp is for {', '.join(_FAMILIES)}, and {checkpoint.name} is {config.model_type}.")
    tensors = _head_tensors(checkpoint, family)
    if not tensors:
        advice = "conversions mostly drop it, so serve the original checkpoint, with --quantize"
        raise StartupError(f"{checkpoint.name} has no MTP head; {advice}.")

    one_layer = _model_with_one_layer(config.values, family)
    in_decoder = one_layer.sanitize({name: tensors[name] for name in tensors if name.startswith("model.")})
    weights = renamed(in_decoder, {r"^(language_model\.)?model\.": "decoder."})
    weights |= {name: tensor for name, tensor in tensors.items() if name.startswith(_OWN_LAYERS)}
    head = MTPHead(text_model(one_layer).model, config.text["hidden_size"], config.text["rms_norm_eps"], model)
    try:
        weights = settle(weights, weights_of(head))
        match_stored_formats(head, weights)
        head.load_weights(list(weights.items()))
    except ValueError as error:
        reason = one_line(ValueError(" ".join(str(error).split())))
        raise StartupError(f"can't load the MTP head of {checkpoint.name}: {reason}.") from None
    if bits and config.quantized_bits is None:
        quantize(head, bits)
    head.eval()
    return head


def _head_tensors(checkpoint: Checkpoint, family: _Family) -> Tensors:
    stored = checkpoint.tensors()
    prefix = re.compile(family.prefix.format(layers=checkpoint.config.text["num_hidden_layers"]))
    own = {prefix.sub("", name, 1): tensor for name, tensor in stored.items() if prefix.match(name)}
    tensors = renamed(own, family.renames)
    # transformers stores norm weights less 1. Like mlx-lm, we recognise its layout by the convolutions' shape.
    is_unconverted = any("conv1d.weight" in name and tensor.shape[-1] != 1 for name, tensor in stored.items())
    if family.has_zero_centred_norms and is_unconverted:
        tensors |= {name: tensor + 1 for name, tensor in tensors.items() if name.endswith("norm.weight")}
    return tensors


def _model_with_one_layer(values: JsonObject, family: _Family) -> nn.Module:
    """Build the family's own model around one layer, so that mlx-lm's definition and renaming serve the head."""
    config = copy.deepcopy(values)
    config.get("text_config", config).update(family.settings, num_hidden_layers=1)
    build, arguments = classes_for(config, Kind.CHAT)
    return build(arguments.from_dict(config))
