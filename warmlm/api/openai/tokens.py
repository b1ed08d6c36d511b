"""Answers POST /tokenize and /detokenize. Clients of vLLM and of llama.cpp name the fields differently; both work."""

from warmlm.api.lazy_json import LazyList
from warmlm.api.openai.chat_input import read_conversation
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 2_000_000


def tokenize(fields: Fields, served: LoadedModel) -> JsonObject:
    vocabulary = served.prompter.vocabulary
    with_pieces = fields.flag("with_pieces")
    with_labels = fields.flag("return_token_strs")
    tokens = read_tokens(fields, served)
    reply: dict[str, Json] = {"tokens": tokens, "count": len(tokens), "max_model_len": served.prompter.maximum + 1}
    if with_pieces:
        reply["tokens"] = LazyList(tokens, lambda token: {"id": token, "piece": _piece(vocabulary, token)})
    if with_labels:
        reply["token_strs"] = LazyList(tokens, vocabulary.label_of)
    return reply


def read_tokens(fields: Fields, served: LoadedModel) -> list[int]:
    """Tokenise a request's text, or the prompt that its messages make."""
    if "messages" in fields:
        return served.prompter.chat(read_conversation(fields, ImageReader(served))).tokens
    name = next((name for name in ("content", "text") if name in fields), "prompt")
    text = fields.required_string(name)
    if len(text) > MAX_CHARACTERS:
        fields.refuse(name, f"may have {MAX_CHARACTERS} characters at most, got {len(text)}")
    if not fields.flag("parse_special", True):
        fields.refuse("parse_special", "can't be false; send the text as a message, in which control tokens stay text")
    add_special = fields.flag("add_special_tokens") or fields.flag("add_special")
    return served.prompter.vocabulary.encode(text, add_special=add_special)


def detokenize(fields: Fields, served: LoadedModel) -> JsonObject:
    tokens = fields.token_ids("tokens", fields.get("tokens"), served.token_count)
    if len(tokens) > MAX_TOKENS:
        fields.refuse("tokens", f"may have {MAX_TOKENS} members at most, got {len(tokens)}")
    return dict.fromkeys(("text", "prompt", "content"), served.prompter.vocabulary.decode(tokens))


def _piece(vocabulary: Vocabulary, token: int) -> str | list[int]:
    """Return a token's text, or its bytes if it holds part of a character, as llama.cpp does."""
    data = vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
