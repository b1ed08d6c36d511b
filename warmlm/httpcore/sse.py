"""Writes server-sent events, the format of streamed replies."""

from collections.abc import AsyncGenerator, Callable

from warmlm.httpcore.messages import Response

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event(data: bytes, name: str | None = None) -> bytes:
    """Encode one event. Each line of `data` gets its own field, so no data can end the event early."""
    head = b"event: %s\n" % name.encode() if name else b""
    return head + b"".join(b"data: %s\n" % line for line in data.splitlines() or [b""]) + b"\n"


def event_stream(events: AsyncGenerator[bytes, None], on_close: Callable[[], None]) -> Response:
    """The connection asks for the next event only once the socket has room for it."""
    return Response(200, events, _HEADERS, on_close)
