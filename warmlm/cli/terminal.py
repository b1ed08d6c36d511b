"""Formats what the commands print."""

import re
import sys
import time
from collections.abc import Sequence
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Drop the characters with which a model's reply could command the terminal. Lines and tabs stay."""
    return _CONTROLS.sub("", text)


def write(text: str, stream: TextIO) -> None:
    """Write a model's text at once. A file or a pipe gets it unchanged, and a terminal without its controls."""
    print(without_controls(text) if stream.isatty() else text, end="", file=stream, flush=True)


def note(text: str) -> None:
    print(without_controls(text), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warmlm: {message}")


def printable(name: str) -> str:
    return "".join(character for character in name if character.isprintable())


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def print_table(rows: Sequence[Sequence[str]], stream: TextIO | None = None) -> None:
    """Print rows in columns that are as wide as they need to be."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), file=stream)
