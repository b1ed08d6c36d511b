"""Answers GET /v1/models and /v1/models/ID in Anthropic's shape."""

from datetime import UTC, datetime

from warmlm.api.model_list import listed_models, model_named_by
from warmlm.httpcore.json_body import json_response
from warmlm.httpcore.messages import Request, Response
from warmlm.inference.catalog import Catalog
from warmlm.inference.info import ModelInfo
from warmlm.json_types import JsonObject


async def list_models(catalog: Catalog, request: Request) -> Response:
    """List every model on one page."""
    data = [_model(info) for info in await listed_models(catalog)]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_response({"object": "list", "data": data, "has_more": False, **ends})


async def retrieve_model(catalog: Catalog, request: Request) -> Response:
    return json_response(_model(await model_named_by(catalog, request)))


def _model(info: ModelInfo) -> JsonObject:
    return {
        "id": info.name,
        "type": "model",
        "display_name": info.name,
        "created_at": datetime.fromtimestamp(int(info.modified), UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": info.context,
        "max_tokens": info.context,
        "max_model_len": info.context,
        "capabilities": _capabilities(info) if info.capabilities else None,
    }


def _capabilities(info: ModelInfo) -> JsonObject:
    """Say which features a request to this model may use."""
    chats = _support("chat" in info.capabilities)
    never = _support(False)
    return {
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "pdf_input"), never),
        "image_input": _support("vision" in info.capabilities),
        "structured_outputs": _support("structured_output" in info.capabilities),
        "server_tools": {**never, "code_execution": never, "web_search": never},
        "context_management": {
            **chats,
            "clear_thinking_20251015": chats,
            "clear_tool_uses_20250919": chats,
            "compact_20260112": never,
        },
        "effort": {**chats, **dict.fromkeys(("low", "medium", "high", "xhigh", "max"), chats)},
        "thinking": {**chats, "types": dict.fromkeys(("adaptive", "between_tools", "disabled", "enabled"), chats)},
    }


def _support(supported: bool) -> JsonObject:
    return {"supported": supported}
