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
from warmlm.errors import RequestError
from warmlm.inference.events import Embedding, Event
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import EmbedRequest
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    from warmlm.models.encoders.embedding import EmbeddingRecipe

MAX_INPUTS = 2048
# Ids don't say which tokenizer gave them, and OpenAI's would give the vector of another text.
_NO_TOKEN_IDS = (
    "has token ids, which may be those of OpenAI's tokenizer; send the text. "
    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class EmbeddingExchange:
    """One request for embeddings, and its reply."""

    def __init__(self, fields: Fields, served: LoadedModel) -> None:
        recipe = served.embedding
        if not recipe:
            raise RequestError(f"{served.name} does not make embeddings; start warmlm with --embedding-model", "model")
        refuse_unsupported("embeddings", fields)
        self._name = served.name
        self._as_base64 = fields.one_of("encoding_format", ("float", "base64"), "float") == "base64"
        dimensions = fields.integer("dimensions", 1, recipe.size)
        inputs = _read_inputs(fields)
        truncate = read_truncate(fields, served)
        prompts = tuple(fit_input(partial(_tokens_of, inputs, name, recipe), truncate) for name in inputs.values)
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
        fields.invalid("input", "a string or a list of strings")
    if isinstance(value, str) or type(value[0]) is int:
        return Fields({"input": value})
    return fields.members("input", MAX_INPUTS)


def _tokens_of(inputs: Fields, name: str, recipe: "EmbeddingRecipe", truncate: bool) -> list[int]:
    if isinstance(inputs.get(name), list):
        inputs.refuse(name, _NO_TOKEN_IDS)
    return recipe.tokens_of(inputs.required_string(name), name, truncate)
