"""Finds the images that a message names by their paths, written as people type them or drag them in."""

import base64
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from warmlm.cli.terminal import warn
from warmlm.errors import StartupError
from warmlm.machine import user_path

MAX_BYTES = 20 * 2**20  # of one message's images; in base64 they must fit in a request's body
_LONGEST_PATH = 1024  # characters
_EXPLICIT = ("/", "./", "../", "~", "file://")  # A name that starts otherwise may well be only a word.

# The server reads the first four formats. The others are matched so that it can say why it can't read them.
_SUFFIX = r"\.(?:png|jpe?g|webp|gif|heic|avif|bmp|tiff?)"
_REPEATED = f"{{1,{_LONGEST_PATH}}}"
_END = rf"{_SUFFIX}(?![\w/\\-]|\.\w)"
_FLAGS = re.ASCII | re.IGNORECASE  # macOS puts a no-break space in a screenshot's name, and doesn't escape it.
_ANY_SUFFIX = re.compile(_SUFFIX, _FLAGS)
_CODE = re.compile(r"(`{1,3})[^`]+\1")
_START = re.compile(r"(?<!\S)\S|(?<=[?!:,])/(?!/)", _FLAGS)
_APOSTROPHE = r"""'\\''|'"'"'"""  # the two ways to write one inside single quotes
_SINGLE_QUOTED = re.compile(rf"'((?:[^'\n]|{_APOSTROPHE}){_REPEATED}{_SUFFIX})'", _FLAGS)
_DOUBLE_QUOTED = re.compile(rf'"([^"\n]{_REPEATED}{_SUFFIX})"', _FLAGS)
_ESCAPED = re.compile(rf"(?:\\.|[^\s\\]){_REPEATED}?{_END}", _FLAGS)
_WITH_SPACES = re.compile(rf"[^\n]{_REPEATED}?{_END}", _FLAGS)


@dataclass(frozen=True)
class _Mention:
    start: int
    end: int
    name: str  # without quotes or escapes

    @property
    def path(self) -> Path:
        if self.name.startswith("file://"):
            return Path(unquote(self.name.removeprefix("file://")))
        return user_path(self.name)

    @property
    def is_explicit(self) -> bool:
        return self.name.startswith(_EXPLICIT)

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path)  # A pipe or a device, which might never end, is not a file.


def take_images(text: str, has_vision: Callable[[], bool]) -> tuple[str, list[str]]:
    """Return a message without the paths of its images, and those images in base64.

    Raise `StartupError` for a path that can't be attached. A message of several lines is often pasted code or a
    log, so there such a path stays text, with a warning.
    """
    mentions = list(_mentions(text))
    can_attach = bool(mentions) and has_vision()
    attached = []
    for mention in mentions:
        if can_attach and mention.exists:
            attached.append(mention)
        elif mention.is_explicit and (can_attach or mention.exists):
            problem = "is not a file" if can_attach else "is an image, and this model reads only text"
            if "\n" not in text:
                raise StartupError(f"{mention.name} {problem}; nothing was sent. In `backticks`, a path is only text.")
            warn(f"{mention.name} {problem}, so its path is sent as text.")
    if not attached:
        return text, []
    images = _read_all(attached)
    for mention in reversed(attached):
        text = text[: mention.start] + text[mention.end :].removeprefix(" ")
    return text.strip(), images


def _mentions(text: str) -> Iterator[_Mention]:
    """Yield each name with an image's suffix. Where it can be read in several ways, prefer one that is a file."""
    text = _CODE.sub(lambda code: "`" * len(code[0]), text)  # A path in backticks is only text.
    end = 0
    for start in _possible_starts(text):
        if start < end:
            continue
        readings = list(_readings(text, start))
        files = [reading for reading in readings if reading.exists]
        best = next(iter(files or readings), None)
        if best and (files or best.is_explicit):
            end = best.end
            yield best


def _possible_starts(text: str) -> Iterator[int]:
    """Yield each place at which a path may start. Looking only before a suffix keeps a long paste quick."""
    searched = 0
    for suffix in _ANY_SUFFIX.finditer(text):
        earliest = max(searched, suffix.start() - _LONGEST_PATH)
        yield from (word.start() for word in _START.finditer(text, earliest, suffix.start()))
        searched = suffix.start()


def _readings(text: str, start: int) -> Iterator[_Mention]:
    if match := _SINGLE_QUOTED.match(text, start):
        yield _Mention(start, match.end(), re.sub(_APOSTROPHE, "'", match[1]))
    if match := _DOUBLE_QUOTED.match(text, start):
        yield _Mention(start, match.end(), match[1])
    if match := _ESCAPED.match(text, start):
        yield _Mention(start, match.end(), re.sub(r"\\(.)", r"\1", match[0]))
    if text.startswith(_EXPLICIT, start) and (match := _WITH_SPACES.match(text, start)):
        mention = _Mention(start, match.end(), match[0])
        if mention.exists:  # Otherwise it is more likely a path and then a sentence.
            yield mention


def _read_all(mentions: list[_Mention]) -> list[str]:
    images = []
    room = MAX_BYTES
    for mention in mentions:
        try:
            with mention.path.open("rb") as file:
                data = file.read(room + 1)
        except OSError as error:
            raise StartupError(f"can't read {mention.name}: {error.strerror}.") from None
        room -= len(data)
        if room < 0:
            raise StartupError(f"{mention.name} is too large; one message's images may have {MAX_BYTES >> 20} MB.")
        images.append(base64.b64encode(data).decode())
    return images
