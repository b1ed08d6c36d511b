"""Rebuilds the tokenizer that a GGUF file describes, as files that transformers reads."""

import json

from tokenizers import Tokenizer, processors

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.header import Strings
from warmlm.models.checkpoint.gguf.tokenizer import algorithms
from warmlm.models.checkpoint.gguf.tokenizer.special import whole_tokens
from warmlm.models.checkpoint.gguf.tokenizer.splitting import splitting_named

# By `tokenizer.ggml.model`.
_ALGORITHMS = {
    "gpt2": algorithms.byte_level,
    "llama": algorithms.sentence_piece,
    "gemma4": algorithms.sentence_piece,
    "bert": algorithms.word_piece,
    "t5": algorithms.unigram,
}


def tokenizer_files(metadata: JsonObject, *, for_encoder: bool = False) -> dict[str, bytes]:
    """Return tokenizer.json and tokenizer_config.json. Raise `ValueError` for a kind of tokenizer that we lack."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    keys |= {key: list(value) for key, value in keys.items() if isinstance(value, Strings)}
    kind = keys.get("model")
    if kind not in _ALGORITHMS:
        raise ValueError(f"its tokenizer is of the kind {str(kind)[:50]!r}, which warmlm does not read")
    tokens = _distinct(algorithms.word_pieces(keys) if kind == "bert" else keys["tokens"])
    tokenizer = _ALGORITHMS[kind](tokens, keys)
    tokenizer.add_tokens(whole_tokens(tokens, keys))
    ids = _start_and_end(tokens, keys)
    _frame(tokenizer, tokens, ids, _added_roles(keys, for_encoder) & ids.keys(), doubles_end=kind != "bert")

    config: JsonObject = {f"{role}_token": tokens[index] for role, index in ids.items()}
    if kind == "bert":
        config |= {"cls_token": config["bos_token"], "sep_token": config["eos_token"]}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _templates(metadata)}
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


def _distinct(tokens: list[str]) -> list[str]:
    """Rename all but the last of each set of duplicate tokens, since a vocabulary maps a text to one id."""
    last = {token: index for index, token in enumerate(tokens)}
    return [token if token and last[token] == index else f"[UNUSED{index}]" for index, token in enumerate(tokens)]


def _start_and_end(tokens: list[str], keys: JsonObject) -> dict[str, int]:
    """Return the ids of the "bos" and "eos" tokens. For BERT, they are [CLS] and [SEP]."""
    ids = {"llama": {"bos": 1, "eos": 2}, "bert": {"bos": 101, "eos": 102}}.get(keys["model"], {})
    roles = {"bos": "bos", "eos": "eos"}
    if keys["model"] == "bert":
        roles |= {"cls": "bos", "seperator": "eos"}  # GGUF's key has this typo
    for stated, role in roles.items():
        if 0 <= keys.get(f"{stated}_token_id", -1) < len(tokens):
            ids[role] = keys[f"{stated}_token_id"]
    return ids


def _added_roles(keys: JsonObject, for_encoder: bool) -> set[str]:
    """Return which of "bos" and "eos" go around a text. An encoder has both, unless its file says otherwise."""
    kind = keys["model"]
    if kind == "bert":
        return {"bos", "eos"}
    usual_bos = splitting_named(keys.get("pre")).adds_bos if kind == "gpt2" else kind == "llama"
    adds = {
        "bos": keys.get("add_bos_token", usual_bos or for_encoder) or kind == "gemma4",
        "eos": keys.get("add_eos_token", kind == "t5" or for_encoder),
    }
    return {role for role in adds if adds[role]}


def _frame(tokenizer: Tokenizer, tokens: list[str], ids: dict[str, int], added: set[str], doubles_end: bool) -> None:
    """Set what goes around a text, and around a reranker's pair. RoBERTa has two end tokens between the pair."""
    before = ["bos"] if "bos" in added else []
    after = ["eos"] if "eos" in added else []
    between = after * 2 if doubles_end else after
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *between, "$B", *after],
        special_tokens=[{"id": role, "ids": [index], "tokens": [tokens[index]]} for role, index in ids.items()],
    )


def _templates(metadata: JsonObject) -> str | list[JsonObject] | None:
    default = metadata.get("tokenizer.chat_template")
    for_tools = metadata.get("tokenizer.chat_template.tool_use")
    if default and for_tools:
        return [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]
    return default or None
