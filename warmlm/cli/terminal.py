"""Formats what the commands print."""

import re
import time
from collections.abc import Sequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Drop the characters with which a model's reply could command the terminal. Lines and tabs stay."""
    return _CONTROLS.sub("", text)


def printable(name: str) -> str:
    return "".join(character for character in name if character.isprintable())


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in columns that are as wide as they need to be. The first row is the heading."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
