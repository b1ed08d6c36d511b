"""Answers POST /api/embed, and /api/embeddings, which is its older form for one text."""

from functools import partial
from typing import TYPE_CHECKING

from warmlm.api.exchange import final_usage, truncation_notice
from warmlm.api.lazy_json import LazyList
from warmlm.api.ollama.exchange import Arrival
from warmlm.api.openai.embeddings import MAX_INPUTS
from warmlm.api.parse.encoder_input import fit_input
from warmlm.api.parse.fields import Fields
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.events import Embedding, Event
from warmlm.inference.request import EmbedRequest
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    from warmlm.models.encoders.embedding import EmbeddingRecipe


class EmbedQuery:
    """A request with no input only loads the model."""

    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self._arrival = arrival
        recipe = _recipe(arrival)
        is_list = isinstance(fields.get("input"), list)
        inputs = fields.members("input", MAX_INPUTS) if is_list else _single(fields, "input")
        dimensions = fields.integer("dimensions", 0) or recipe.size
        prompts = _prompts(inputs, recipe, truncate=fields.flag("truncate", True))
        self.request = EmbedRequest(prompts, dimensions if dimensions < recipe.size else None)

    def whole(self, events: list[Event]) -> JsonObject:
        return {
            "model": self._arrival.model,
            "embeddings": LazyList(_embeddings(events), _unit_vector),
            **self._arrival.durations(),
            "prompt_eval_count": final_usage(events).prompt_tokens if events else 0,
            **truncation_notice(self.request),
        }


class OldEmbeddingQuery:
    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self.request = EmbedRequest(_prompts(_single(fields, "prompt"), _recipe(arrival), truncate=True))

    def whole(self, events: list[Event]) -> JsonObject:
        return {"embedding": _embeddings(events)[0].vector.tolist() if events else []}


def _recipe(arrival: Arrival) -> "EmbeddingRecipe":
    served = arrival.served
    if not served.embedding:
        raise RequestError(f"{served.name} does not support embeddings; start warmlm with --embedding-model", "model")
    return served.embedding


def _single(fields: Fields, name: str) -> Fields:
    text = fields.string(name)
    return Fields({name: text} if text else {})


def _prompts(inputs: Fields, recipe: "EmbeddingRecipe", *, truncate: bool) -> tuple[Prompt, ...]:
    return tuple(
        fit_input(partial(recipe.tokens_of, inputs.required_string(name), name), truncate) for name in inputs.values
    )


def _embeddings(events: list[Event]) -> list[Embedding]:
    return sorted((event for event in events if isinstance(event, Embedding)), key=lambda event: event.choice)


def _unit_vector(embedding: Embedding) -> list[float]:
    """/api/embed gives vectors of length 1, whether or not the model normalises them."""
    vector = embedding.vector
    length = float(vector @ vector) ** 0.5
    values: list[float] = (vector / (length or 1)).tolist()
    return values
