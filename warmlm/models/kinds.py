"""Tells which job a checkpoint was made for, and refuses one that is given the wrong job."""

from collections.abc import Collection
from enum import Enum
from typing import Protocol

from warmlm.errors import StartupError
from warmlm.models.config import BERT_TYPES, ModelConfig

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


class _Described(Protocol):
    name: str
    config: ModelConfig

    @property
    def kind(self) -> Kind: ...


def kind_of(config: ModelConfig, modules: Collection[str]) -> Kind:
    """Return a model's kind. `modules` are the class names in its sentence-transformers modules.json."""
    if _DRAFTER_ARCHITECTURE in config.architectures:
        return Kind.DRAFTER
    if "Pooling" in modules:
        return Kind.EMBEDDER
    if "LogitScore" in modules or _has_head(config, "ForSequenceClassification"):
        return Kind.RERANKER
    if config.model_type in BERT_TYPES:
        return Kind.DIFFUSION if _has_head(config, *_MASKED_HEADS) and not modules else Kind.EMBEDDER
    return Kind.DIFFUSION if config.model_type in _DIFFUSION_TYPES else Kind.CHAT


def require_kind(checkpoint: _Described, wanted: Kind) -> None:
    """Raise `StartupError` unless the checkpoint can do this kind of job."""
    kind = checkpoint.kind
    # sentence-transformers also embeds with a plain masked language model, and leaves its head off.
    embeds_too = kind is Kind.DIFFUSION and checkpoint.config.model_type in BERT_TYPES
    if kind is wanted or (wanted is Kind.EMBEDDER and embeds_too):
        return
    raise StartupError(f"{checkpoint.name} is {_ADVICE[kind]}.")


def _has_head(config: ModelConfig, *suffixes: str) -> bool:
    return any(name.endswith(suffixes) for name in config.architectures)
