"""Describes a model in Anthropic's shape, for GET /v1/models."""

from datetime import UTC, datetime

from warmlm.inference.info import ModelInfo
from warmlm.json_types import JsonObject


def describe_model(info: ModelInfo) -> JsonObject:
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
