"""Answers POST /v1/embeddings."""

import base64
from functools import partial
from typing import TYPE_CHECKING

from warmlm.api.exchange import final_usage, truncation_notice
from warmlm.api.lazy_json import LazyList
from warmlm.api.parse.encoder_input import fit_input
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.chat.messages import JsonObject
from warmlm.errors import ContextOverflow, RequestError
from warmlm.inference.events import Embedding, Event
from warmlm.inference.request import EmbedRequest
from warmlm.inference.served import ServedModel

if TYPE_CHECKING:
    from warmlm.models.embedding import EmbeddingRecipe

MAX_INPUTS = 2048
_FOREIGN_IDS = (
    "has token ids that this model's tokenizer would not give; send the text. "
    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class EmbeddingExchange:
    """One request for embeddings, and its reply."""

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        recipe = served.embedding
        if not recipe:
            raise RequestError(f"{served.name} does not make embeddings; start warmlm with --embedding-model", "model")
        refuse_unsupported("embeddings", fields)
        self._name = served.name
        self._as_base64 = fields.one_of("encoding_format", ("float", "base64"), "float") == "base64"
        dimensions = fields.integer("dimensions", 1, recipe.size)
        inputs = _read_inputs(fields)
        truncate = read_truncate(fields, served)
        prompts = tuple(fit_input(name, partial(_tokens_of, inputs, name, recipe), truncate) for name in inputs.values)
        self.request = EmbedRequest(prompts, dimensions)

    def whole(self, events: list[Event]) -> JsonObject:
        embeddings = [event for event in events if isinstance(event, Embedding)]
        embeddings.sort(key=lambda embedding: embedding.choice)
        tokens = final_usage(events).prompt_tokens
        return {
            "object": "list",
            "data": LazyList(embeddings, self._entry),
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            **truncation_notice(self.request),
        }

    def _entry(self, embedding: Embedding) -> JsonObject:
        vector = embedding.vector
        spelled = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._as_base64 else vector.tolist()
        entry = {"object": "embedding", "index": embedding.choice, "embedding": spelled}
        was_cut = self.request.prompts[embedding.choice].dropped_tokens > 0
        return entry | {"truncated": True} if was_cut else entry


def _read_inputs(fields: Fields) -> Fields:
    """Return the inputs as the fields of an object, each under the name that an error gives it."""
    value = fields.get("input")
    if not isinstance(value, str) and not (isinstance(value, list) and value):
        fields.invalid("input", "a string, a list of strings, or token ids in place of each string")
    if isinstance(value, str) or type(value[0]) is int:
        return Fields({"input": value})
    return fields.members("input", MAX_INPUTS)


def _tokens_of(inputs: Fields, name: str, recipe: "EmbeddingRecipe", truncate: bool) -> list[int]:
    if isinstance(inputs.get(name), list):
        return _read_ids(inputs, name, recipe, truncate)
    return recipe.tokens_of(inputs.required_string(name), name, truncate)


def _read_ids(inputs: Fields, name: str, recipe: "EmbeddingRecipe", truncate: bool) -> list[int]:
    """Read an input that is token ids, and make sure that they are this tokenizer's.

    Some clients send the ids of OpenAI's tokenizer to every server, and those would give a meaningless vector.
    """
    vocabulary = recipe.vocabulary
    ids: list[int] = inputs.get(name)
    if not ids or not all(type(token) is int for token in ids):
        inputs.invalid(name, "a string or a list of token ids")
    if min(ids) < 0 or max(ids) >= len(vocabulary):
        inputs.refuse(name, _FOREIGN_IDS)
    special = vocabulary.encode("", add_special=True)
    if ids[:1] == special[:1] or ids[-1:] == special[-1:]:  # The client has added the model's own special tokens.
        if len(ids) <= recipe.maximum:
            return ids
        if not truncate:
            raise ContextOverflow(len(ids), recipe.maximum, name)
        return ids[: recipe.maximum - 1] + ids[-1:]
    text = vocabulary.decode(ids)
    if vocabulary.encode(text) != ids:
        inputs.refuse(name, _FOREIGN_IDS)
    return recipe.tokens_of(text, name, truncate)
