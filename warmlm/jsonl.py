"""JSON lines, one object to a line, as the bridge, the workers and an outside engine speak them. It does no I/O."""

import json
from collections.abc import Callable, Mapping

from warmlm.json_types import JsonObject

Message = JsonObject


class LineError(ValueError):
    """A line does not hold a JSON object. The reader has dropped it, and can go on to the next."""


class LineTooLong(LineError):
    """A line is longer than the reader's limit."""


def encode_line(message: Mapping[str, object]) -> bytes:
    """Encode a message as one line of ASCII."""
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class LineReader:
    """Splits bytes that arrive in pieces into messages. Blank lines are skipped.

    `limit` is the most bytes that a line may have, and may be changed between messages. `parse` turns one line
    into a value, or raises `ValueError`.
    """

    def __init__(self, limit: int, parse: Callable[[bytes], object] = json.loads) -> None:
        self.limit = limit
        self._parse = parse
        self._buffer = bytearray()
        self._searched = 0  # The buffer has no newline before this offset.
        self._skipping = False  # The start of the buffer is the rest of a line that was too long.

    def feed(self, data: bytes | memoryview) -> None:
        """Add bytes that have arrived."""
        self._buffer += data

    def feed_eof(self) -> None:
        """Mark the end of the input, so that a last line needs no newline."""
        self.feed(b"\n")

    def next_message(self) -> Message | None:
        """Return the next message, or None if more bytes are needed. Raise `LineError` once for each bad line."""
        while True:
            line = self._next_line()
            if line is None:
                return None
            if line.strip():
                return self._decode(line)

    def take(self, count: int) -> bytes:
        """Remove and return up to `count` buffered bytes, for a protocol in which raw data follows a line."""
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        self._searched = 0
        return data

    def _next_line(self) -> bytes | None:
        while True:
            newline = self._buffer.find(b"\n", self._searched)
            is_whole = newline >= 0
            length = newline if is_whole else len(self._buffer)
            if not self._skipping and length <= self.limit:
                if is_whole:
                    return self.take(length + 1)[:length]
                self._searched = length
                return None
            was_reported = self._skipping
            self._skipping = not is_whole
            self.take(length + 1)
            if not was_reported:
                raise LineTooLong(f"the line is longer than {self.limit} bytes")
            if not is_whole:
                return None

    def _decode(self, line: bytes) -> Message:
        try:
            message = self._parse(line)
        except (ValueError, RecursionError) as error:
            raise LineError(str(error)) from None
        if not isinstance(message, dict):
            raise LineError("the line must hold an object")
        return message
