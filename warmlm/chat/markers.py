"""Finds marker strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class MarkerScanner:
    """Releases text as soon as it can't be part of a marker. No split of the text changes the result."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """Returns the text to release, and the marker that ends it, if any. What follows a marker stays in `held`."""
        text = self.held + text
        # The marker that ends first wins: it is the one that would be seen first, a character at a time.
        places = [(text.find(marker), marker) for marker in self._markers]
        found = [(place + len(marker), place, marker) for place, marker in places if place >= 0]
        if found:
            end, start, marker = min(found)
            self.held = text[end:]
            return text[:start], marker
        start = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self.held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held


def first_marker(text: str, markers: Iterable[str], *, final: bool) -> tuple[int, str | None]:
    """Finds the marker that begins first, and the longest if several begin there.

    With no marker, the place is where the text stops being certain: a marker may begin there, unless it is `final`.
    """
    place = len(text)
    found = None
    undecided = len(text)
    for marker in filter(None, markers):
        start = text.find(marker, 0, place + len(marker))
        if start >= 0 and (start < place or len(marker) > len(found or "")):
            place = start
            found = marker
        if not final:
            undecided = min(undecided, _partial_start(text, marker))
    return (undecided, None) if undecided <= place else (place, found)


def common_length(text: str, other: str) -> int:
    """Returns the length of two texts' common prefix."""
    return bisect_right(range(1, len(other) + 1), False, key=lambda length: not text.startswith(other[:length]))


def _partial_start(text: str, marker: str) -> int:
    """Returns where the longest tail of `text` that could grow into `marker` begins."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class Trimmer:
    """Holds blank space back until more text follows it, since it may turn out to border on a marker."""

    def __init__(self, *, at_start: bool) -> None:
        self._skipping = at_start
        self._held = ""
        self.has_text = False

    def feed(self, text: str) -> str:
        """Returns the text to release."""
        if self._skipping:
            text = text.lstrip()
        body = text.rstrip()
        if not body:
            self._held += text
            return ""
        gap = self._held if self.has_text or not self._skipping else ""
        self._held = text[len(body) :]
        self._skipping = False
        self.has_text = True
        return gap + body

    def skip_blank_space(self) -> None:
        """Drops the blank space that comes next. Held space is kept only as a gap between two texts."""
        self._skipping = True

    def flush(self) -> str:
        """Returns the blank space that is held, unless it borders on a marker."""
        held = self._held
        self._held = ""
        return "" if self._skipping else held
