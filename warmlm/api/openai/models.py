"""Answers GET /v1/models and /v1/models/ID in OpenAI's shape."""

from warmlm.api.model_list import listed_models, model_named_by
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.info import ModelInfo
from warmlm.json_types import JsonObject


async def list_models(catalog: Catalog, request: Request) -> Response:
    return json_response({"object": "list", "data": [_model(info) for info in await listed_models(catalog)]})


async def retrieve_model(catalog: Catalog, request: Request) -> Response:
    return json_response(_model(await model_named_by(catalog, request)))


def _model(info: ModelInfo) -> JsonObject:
    known = {"max_model_len": info.context, "capabilities": list(info.capabilities), "dimensions": info.dimensions}
    return {
        "id": info.name,
        "object": "model",
        "created": int(info.modified),
        "owned_by": "warmlm",
        "loaded": info.loaded,
        **{name: value for name, value in known.items() if value},
    }
