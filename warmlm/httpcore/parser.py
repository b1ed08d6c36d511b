"""An HTTP/1.1 request parser (RFC 9112) that does no I/O: bytes in, requests out."""

import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Literal, TypeVar
from urllib.parse import unquote

from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Request

_TOKEN = rb"[!#$%&'*+\-.^_`|~0-9A-Za-z]+"
_TEXT = rb"[\t\x20-\x7e\x80-\xff]*"
_REQUEST_LINE = re.compile(rb"(%s) ([\x21-\x7e]+) HTTP/([0-9])\.([0-9])" % _TOKEN)
_FIELD_LINE = re.compile(rb"(%s):(%s)" % (_TOKEN, _TEXT))
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]+)[ \t]*(?:;%s)?" % _TEXT)
_ABSOLUTE_TARGET = re.compile(r"https?://([^/?#]+)(.*)", re.IGNORECASE)
_HOST = re.compile(r"(?:\[[0-9A-Za-z:.%_-]+\]|[0-9A-Za-z._~!$&'()*+,;=%-]*)(?::[0-9]*)?")
_CHUNK_LINE_BYTES = 4096


@dataclass(frozen=True)
class Continue:
    """The client is waiting for `100 Continue` before it sends its body."""


_T = TypeVar("_T")
_Reading = Generator[Request | Continue | None, None, _T]  # yields None while it needs more bytes


class Parser:
    """Call `feed`, then `next_event` until it gives None. After an `HttpError`, close the connection."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._buffer = bytearray()
        self._events = self._requests()
        self.phase: Literal["idle", "head", "body"] = "idle"
        self.head: Request | None = None  # of the request being read, once its fields are in

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def close(self) -> None:
        """Frees a partial body now. The parser is in a cycle with its generator, and a collection may be far off."""
        self._events.close()
        self._buffer.clear()

    def next_event(self) -> Request | Continue | None:
        return next(self._events, None)

    def _requests(self) -> _Reading[None]:
        while True:
            self.phase = "idle"
            self.head = None
            while not self._skip_blank_lines():
                yield None
            self.phase = "head"
            head = yield from self._head()
            self.head = head
            length = self._body_length(head)
            self.phase = "body"
            if _expects_continue(head) and length != 0:
                yield Continue()
            body = yield from (self._chunks() if length is None else self._take(length))
            yield replace(head, body=body)

    def _skip_blank_lines(self) -> bool:
        """Old clients end a body with a spare CRLF (section 2.2). Return True once a request has begun."""
        if self._buffer.startswith((b"\r", b"\n")):
            self._buffer = self._buffer.lstrip(b"\r\n")
        return bool(self._buffer)

    def _head(self) -> _Reading[Request]:
        limit = self._limits.request_line_bytes
        line = yield from self._line(limit, 414, f"the request line is longer than {limit} bytes")
        match = _REQUEST_LINE.fullmatch(line.removesuffix(b"\r"))
        if not match:
            raise HttpError(400, "malformed request line; expected METHOD /path HTTP/1.1")
        method = match[1].decode()
        target = match[2].decode()
        version = (int(match[3]), int(match[4]))
        if version[0] != 1:
            raise HttpError(505, "only HTTP/1.0 and HTTP/1.1 are served")
        headers = yield from self._fields()
        if ("host" not in headers and version >= (1, 1)) or not _HOST.fullmatch(headers.get("host", "")):
            raise HttpError(400, "the request needs exactly one valid Host header")
        absolute = _ABSOLUTE_TARGET.fullmatch(target)
        if absolute:  # its authority overrides Host (section 3.2.2)
            headers["host"] = absolute[1]
            target = "/" + absolute[2].removeprefix("/")
        if not target.startswith("/") and (method, target) != ("OPTIONS", "*"):
            raise HttpError(400, "the request target must start with /")
        path, _, query = target.partition("?")
        return Request(method, unquote(path), query, version, headers)

    def _fields(self) -> _Reading[dict[str, str]]:
        fields: dict[str, str] = {}
        room = self._limits.header_bytes
        too_large = f"the header fields are larger than {room} bytes"
        for _ in range(self._limits.header_count + 1):
            line = yield from self._line(room, 431, too_large)
            room -= len(line) + 1
            line = line.removesuffix(b"\r")
            if not line:
                return fields
            match = _FIELD_LINE.fullmatch(line)
            if not match:
                raise HttpError(400, "malformed header field; expected Name: value on one line")
            name = match[1].decode().lower()
            value = match[2].strip(b" \t").decode("latin-1")
            fields[name] = f"{fields[name]}, {value}" if name in fields else value
        raise HttpError(431, f"there are more than {self._limits.header_count} header fields")

    def _body_length(self, head: Request) -> int | None:
        """Return the declared length, or None for a chunked body (section 6.3)."""
        if "transfer-encoding" in head.headers:
            codings = head.header_list("transfer-encoding")
            if "content-length" in head.headers:
                raise HttpError(400, "send Content-Length or Transfer-Encoding, not both")
            if head.version < (1, 1) or codings[-1:] != ["chunked"] or codings.count("chunked") > 1:
                raise HttpError(400, "Transfer-Encoding needs HTTP/1.1, and chunked once, at its end")
            if len(codings) > 1:
                raise HttpError(501, "the only transfer coding served is chunked")
            return None
        length, *others = {part.strip(" \t") for part in head.headers.get("content-length", "0").split(",")}
        if others or not (length.isascii() and length.isdigit()):
            raise HttpError(400, "Content-Length must be one whole number")
        # Twenty digits are past any limit, and `int` refuses thousands of them.
        return self._within_body_limit(int(length.lstrip("0")[:20] or "0"))

    def _within_body_limit(self, length: int) -> int:
        if length > self._limits.body_bytes:
            raise HttpError(413, f"the request body is larger than {self._limits.body_bytes} bytes")
        return length

    def _chunks(self) -> _Reading[bytes]:
        body = bytearray()
        framing = 0  # bytes of size lines so far
        while True:
            line = yield from self._line(_CHUNK_LINE_BYTES, 400, "a chunk's size line is too long")
            # A bare LF is refused here: proxies disagree on it, and requests get smuggled through the gap.
            match = _CHUNK_LINE.fullmatch(line[:-1]) if line.endswith(b"\r") else None
            if not match:
                raise HttpError(400, "malformed chunk size")
            framing = self._within_body_limit(framing + len(line))
            size = int(match[1], 16)
            if not size:
                yield from self._fields()  # trailers must be well formed, and are then dropped
                return bytes(body)
            self._within_body_limit(len(body) + size)
            body += yield from self._take(size)
            if (yield from self._take(2)) != b"\r\n":
                raise HttpError(400, "a chunk is longer than its stated size")

    def _line(self, limit: int, status: int, too_long: str) -> _Reading[bytes]:
        """Read the bytes before the next LF, of which there may be `limit`."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched, limit + 1)) < 0:
            searched = len(self._buffer)
            if searched > limit:
                raise HttpError(status, too_long)
            yield None
        return (yield from self._take(end + 1))[:-1]

    def _take(self, count: int) -> _Reading[bytes]:
        while len(self._buffer) < count:
            yield None
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


def _expects_continue(head: Request) -> bool:
    expectations = head.header_list("expect") if head.version >= (1, 1) else []
    if set(expectations) - {"100-continue"}:
        raise HttpError(417, "the only expectation served is 100-continue")
    return bool(expectations)
