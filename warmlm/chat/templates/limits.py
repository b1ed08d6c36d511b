"""Limits the steps, time and output of a chat template, whichever language it is in."""

import time
from collections.abc import Iterable

MAX_STEPS = 10_000_000  # turns of a loop, and calls
MAX_SECONDS = 10  # of CPU time, so that a busy machine does not stop an honest template
MAX_LENGTH = 2**27  # characters of the output, and the length of any string or list on the way to it
_COPIES = 8  # Text is counted again for each macro or function that it passes through.


class TemplateLimit(Exception):
    """The template went past one of the limits."""


class Meter:
    """Counts the work of one rendering."""

    def __init__(self) -> None:
        self._earliest_end = time.monotonic() + MAX_SECONDS  # This clock is cheaper, so it is read first.
        self._deadline = time.thread_time() + MAX_SECONDS
        self._steps = 0
        self._characters = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TemplateLimit(f"it went past the limit of {MAX_STEPS} steps")
        if time.monotonic() > self._earliest_end and time.thread_time() > self._deadline:
            raise TemplateLimit(f"it went past the limit of {MAX_SECONDS} seconds")

    def write(self, characters: int) -> None:
        self._characters += characters
        check_length(self._characters // _COPIES)


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TemplateLimit(f"it went past the limit of {MAX_LENGTH} characters")


def join_within_limit(pieces: Iterable[str]) -> str:
    """Joins the pieces, and stops asking for more as soon as they are too long."""
    kept = []
    length = 0
    for piece in pieces:
        length += len(piece)
        check_length(length)
        kept.append(piece)
    return "".join(kept)
