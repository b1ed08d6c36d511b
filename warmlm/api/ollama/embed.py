"""Answers POST /api/embed, and /api/embeddings, which is its older form for one text."""

from typing import TYPE_CHECKING

from warmlm.api.ollama.exchange import Arrival
from warmlm.api.parse.encoder_input import MAX_INPUTS, fit_inputs
from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.exchange import Exchange, truncation_notice
from warmlm.api.pipeline.lazy_json import LazyList
from warmlm.api.pipeline.reply import Choice, Reply
from warmlm.errors import RequestError
from warmlm.inference.request import EmbedRequest
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    from warmlm.models.encoders.embedding import EmbeddingRecipe


class EmbedExchange(Exchange):
    """A request with no input only loads the model."""

    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self._arrival = arrival
        recipe = _recipe(arrival)
        dimensions = fields.integer("dimensions", 0) or recipe.size
        prompts = fit_inputs(fields, _read_inputs(fields), recipe, fields.flag("truncate", True))
        self.request = EmbedRequest(prompts, dimensions if dimensions < recipe.size else None)

    def whole(self, reply: Reply) -> JsonObject:
        return {
            "model": self._arrival.name,
            "embeddings": LazyList(reply.choices, _unit_vector),
            **self._arrival.durations(),
            "prompt_eval_count": reply.usage.prompt_tokens if reply.choices else 0,
            **truncation_notice(self.request),
        }


class OldEmbeddingExchange(Exchange):
    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self.request = EmbedRequest(fit_inputs(fields, _single(fields, "prompt"), _recipe(arrival), True))

    def whole(self, reply: Reply) -> JsonObject:
        return {"embedding": reply.first.vector.tolist() if reply.choices else []}


def _recipe(arrival: Arrival) -> "EmbeddingRecipe":
    model = arrival.model
    if not model.embedding:
        raise RequestError(f"{model.name} does not support embeddings; start warmlm with --embedding-model", "model")
    return model.embedding


def _read_inputs(fields: Fields) -> dict[str, str]:
    if not isinstance(fields.get("input"), list):
        return _single(fields, "input")
    inputs = fields.members("input", MAX_INPUTS)
    return {name: inputs.required_string(name) for name in inputs.values}


def _single(fields: Fields, name: str) -> dict[str, str]:
    text = fields.string(name)
    return {name: text} if text else {}


def _unit_vector(choice: Choice) -> list[float]:
    """/api/embed gives vectors of length 1, whether or not the model normalises them."""
    vector = choice.vector
    length = float(vector @ vector) ** 0.5
    values: list[float] = (vector / (length or 1)).tolist()
    return values
