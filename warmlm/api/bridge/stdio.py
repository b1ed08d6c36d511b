"""JSON lines over stdin and stdout, for the bridge."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from warmlm.httpcore.json_body import dump_json
from warmlm.httpcore.limits import Limits

MAX_LINE_BYTES = Limits.body_bytes


def read_lines() -> Iterator[bytes | None]:
    """None stands for a line that is too long. It reads the descriptor, so that exiting never waits for its lock."""
    line, skipping = bytearray(), False
    while data := os.read(0, 2**16):
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield None if skipping or len(line) + len(end) > MAX_LINE_BYTES else bytes(line + end)
            line, skipping = bytearray(), False
        line += rest
        if len(line) > MAX_LINE_BYTES:
            line, skipping = bytearray(), True
    yield None if skipping else bytes(line)


class LineWriter:
    """Takes stdout for itself, and sends whatever else is printed to stderr. `send` never blocks."""

    def __init__(self, on_broken: Callable[[], None]) -> None:
        sys.stdout.flush()
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._on_broken = on_broken
        self._queue: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="warmlm-stdout", daemon=True)
        self._thread.start()

    def send(self, message: dict[str, Any]) -> None:
        self._queue.put(message)

    def close(self, seconds: float) -> None:
        self._queue.put(None)
        self._thread.join(seconds)

    def _write(self) -> None:
        with suppress(OSError), self._output:
            while (message := self._queue.get()) is not None:
                self._output.write(dump_json(message) + b"\n")
                self._output.flush()
        self._on_broken()
