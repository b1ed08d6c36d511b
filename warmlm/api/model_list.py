"""Finds the models for each dialect's list of them. It never waits for a model to load."""

import asyncio

from warmlm.api.parse.fields import shown
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.inference.catalog import Catalog
from warmlm.inference.info import ModelInfo
from warmlm.inference.spec import match_name


async def listed_models(catalog: Catalog) -> list[ModelInfo]:
    return await asyncio.to_thread(catalog.listing)


async def model_named_by(catalog: Catalog, request: Request) -> ModelInfo:
    """Describe the model whose name ends the request's path."""
    name = request.path.partition("/models/")[2].rstrip("/")
    listed = {info.name: info for info in await listed_models(catalog)}
    match = match_name(name, listed)
    if not match:
        message = f"the model {shown(name)} is not served here; GET /v1/models lists those that are"
        raise RequestError(message, "model", status=404, code="model_not_found")
    return listed[match]
