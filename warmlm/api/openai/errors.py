"""Gives errors the shape that OpenAI's clients read."""

from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


def error_body(error: RequestError) -> JsonObject:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
