"""Answers POST /tokenize and /detokenize. Clients of vLLM and of llama.cpp name the fields differently; both work."""

from warmlm.api.openai.chat_input import read_conversation
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.pipeline.lazy_json import LazyList
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject

MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 2_000_000


def tokenize(fields: Fields, model: LoadedModel) -> JsonObject:
    vocabulary = model.prompter.vocabulary
    with_pieces = fields.flag("with_pieces")
    with_labels = fields.flag("return_token_strs")
    tokens = read_tokens(fields, model)
    reply: JsonObject = {"tokens": tokens, "count": len(tokens), "max_model_len": model.prompter.maximum + 1}
    if with_pieces:
        reply["tokens"] = LazyList(tokens, lambda token: {"id": token, "piece": _piece(vocabulary, token)})
    if with_labels:
        reply["token_strs"] = LazyList(tokens, vocabulary.label_of)
    return reply


def read_tokens(fields: Fields, model: LoadedModel) -> list[int]:
    """Tokenise a request's text, or the prompt that its messages make."""
    if "messages" in fields:
        return model.prompter.chat(read_conversation(fields, ImageReader(model))).tokens
    name = next((name for name in ("content", "text") if name in fields), "prompt")
    text = fields.required_string(name)
    if len(text) > MAX_CHARACTERS:
        fields.refuse(name, f"may have {MAX_CHARACTERS} characters at most, got {len(text)}")
    if not fields.flag("parse_special", True):
        fields.refuse("parse_special", "can't be false; send the text as a message, in which control tokens stay text")
    add_special = fields.flag("add_special_tokens") or fields.flag("add_special")
    return model.prompter.vocabulary.encode(text, add_special=add_special)


def detokenize(fields: Fields, model: LoadedModel) -> JsonObject:
    tokens = fields.token_ids("tokens", fields.get("tokens"), model.token_count)
    if len(tokens) > MAX_TOKENS:
        fields.refuse("tokens", f"may have {MAX_TOKENS} members at most, got {len(tokens)}")
    return dict.fromkeys(("text", "prompt", "content"), model.prompter.vocabulary.decode(tokens))


def _piece(vocabulary: Vocabulary, token: int) -> str | list[int]:
    """Return a token's text, or its bytes if it holds part of a character, as llama.cpp does."""
    data = vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
