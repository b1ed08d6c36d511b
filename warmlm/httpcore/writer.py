"""Turns a response into bytes on the wire (RFC 9112 sections 4 to 7)."""

import re
from email.utils import formatdate
from http import HTTPStatus

from warmlm.httpcore.messages import Response

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
_CONTROLS = re.compile(r"[^\t\x20-\x7e\x80-\xff]")


def head(response: Response, *, chunked: bool, keep_alive: bool) -> bytes:
    fields = {"Date": formatdate(usegmt=True), **response.headers}
    if chunked:
        fields["Transfer-Encoding"] = "chunked"
    elif isinstance(response.body, bytes) and response.status != HTTPStatus.NO_CONTENT:
        fields["Content-Length"] = str(len(response.body))
    fields["Connection"] = "keep-alive" if keep_alive else "close"
    lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
    lines += [_CONTROLS.sub(" ", f"{name}: {value}") for name, value in fields.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def chunk(data: bytes) -> bytes:
    """Frame one chunk. No data gives no bytes, since an empty chunk would end the body."""
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""
