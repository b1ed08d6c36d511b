"""Parses the text of a flag, a variable or a setting in the configuration file. Each raises `BadValue`."""

import argparse
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from warmlm.machine import user_path

BadValue = argparse.ArgumentTypeError  # so that argparse shows the message
Parser = Callable[[str], object]


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise BadValue(f"expected a size such as 512M or 5G, got {text!r}")
    number, unit = match.groups(default=" ")
    return int(float(number) * 1024 ** " kmgt".index(unit))


def within(kind: type[int] | type[float], low: float, high: float = math.inf) -> Parser:
    noun = "an integer" if kind is int else "a number"
    bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise BadValue(f"expected {noun} {bounds}, got {text!r}")
        return value

    return parse


def one_of(*plain: str | int, synonyms: Mapping[str, object] | None = None) -> Parser:
    options = {str(option): option for option in plain} | dict(synonyms or {})

    def parse(text: str) -> object:
        if text.lower() not in options:
            raise BadValue(f"expected one of {', '.join(options)}, got {text!r}")
        return options[text.lower()]

    return parse


switch = one_of(synonyms={"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False})


def token_cap(text: str) -> object:
    """Parse the most tokens of a reply, where -1 is no cap."""
    return -1 if text == "-1" else within(int, 1)(text)


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def addresses(text: str) -> list[str]:
    for address in names(text):
        match = re.fullmatch(r"[\w.-]{1,253}:(\d{1,5})", address, re.ASCII)
        if not match or not 0 < int(match[1]) < 65536:
            raise BadValue(f"expected HOST:PORT, with an IPv4 address or a name, got {address!r}")
    return names(text)


def adapter(text: str) -> list[tuple[str, Path]]:
    """Parse NAME=PATH, or a PATH alone, whose name is then empty. A folder that has = in its name is a PATH."""
    name, equals, path = text.partition("=")
    if not equals or user_path(text).is_dir():
        return [("", user_path(text))]
    if not (name and path):
        raise BadValue(f"expected PATH or NAME=PATH, got {text!r}")
    return [(name, user_path(path))]
