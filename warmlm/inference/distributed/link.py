"""The control channel between the root and a rank: JSON lines over a socket."""

import select
import socket
import threading
from contextlib import suppress

from warmlm.jsonl import LineError, LineReader, LineTooLong, Message, encode_line

MAX_LINE_BYTES = 16 * 2**20  # a prompt of a million tokens is half of it
_READ_BYTES = 2**16


class LinkError(Exception):
    """The link has failed. The message is a predicate, to follow the name of the other end."""


class Link:
    """One thread may receive, and any may send."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._reader = LineReader(MAX_LINE_BYTES)
        self._sending = threading.Lock()
        sock.settimeout(None)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message, data: memoryview | None = None) -> None:
        """Send a message, and then `data`, which the other end takes with `receive_into`.

        A broken link is left for `receive` to report.
        """
        with self._sending, suppress(OSError):
            self.sock.sendall(encode_line(message))
            if data:
                self.sock.sendall(data)

    def send_unless_busy(self, message: Message) -> None:
        if not self._sending.locked() and self._is_ready(select.POLLOUT, 0):
            self.send(message)

    def receive(self, seconds: float | None, limit: int = MAX_LINE_BYTES) -> Message | None:
        """Return the next message, or None if nothing came for that long."""
        self._reader.limit = limit
        while True:
            try:
                message = self._reader.next_message()
            except LineTooLong:
                raise LinkError("sent a line that is too long") from None
            except LineError:
                raise LinkError("does not speak warmlm's protocol") from None
            if message is not None:
                return message
            chunk = memoryview(bytearray(_READ_BYTES))
            count = self._read(chunk, seconds)
            if not count:
                return None
            self._reader.feed(chunk[:count])

    def receive_into(self, data: memoryview, seconds: float) -> None:
        """Fill `data` with the raw bytes that follow a message."""
        buffered = self._reader.take(len(data))
        filled = len(buffered)
        data[:filled] = buffered
        while filled < len(data):
            count = self._read(data[filled:], seconds)
            if not count:
                raise LinkError("stopped in the middle of a message")
            filled += count

    def hang_up(self) -> None:
        """Wake every thread that waits on the link. The one that receives then closes the socket."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def _read(self, into: memoryview, seconds: float | None) -> int:
        """Return how many bytes arrived, which is 0 after a timeout."""
        if not self._is_ready(select.POLLIN, seconds):
            return 0
        try:
            count = self.sock.recv_into(into)
        except OSError:
            count = 0
        if not count:
            raise LinkError("closed the connection")
        return count

    def _is_ready(self, event: int, seconds: float | None) -> bool:
        poll = select.poll()
        poll.register(self.sock, event)
        return bool(poll.poll(None if seconds is None else 1000 * seconds))
