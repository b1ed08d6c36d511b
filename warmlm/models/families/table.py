"""Picks the class that implements a model: one of ours, or one of mlx-lm's."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, cast

from mlx import nn

from warmlm import upstream
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families import idefics3
from warmlm.models.families.bert import Bert, BertCrossEncoder, MaskedBert
from warmlm.models.families.bert_types import BERT_TYPES
from warmlm.models.families.corrections import correct, language_model_of
from warmlm.models.families.decoder import DECODER_TYPES, DecoderEmbedder, DecoderReranker
from warmlm.models.families.dflash import DFlash, DFlashConfig
from warmlm.models.families.embedding_gemma import EmbeddingGemma
from warmlm.models.families.layers import Config
from warmlm.models.families.layouts import Tensors, to_known_layout
from warmlm.models.families.llada import LLaDA


class ArgsClass(Protocol):
    """The class of a model's argument."""

    def from_dict(self, config: JsonObject, /) -> object: ...


# The families that mlx-lm lacks, by model type and job. Each class is built from a `Config`.
_OWN_FAMILIES: dict[tuple[str, Kind], type] = {
    **{(name, Kind.EMBEDDER): Bert for name in BERT_TYPES},
    **{(name, Kind.DIFFUSION): MaskedBert for name in BERT_TYPES},
    **{(name, Kind.RERANKER): BertCrossEncoder for name in BERT_TYPES},
    **{(name, Kind.EMBEDDER): DecoderEmbedder for name in DECODER_TYPES},
    **{(name, Kind.RERANKER): DecoderReranker for name in DECODER_TYPES},
    ("gemma3_text", Kind.EMBEDDER): EmbeddingGemma,
    ("llada", Kind.DIFFUSION): LLaDA,
}


def classes_for(config: JsonObject, kind: Kind) -> tuple[Callable[..., nn.Module], ArgsClass]:
    """Return what builds the model, and the class whose `from_dict` makes its argument."""
    if kind is Kind.DRAFTER:
        return DFlash, DFlashConfig
    family, _ = language_model_of(config)
    upstream.require_family(family)
    if kind is Kind.CHAT and config["model_type"] in idefics3.MODEL_TYPES:
        return idefics3.Model, idefics3.ModelArgs
    own = _OWN_FAMILIES.get((config["model_type"], kind))
    if own:
        return own, cast(ArgsClass, Config)
    if kind is not Kind.CHAT:
        known = ", ".join(name for name, job in _OWN_FAMILIES if job is kind)
        raise StartupError(f"warmlm has no {config['model_type']} {kind.value}; the families that it has are {known}.")
    model_class, args_class = upstream.model_classes(config)
    return partial(_build_corrected, model_class, config), args_class


def _build_corrected(model_class: type, config: JsonObject, args: object) -> nn.Module:
    model = model_class(args)
    correct(model, config)

    def sanitize_once(tensors: Tensors) -> Tensors:
        del model.sanitize  # uncovers the class's method, and breaks the reference cycle
        tensors = to_known_layout(config["model_type"], tensors)
        return model.sanitize(tensors) if hasattr(model, "sanitize") else tensors

    model.sanitize = sanitize_once
    return model
