"""Answers POST /v1/rerank, in the shape that Cohere's and Jina's clients share.

As in Cohere's API, a long document is scored in chunks, and gets the score of its best chunk.
"""

from collections.abc import Sequence
from dataclasses import replace

from warmlm.api.parse.encoder_input import MAX_INPUTS, log_cut
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.api.pipeline.exchange import Exchange, truncation_notice
from warmlm.api.pipeline.reply import Choice, Reply, new_id
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import ScoreRequest
from warmlm.json_types import JsonObject

MAX_CHUNKS = 10_000  # of a request: its documents times `max_chunks_per_doc`
DEFAULT_CHUNKS_PER_DOCUMENT = 64
MAX_QUERY_TOKENS = 2**20  # the query's tokens times the chunks, since the model reads it again with each

_CUT_REFUSED = "is too long by {} tokens, and the request forbids a cut; shorten it, or leave out truncate"


class RerankExchange(Exchange):
    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        if not model.reranking:
            raise RequestError(f"{model.name} is not a reranker; start warmlm with --rerank-model", "model")
        refuse_unsupported("rerank", fields)
        self._recipe = model.reranking
        self._name = model.name
        self._top_n = fields.integer("top_n", 1)
        self._returns_documents = fields.flag("return_documents")
        documents = fields.members("documents", MAX_INPUTS)
        if not documents.values:
            fields.invalid("documents", "a list of at least one document")
        self._texts = [_read_document(documents, name) for name in documents.values]
        self._places: list[slice] = []  # of each document's chunks among the request's prompts
        may_cut = read_truncate(fields, replace(model, truncate=True))  # Cohere's clients expect it by default.
        self.request = ScoreRequest(self._read_prompts(fields, may_cut))

    def scores(self, choices: Sequence[Choice]) -> list[float]:
        """Return each document's score, from the scores of the request's prompts."""
        return [max(choice.score for choice in choices[place]) for place in self._places]

    def whole(self, reply: Reply) -> JsonObject:
        ranked = sorted(enumerate(self.scores(reply.choices)), key=lambda scored: -scored[1])
        tokens = reply.usage.prompt_tokens
        return {
            "id": new_id("rerank-"),
            "object": "list",
            "model": self._name,
            "results": [self._result(index, score) for index, score in ranked[: self._top_n]],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            **truncation_notice(self.request),
        }

    def _read_prompts(self, fields: Fields, may_cut: bool) -> tuple[Prompt, ...]:
        """Make a prompt of each chunk. A document's last prompt records what was cut from it and from the query."""
        max_chunks = _read_max_chunks(fields, len(self._texts))
        max_tokens = fields.integer("max_tokens_per_doc", 1)
        may_cut_documents = may_cut or "max_tokens_per_doc" in fields or "max_chunks_per_doc" in fields
        query = self._recipe.read_query(fields.required_string("query"))
        prompts: list[Prompt] = []
        cuts = {"query": 0}  # the tokens that each field loses
        _limit_query(fields, query.repeated_tokens, len(self._texts))
        for index, text in enumerate(self._texts):
            fields.stop_if_abandoned()
            name = f"documents[{index}]"
            chunks = self._recipe.chunks_of(query, text, max_chunks, max_tokens)
            if chunks.dropped_from_query and not may_cut:
                fields.refuse("query", _CUT_REFUSED.format(chunks.dropped_from_query))
            if chunks.dropped_from_document and not may_cut_documents:
                fields.refuse(name, _CUT_REFUSED.format(chunks.dropped_from_document))
            cuts["query"] = max(cuts["query"], chunks.dropped_from_query)
            cuts[name] = chunks.dropped_from_document

            self._places.append(slice(len(prompts), len(prompts) + len(chunks.inputs)))
            prompts += map(Prompt, chunks.inputs)
            prompts[-1] = replace(prompts[-1], dropped_tokens=chunks.dropped_from_query + chunks.dropped_from_document)
            _limit_query(fields, query.repeated_tokens, len(prompts))
        for name, dropped in cuts.items():
            if dropped:
                log_cut(name, dropped, self._name)
        return tuple(prompts)

    def _result(self, index: int, score: float) -> JsonObject:
        result: JsonObject = {"index": index, "relevance_score": score}
        if self._returns_documents:
            result["document"] = {"text": self._texts[index]}
        if any(prompt.dropped_tokens for prompt in self.request.prompts[self._places[index]]):
            result["truncated"] = True
        return result


def _read_document(documents: Fields, name: str) -> str:
    if isinstance(documents.get(name), dict):
        return documents.object(name).required_string("text")
    return documents.required_string(name)


def _read_max_chunks(fields: Fields, documents: int) -> int:
    share = MAX_CHUNKS // documents
    stated = fields.integer("max_chunks_per_doc", 1)
    if stated and stated > share:
        fields.refuse(
            "max_chunks_per_doc", f"times the {documents} documents may be {MAX_CHUNKS} at most, got {stated}"
        )
    return stated or min(share, DEFAULT_CHUNKS_PER_DOCUMENT)


def _limit_query(fields: Fields, tokens: int, chunks: int) -> None:
    if tokens * chunks > MAX_QUERY_TOKENS:
        sizes = f"has {tokens} tokens, and its tokens times the {chunks} documents or chunks"
        fields.refuse("query", f"{sizes} may be {MAX_QUERY_TOKENS} at most; shorten it, or send less text")
