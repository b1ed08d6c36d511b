"""Carries the bridge's JSON lines over stdin and stdout."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits
from warmlm.jsonl import LineError, LineReader, Message, encode_line

MAX_LINE_BYTES = Limits.body_bytes
_READ_BYTES = 2**16


def read_messages() -> Iterator[Message | LineError]:
    """Yield each message on stdin, or the error of a line that holds none."""
    reader = LineReader(MAX_LINE_BYTES, partial(parse_json, max_depth=Limits.json_depth))
    # This reads the descriptor and not `sys.stdin`, so that exiting never waits for that object's lock.
    for data in iter(partial(os.read, 0, _READ_BYTES), b""):
        reader.feed(data)
        yield from _drain(reader)
    reader.feed_eof()
    yield from _drain(reader)


def _drain(reader: LineReader) -> Iterator[Message | LineError]:
    while True:
        try:
            message = reader.next_message()
        except LineError as error:
            yield error
            continue
        if message is None:
            return
        yield message


class LineWriter:
    """Reserves stdout for the protocol, and redirects all other output to stderr. `send` never blocks."""

    def __init__(self, on_broken: Callable[[], None]) -> None:
        sys.stdout.flush()
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._on_broken = on_broken
        self._queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="warmlm-stdout", daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._queue.put(message)

    def close(self, seconds: float) -> None:
        """Wait up to `seconds` for what has been sent to be written."""
        self._queue.put(None)
        self._thread.join(seconds)

    def _write(self) -> None:
        with suppress(OSError), self._output:
            for message in iter(self._queue.get, None):
                assert message is not None
                self._output.write(encode_line(message))
                self._output.flush()
        self._on_broken()
