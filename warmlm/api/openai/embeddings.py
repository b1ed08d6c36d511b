"""Answers POST /v1/embeddings."""

import base64

from warmlm.api.parse.encoder_input import MAX_INPUTS, fit_inputs
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.api.pipeline.exchange import Exchange, truncation_notice
from warmlm.api.pipeline.lazy_json import LazyList
from warmlm.api.pipeline.reply import Choice, Reply
from warmlm.errors import RequestError
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import EmbedRequest
from warmlm.json_types import JsonObject

# Token ids don't name their tokenizer. Ids from OpenAI's tokenizer would be embedded as a different text.
_NO_TOKEN_IDS = (
    "has token ids, which may be those of OpenAI's tokenizer; send the text. "
    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class EmbeddingExchange(Exchange):
    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        recipe = model.embedding
        if not recipe:
            raise RequestError(f"{model.name} does not make embeddings; start warmlm with --embedding-model", "model")
        refuse_unsupported("embeddings", fields)
        self._name = model.name
        self._as_base64 = fields.one_of("encoding_format", ("float", "base64"), "float") == "base64"
        dimensions = fields.integer("dimensions", 1, recipe.size)
        prompts = fit_inputs(fields, _read_inputs(fields), recipe, read_truncate(fields, model))
        self.request = EmbedRequest(prompts, dimensions)

    def whole(self, reply: Reply) -> JsonObject:
        tokens = reply.usage.prompt_tokens
        return {
            "object": "list",
            "data": LazyList(reply.choices, self._entry),
            "model": self._name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            **truncation_notice(self.request),
        }

    def _entry(self, choice: Choice) -> JsonObject:
        vector = choice.vector
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._as_base64 else vector.tolist()
        entry = {"object": "embedding", "index": choice.index, "embedding": values}
        was_cut = self.request.prompts[choice.index].dropped_tokens > 0
        return entry | {"truncated": True} if was_cut else entry


def _read_inputs(fields: Fields) -> dict[str, str]:
    """Return the texts, each under the name that an error gives it."""
    value = fields.get("input")
    if isinstance(value, str):
        return {"input": value}
    if not (isinstance(value, list) and value):
        fields.invalid("input", "a string or a list of strings")
    if type(value[0]) is int:
        fields.refuse("input", _NO_TOKEN_IDS)
    inputs = fields.members("input", MAX_INPUTS)
    for name, member in inputs.values.items():
        if isinstance(member, list):
            inputs.refuse(name, _NO_TOKEN_IDS)
    return {name: inputs.required_string(name) for name in inputs.values}
