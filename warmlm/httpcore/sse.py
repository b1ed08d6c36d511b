"""Writes server-sent events, the format of streamed replies."""


def event(data: bytes, name: str | None = None) -> bytes:
    """Encode one event. Each line of `data` gets its own field, so no data can end the event early."""
    head = b"event: %s\n" % name.encode() if name else b""
    return head + b"".join(b"data: %s\n" % line for line in data.splitlines() or [b""]) + b"\n"
