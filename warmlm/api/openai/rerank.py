"""Answers POST /v1/rerank, in the shape that Cohere's and Jina's clients share."""

from typing import TYPE_CHECKING

from warmlm.api.parse.encoder_input import MAX_INPUTS, fit_inputs, too_long
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.api.pipeline.exchange import Exchange, truncation_notice
from warmlm.api.pipeline.reply import Choice, Reply, new_id
from warmlm.errors import ContextOverflow, RequestError
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import ScoreRequest
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    from warmlm.models.encoders.rerank import Query, RerankRecipe

MAX_QUERY_TOKENS = 2**20  # the query's tokens times the documents
_MOST_CHARACTERS_A_TOKEN = 64


class RerankExchange(Exchange):
    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        recipe = model.reranking
        if not recipe:
            raise RequestError(f"{model.name} is not a reranker; start warmlm with --rerank-model", "model")
        refuse_unsupported("rerank", fields)
        self._name = model.name
        self._top_n = fields.integer("top_n", 1)
        self._returns_documents = fields.flag("return_documents")
        document_limit = fields.integer("max_tokens_per_doc", 1)
        truncate = read_truncate(fields, model) or document_limit is not None
        documents = fields.members("documents", MAX_INPUTS)
        if not documents.values:
            fields.invalid("documents", "a list of at least one document")
        self._texts = [_read_document(documents, name) for name in documents.values]
        query = _read_query(fields, recipe, truncate, len(self._texts))

        def tokens_of(text: str, name: str, cut: bool) -> list[int]:
            start = _start_of(text, document_limit, recipe) if document_limit else text
            return recipe.tokens_of(query, start, name, cut)

        named = dict(zip(documents.values, self._texts, strict=True))
        self.request = ScoreRequest(fit_inputs(fields, named, tokens_of, truncate))

    def whole(self, reply: Reply) -> JsonObject:
        ranked = sorted(reply.choices, key=lambda choice: -choice.score)
        tokens = reply.usage.prompt_tokens
        return {
            "id": new_id("rerank-"),
            "object": "list",
            "model": self._name,
            "results": [self._result(choice) for choice in ranked[: self._top_n]],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            **truncation_notice(self.request),
        }

    def _result(self, choice: Choice) -> JsonObject:
        result: JsonObject = {"index": choice.index, "relevance_score": choice.score}
        if self._returns_documents:
            result["document"] = {"text": self._texts[choice.index]}
        if self.request.prompts[choice.index].dropped_tokens:
            result["truncated"] = True
        return result


def _read_query(fields: Fields, recipe: "RerankRecipe", truncate: bool, documents: int) -> "Query":
    """Read the query. The model reads it again with each document, so that product has a limit."""
    try:
        query = recipe.read_query(fields.required_string("query"), truncate)
    except ContextOverflow as overflow:
        raise too_long(overflow) from None
    if query.repeated_tokens * documents > MAX_QUERY_TOKENS:
        sizes = f"has {query.repeated_tokens} tokens, and its tokens times the {documents} documents"
        fields.refuse("query", f"{sizes} may be {MAX_QUERY_TOKENS} at most; shorten it, or send fewer documents")
    return query


def _read_document(documents: Fields, name: str) -> str:
    if isinstance(documents.get(name), dict):
        return documents.object(name).required_string("text")
    return documents.required_string(name)


def _start_of(text: str, limit: int, recipe: "RerankRecipe") -> str:
    """Return the text of a document's first `limit` tokens."""
    if limit >= recipe.maximum:
        return text
    tokens = recipe.vocabulary.encode(text[: limit * _MOST_CHARACTERS_A_TOKEN])
    return recipe.vocabulary.decode(tokens[:limit]) if len(tokens) > limit else text
