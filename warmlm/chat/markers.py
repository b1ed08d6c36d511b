"""Finds marker strings in text that arrives in pieces."""

from collections.abc import Iterable


class MarkerScanner:
    """Text is released as soon as it can't be part of a marker. No split of it changes the result."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """The text to release, and the marker that ends it, if any. What follows a marker stays in `held`."""
        text = self.held + text
        # The marker that ends first wins: it is the one that would be seen first, a character at a time.
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if found:
            end, start, marker = min(found)
            self.held = text[end:]
            return text[:start], marker
        start = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self.held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Where the longest tail of `text` that could grow into `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class Trimmer:
    """Holds blank space back until more text follows it, since it may turn out to border on a marker."""

    def __init__(self, *, at_start: bool) -> None:
        self._skipping, self._held = at_start, ""
        self.has_text = False

    def feed(self, text: str) -> str:
        text = text.lstrip() if self._skipping else text
        if not (body := text.rstrip()):
            self._held += text
            return ""
        released, self._held = (self._held if self.has_text or not self._skipping else "") + body, text[len(body) :]
        self._skipping, self.has_text = False, True
        return released

    def skip_blank_space(self) -> None:
        """Drops what comes next. What is held is kept only to part earlier text from later."""
        self._skipping = True

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._skipping else held
