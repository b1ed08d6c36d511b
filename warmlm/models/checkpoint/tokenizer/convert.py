"""Converts a tokenizer of transformers', or a GGUF file's, to our own form, and that form to bytes and back."""

import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models

from warmlm.chat.tokenizer import PretrainedTokenizer, TokenBytes
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.tokenizer.codecs import FastCodec, TransformersCodec
from warmlm.upstream import unwrap_tokenizer

_REPLACEMENT = "\ufffd"
_ROLES = ("bos", "eos", "sep", "cls")  # the special tokens that a GGUF file names, in transformers' order
_COPIED = (
    "bos_token bos_token_id cls_token_id sep_token_id mask_token_id model_max_length special_tokens_map chat_template"
)
_NOT_JSON = ("codec", "token_bytes", "python_template")
# A class that overrides none of these only passes texts and tokens on to the `tokenizers` library.
_CODEC_METHODS = "__call__ encode _encode_plus decode _decode convert_tokens_to_string get_vocab"


def from_transformers(wrapper: Any) -> PretrainedTokenizer:
    """Take mlx-lm's wrapper of a tokenizer, which also knows the chat templates that are written in Python."""
    from transformers import TokenizersBackend

    tokenizer = unwrap_tokenizer(wrapper)
    has_python_template = wrapper.chat_template is None and wrapper.has_chat_template
    kind = type(tokenizer)
    is_plain = kind.__module__.startswith("transformers.") and all(
        getattr(kind, name) is getattr(TokenizersBackend, name) for name in _CODEC_METHODS.split()
    )
    decoder = tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else decoders.ByteLevel()
    added = tokenizer.added_tokens_decoder
    return PretrainedTokenizer(
        codec=FastCodec(tokenizer.backend_tokenizer) if is_plain else TransformersCodec(tokenizer),
        token_bytes=_token_bytes(tokenizer.get_vocab(), added, tokenizer.convert_tokens_to_string, decoder),
        eos_token_ids=sorted(wrapper.eos_token_ids),
        python_template=partial(wrapper.apply_chat_template, tokenize=False) if has_python_template else None,
        **_added_fields(added),
        **{name: getattr(tokenizer, name) for name in _COPIED.split()},
    )


def from_backend(backend: Tokenizer, config: JsonObject) -> PretrainedTokenizer:
    """Return what transformers would make of a GGUF file's tokenizer and its tokenizer_config.json."""
    named = {f"{role}_token": config[f"{role}_token"] for role in _ROLES if f"{role}_token" in config}
    whole = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([AddedToken(text, special=True) for text in named.values() if text not in whole])
    ids = {name: backend.token_to_id(text) for name, text in named.items()}
    template = config.get("chat_template")
    added = backend.get_added_tokens_decoder()
    join = backend.decoder.decode if backend.decoder else " ".join
    return PretrainedTokenizer(
        codec=FastCodec(backend),
        token_bytes=_token_bytes(backend.get_vocab(), added, join, backend.decoder),
        eos_token_ids=[token for token in [ids.get("eos_token")] if token is not None],
        bos_token=named.get("bos_token"),
        bos_token_id=ids.get("bos_token"),
        cls_token_id=ids.get("cls_token"),
        sep_token_id=ids.get("sep_token"),
        special_tokens_map=named,
        chat_template={each["name"]: each["template"] for each in template} if isinstance(template, list) else template,
        **_added_fields(added),
    )


def serialize(tokenizer: PretrainedTokenizer) -> list[bytes] | None:
    """Return the parts that `deserialize` takes, or None for a tokenizer that needs transformers to run."""
    if tokenizer.python_template or not isinstance(tokenizer.codec, FastCodec):
        return None
    backend = tokenizer.codec.backend
    values = {name: value for name, value in vars(tokenizer).items() if name not in _NOT_JSON}
    values["splits_special"] = backend.encode_special_tokens  # which its own JSON leaves out
    table = tokenizer.token_bytes
    return [json.dumps(values).encode(), backend.to_str().encode(), table.joined, table.starts.tobytes()]


def deserialize(parts: Sequence[bytes]) -> PretrainedTokenizer:
    stated, backend_json, joined, starts = parts
    values = json.loads(stated)
    backend = Tokenizer.from_buffer(backend_json)
    backend.encode_special_tokens = values.pop("splits_special")
    return PretrainedTokenizer(codec=FastCodec(backend), token_bytes=TokenBytes(joined, array("I", starts)), **values)


def _added_fields(added: Mapping[int, AddedToken]) -> JsonObject:
    return {
        "added": {token.content: index for index, token in added.items()},
        "special": [index for index, token in added.items() if token.special],
    }


def _token_bytes(
    ids: Mapping[str, int], added: Mapping[int, AddedToken], join: Callable[[list[str]], str], decoder: Any
) -> TokenBytes:
    """Ask the tokenizer's own decoder for the bytes of every token."""
    whole = {token.content for token in added.values()}
    table = [b""] * (max(ids.values(), default=-1) + 1)
    partial_characters = []
    for piece, token in ids.items():
        # A decoder treats a text's first token specially, so each token is decoded after another.
        text = piece if piece in whole else join(["a", piece])[1:]
        table[token] = text.encode()
        if _REPLACEMENT in text and _REPLACEMENT not in piece:
            partial_characters.append(piece)
    if partial_characters:
        from llguidance import LLTokenizer

        # A decoder only gives text, so llguidance reads the tokens that are not whole characters.
        small = Tokenizer(models.BPE({piece: index for index, piece in enumerate(partial_characters)}, []))
        small.decoder = decoder
        reader = LLTokenizer(small.to_str(), eos_token=0, slices=[])
        for index, piece in enumerate(partial_characters):
            table[ids[piece]] = reader.decode_bytes([index]) or b"\xff"  # llguidance drops this byte as a marker.
    return TokenBytes.of(table)
