"""Answers GET /v1/models and /v1/models/ID in OpenAI's shape."""

from warmlm.api.model_list import ModelCard, ModelList
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.json_types import JsonObject


async def list_models(models: ModelList, request: Request) -> Response:
    return json_response({"object": "list", "data": [_model(card) for card in await models.cards()]})


async def retrieve_model(models: ModelList, request: Request) -> Response:
    return json_response(_model(await models.named_by(request)))


def _model(card: ModelCard) -> JsonObject:
    known = {"max_model_len": card.context, "capabilities": list(card.capabilities), "dimensions": card.dimensions}
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "warmlm",
        "loaded": card.loaded,
        **{name: value for name, value in known.items() if value},
    }
