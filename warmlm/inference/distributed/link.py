"""A control channel: JSON objects, one a line, over a socket."""

import json
import select
import socket
import threading
from contextlib import suppress
from typing import Any

MAX_LINE_BYTES = 16 * 2**20  # a prompt of a million tokens is half of it

Message = dict[str, Any]


class LinkError(Exception):
    """The message completes a sentence about the other end."""


class Link:
    """One thread may receive, and any may send."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock, self._buffer, self._sending = sock, bytearray(), threading.Lock()
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message, data: memoryview | None = None) -> None:
        """A broken link is left for `receive` to report. The other end takes `data` with `receive_into`."""
        with self._sending, suppress(OSError):
            self.sock.sendall(json.dumps(message, separators=(",", ":")).encode() + b"\n")
            if data:
                self.sock.sendall(data)

    def send_unless_busy(self, message: Message) -> None:
        if not self._sending.locked() and self._ready(select.POLLOUT, 0):
            self.send(message)

    def receive(self, seconds: float | None, limit: int = MAX_LINE_BYTES) -> Message | None:
        """None if nothing came for that long."""
        while (end := self._buffer.find(b"\n", 0, limit)) < 0:
            if len(self._buffer) >= limit:
                raise LinkError("sent a line that is too long")
            chunk = bytearray(2**16)
            if not (count := self._read(memoryview(chunk), seconds)):
                return None
            self._buffer += chunk[:count]
        line, self._buffer = self._buffer[:end], self._buffer[end + 1 :]
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise LinkError("does not speak warmlm's protocol")

    def receive_into(self, data: memoryview, seconds: float) -> None:
        filled = min(len(data), len(self._buffer))
        data[:filled], self._buffer = self._buffer[:filled], self._buffer[filled:]
        while filled < len(data):
            if not (count := self._read(data[filled:], seconds)):
                raise LinkError("stopped in the middle of a message")
            filled += count

    def hang_up(self) -> None:
        """Wakes every thread that waits on it. Whoever receives then closes the socket."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _read(self, into: memoryview, seconds: float | None) -> int:
        if not self._ready(select.POLLIN, seconds):
            return 0
        with suppress(OSError):
            if count := self.sock.recv_into(into):
                return count
        raise LinkError("closed the connection")

    def _ready(self, event: int, seconds: float | None) -> bool:
        poll = select.poll()
        poll.register(self.sock, event)
        return bool(poll.poll(seconds and 1000 * seconds))
