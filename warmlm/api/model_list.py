"""Answers GET /v1/models and /v1/models/ID, in the shape that a dialect gives. It never waits for a model to load."""

import asyncio
from collections.abc import Callable

from warmlm.api.dialect import Route
from warmlm.api.parse.fields import shown
from warmlm.errors import RequestError
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.info import ModelInfo
from warmlm.json_types import JsonObject
from warmlm.models.store.matching import match_name


def model_routes(catalog: Catalog, describe: Callable[[ModelInfo], JsonObject], *, paged: bool = False) -> list[Route]:
    """With `paged`, the list has the fields of a page. One page holds every model."""

    async def list_models(request: Request) -> Response:
        data = list(map(describe, await asyncio.to_thread(catalog.listing)))
        ids = [model["id"] for model in data] or [None]
        page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]} if paged else {}
        return json_response({"object": "list", "data": data, **page})

    async def retrieve_model(request: Request) -> Response:
        name = request.path.partition("/models/")[2].rstrip("/")
        listed = {info.name: info for info in await asyncio.to_thread(catalog.listing)}
        match = match_name(name, listed)
        if not match:
            message = f"the model {shown(name)} is not served here; GET /v1/models lists those that are"
            raise RequestError(message, "model", status=404, code="model_not_found")
        return json_response(describe(listed[match]))

    return [Route("GET", "/models", list_models), Route("GET", "/models/*", retrieve_model)]
