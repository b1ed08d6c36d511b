"""Formats what the commands print."""

import re
import time

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Drops the characters with which a model's reply could command the terminal. Lines and tabs stay."""
    return _CONTROLS.sub("", text)


def printable(name: str) -> str:
    return "".join(character for character in name if character.isprintable())


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
