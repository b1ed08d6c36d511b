"""Tells from config.json or a GGUF header whether warmlm can run a model. It reads no weights and no tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families.bert_types import BERT_TYPES
from warmlm.models.store.names import is_path
from warmlm.upstream import model_module

if TYPE_CHECKING:
    from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint
    from warmlm.models.checkpoint.gguf.metadata import Source

_DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The model types that families/table.py has classes for. That module imports MLX.
OWN_TYPES = {
    Kind.CHAT: ("idefics3", "smolvlm"),
    Kind.EMBEDDER: (*BERT_TYPES, *_DECODER_TYPES, "gemma3_text"),
    Kind.RERANKER: (*BERT_TYPES, *_DECODER_TYPES),
    Kind.DIFFUSION: (*BERT_TYPES, "llada"),
}


def refuse_unrunnable(checkpoint: Checkpoint) -> None:
    """Raise `StartupError` for an architecture or a format that warmlm lacks. The message has no local path."""
    name = Path(checkpoint.name).name if is_path(checkpoint.name) else checkpoint.name
    config = checkpoint.config
    kind = checkpoint.kind
    config.check_format(name)
    if checkpoint.format == "gguf":
        refuse_unrunnable_gguf(name, cast("GGUFCheckpoint", checkpoint).source)
    if kind is Kind.DRAFTER or config.values.get("model_file"):  # the second brings its own Python code
        return
    model_type = str(config.values["model_type"])[:100]
    if model_type in OWN_TYPES[kind]:
        return
    if kind is not Kind.CHAT:
        known = ", ".join(OWN_TYPES[kind])
        raise StartupError(f"can't run {name}: warmlm has no {model_type!r} {kind.value}; its families are {known}.")
    if not model_module(model_type, config.architectures):
        raise StartupError(f"can't run {name}: its model type is {model_type!r}, which mlx-lm and warmlm lack.")


def refuse_unrunnable_gguf(name: str, source: "Source") -> None:
    """Raise `StartupError` for an architecture or a tensor type that warmlm lacks."""
    from warmlm.models.checkpoint.gguf.blocks import BLOCK_TYPES
    from warmlm.models.checkpoint.gguf.checkpoint import architecture_of
    from warmlm.models.checkpoint.gguf.tensors import FLOAT_TYPES

    try:
        architecture_of(source)
        layers = source.keys.get("block_count", 0)
        draft_layers = range(layers - source.keys.get("nextn_predict_layers", 0), layers)
    except (ValueError, TypeError) as error:
        raise StartupError(f"can't run {name}: {one_line(error)}.") from None
    unread = tuple(f"blk.{index}." for index in draft_layers[: len(source.tensors)])
    types = {info.type for info in source.tensors.values() if not info.name.startswith(unread)}
    unknown = ", ".join(sorted(types - FLOAT_TYPES.keys() - BLOCK_TYPES.keys()))
    if unknown:
        raise StartupError(f"can't run {name}: it has {unknown} tensors; pick a file such as Q4_K_M.")


def has_family(config: ModelConfig) -> bool:
    """Return whether a model of this type can run, for some job. The Hub's summary of a config is enough for this."""
    is_ours = any(config.model_type in types for types in OWN_TYPES.values())
    return is_ours or model_module(config.model_type, config.architectures) is not None
