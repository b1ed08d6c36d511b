"""Lists every bound on what a client may send, or make us wait for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    request_line_bytes: int = 8 * 1024  # 414
    header_bytes: int = 64 * 1024  # 431; trailers have the same allowance
    header_count: int = 200  # 431
    body_bytes: int = 32 * 1024 * 1024  # 413; chunk framing has the same allowance
    all_bodies_bytes: int = 8 * body_bytes  # 503, for all open requests together
    json_values: int = body_bytes // 8  # 413; counted as commas and opening brackets
    json_depth: int = 128  # 400
    connections: int = 1024  # 503
    head_seconds: float = 30  # 408, counted from the request's first byte
    body_seconds: float = 30  # 408, plus one second for each `body_rate` bytes received
    body_rate: int = 16 * 1024
    idle_seconds: float = 300  # a connection with no request on it is closed
    write_seconds: float = 60  # a client that reads nothing for this long is dropped
    linger_seconds: float = 2  # input is discarded for this long before a close (RFC 9112 section 9.6)

    @classmethod
    def within(cls, memory: int) -> "Limits":
        """Parsed, a body takes up to twenty times its size, so a small machine takes smaller ones."""
        body = max(8 * 1024 * 1024, min(cls.body_bytes, memory // 128))
        return cls(body_bytes=body, all_bodies_bytes=8 * body, json_values=body // 8)
