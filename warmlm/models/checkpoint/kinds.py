"""Tells which job a checkpoint was made for, and refuses one that is given the wrong job."""

from collections.abc import Collection
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING

from warmlm.errors import StartupError
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.families.bert_types import BERT_TYPES, PLAIN_BERT_TYPES

if TYPE_CHECKING:
    from warmlm.models.checkpoint.base import Checkpoint

_DRAFTER_ARCHITECTURE = "DFlashDraftModel"
_DIFFUSION_TYPES = ("llada",)
_MASKED_HEADS = ("ForMaskedLM", "ForPreTraining")


class Kind(Enum):
    CHAT = "chat"
    EMBEDDER = "embedder"
    RERANKER = "reranker"
    DIFFUSION = "diffusion"
    DRAFTER = "drafter"


_ADVICE = {
    Kind.CHAT: "a chat model; serve it as MODEL",
    Kind.EMBEDDER: "an embedding model; serve it as --embedding-model",
    Kind.RERANKER: "a reranker; serve it as --rerank-model",
    Kind.DIFFUSION: "a masked-diffusion model; serve it as MODEL",
    Kind.DRAFTER: "a drafter; pass it as --draft, beside the model that it was made for",
}


def kind_of(name: str, config: ModelConfig, modules: Collection[str]) -> Kind:
    """Return a model's kind. `modules` are the class names in its sentence-transformers modules.json."""
    if _DRAFTER_ARCHITECTURE in config.architectures:
        return Kind.DRAFTER
    if "Pooling" in modules:
        return Kind.EMBEDDER
    if "LogitScore" in modules or has_classifier(config):
        return Kind.RERANKER
    if config.model_type in PLAIN_BERT_TYPES:
        fills_masks = any(each.endswith(_MASKED_HEADS) for each in config.architectures)
        return Kind.DIFFUSION if fills_masks and not modules else Kind.EMBEDDER
    if is_encoder(config):
        return Kind.EMBEDDER
    if config.model_type in _DIFFUSION_TYPES:
        return Kind.DIFFUSION
    if config.model_type == "qwen3":  # without modules.json, only their names tell these from Qwen3's chat models
        own_name = PurePath(name).name.lower()
        if "reranker" in own_name:
            return Kind.RERANKER
        if "embedding" in own_name:
            return Kind.EMBEDDER
    return Kind.CHAT


def require_kind(checkpoint: "Checkpoint", wanted: Kind) -> None:
    """Raise `StartupError` unless the checkpoint can do this kind of job."""
    kind = checkpoint.kind
    config = checkpoint.config
    if kind is Kind.RERANKER and has_classifier(config) and _label_count(config) != 1:
        raise StartupError(
            f"{checkpoint.name} sorts texts into {_label_count(config)} classes, and warmlm serves no classifier "
            "but a reranker, which has one."
        )
    # sentence-transformers also embeds with a plain masked language model, and leaves its head off.
    embeds_too = wanted is Kind.EMBEDDER and kind is Kind.DIFFUSION and config.model_type in BERT_TYPES
    reranks_too = wanted is Kind.RERANKER and kind is Kind.CHAT and config.model_type == "qwen3"
    if not (kind is wanted or embeds_too or reranks_too):
        raise StartupError(f"{checkpoint.name} is {_ADVICE[kind]}.")


def is_encoder(config: ModelConfig) -> bool:
    """Return whether each token attends to those after it too, as in BERT and EmbeddingGemma."""
    is_gemmas = config.model_type == "gemma3_text" and config.stated.get("use_bidirectional_attention") is True
    return is_gemmas or config.model_type in BERT_TYPES


def has_classifier(config: ModelConfig) -> bool:
    return any(each.endswith("ForSequenceClassification") for each in config.architectures)


def _label_count(config: ModelConfig) -> int:
    """Return a classifier's number of labels. transformers leaves them out of the config when there are two."""
    return len(config.stated.get("id2label") or ()) or int(config.stated.get("num_labels", 2))
