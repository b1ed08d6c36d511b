"""Tells whether a reply's content has stopped inside Markdown code, where a tool call may be only an example."""

import re

FENCE = "```"
_DELIMITER = re.compile(r"`+|^[ \t]*~~~+")


class CodeTracker:
    """Follows code fences and inline code. The result is the same however the text is split."""

    def __init__(self) -> None:
        self._fence = ""  # the delimiter that was open when the current line began
        self._line: list[str] = []

    @property
    def inside(self) -> bool:
        return bool(self._open_delimiter())

    def feed(self, text: str) -> None:
        *whole_lines, rest = text.split("\n")
        for line in whole_lines:
            self._line.append(line)
            delimiter = self._open_delimiter()
            self._fence = delimiter if len(delimiter) >= len(FENCE) else ""  # Inline code ends with its line.
            self._line = []
        self._line.append(rest)

    def _open_delimiter(self) -> str:
        """Returns the backticks or tildes that opened the code in which the text ends, or nothing if it is prose."""
        line = "".join(self._line).rstrip()
        opened = self._fence
        opened_on_this_line = False
        for found in _DELIMITER.finditer(line):
            delimiter = found[0].strip()
            if not opened:
                opened = delimiter
                opened_on_this_line = True
            elif delimiter.startswith(opened) and (opened_on_this_line or found.end() == len(line)):
                opened = ""
        return opened
