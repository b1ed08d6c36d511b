"""Reads and writes JSON in request and response bodies."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Response


def parse_json(data: bytes | str, max_depth: int) -> Any:
    """Reads UTF-8, -16 or -32, with or without a byte order mark. Raises `ValueError` with the cause."""
    too_deep = ValueError(f"it is nested more than {max_depth} levels deep")
    try:
        value = json.loads(data, parse_constant=_refuse_constant, parse_float=_finite)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not {error.encoding.upper()} at byte {error.start}; save or send it as UTF-8"
        ) from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [member for item in containers for member in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def read_object(body: bytes, limits: Limits) -> dict[str, Any]:
    if sum(map(body.count, b",[{")) > limits.json_values:
        raise HttpError(413, f"the request body has more than {limits.json_values} commas and brackets")
    try:
        value = parse_json(body, limits.json_depth)
    except ValueError as error:
        raise HttpError(400, f"the request body is not valid JSON: {error}{_likely_cause(body)}") from None
    if not isinstance(value, dict):
        raise HttpError(400, "the request body must be a JSON object")
    return value


def dump_json(value: object, default: Callable[[Any], object] | None = None) -> bytes:
    # ASCII only: some clients split streams at U+2028, and a lone surrogate has no UTF-8 form.
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=default).encode()


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """`value` may be bytes that are JSON already."""
    return Response(
        status,
        value if isinstance(value, bytes) else dump_json(value),
        {"Content-Type": "application/json", **(headers or {})},
    )


def _likely_cause(body: bytes) -> str:
    if not body:
        return " (it is empty)"
    if body.startswith(b"\x1f\x8b"):
        return " (it is compressed; send it plain)"
    if re.match(rb"'|\{\s*\w+\s*:", body):
        return " (a Windows shell may have taken its quotes; put it in a file, and send that with -d @FILE)"
    return ""


def _finite(text: str) -> float:
    """1e999 is JSON, but the infinity that it would become is not, and some values are sent back."""
    return max(-sys.float_info.max, min(sys.float_info.max, float(text)))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
