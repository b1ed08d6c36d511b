"""Reads a request's images, in each dialect's spelling. Nothing that a client names over HTTP is fetched or opened."""

import base64
import re

from warmlm.api.parse.fields import Fields
from warmlm.chat.messages import Image
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore.limits import Limits
from warmlm.inference.served import ServedModel
from warmlm.machine import user_path

MAX_IMAGES = 256
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_HOW = "warmlm fetches no URL and opens no path; send the file's bytes as data:image/png;base64,..."
_TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n=")


def is_image_part(part: Fields) -> bool:
    return part.get("type") in ("image_url", "input_image", "image")


class ImageReader:
    """For one request."""

    def __init__(self, served: ServedModel) -> None:
        self._served, self.sees = served, served.images is not None
        self._count = self._tokens = 0

    def read_part(self, part: Fields) -> Image:
        if not self.sees:
            part.refuse("type", f"must be text, since {self._served.why_no_images}")
        if "source" in part:
            holder, name = part.object("source"), "data"
            if holder.get("type") != "base64":
                holder.refuse("type", "must be base64: warmlm fetches no URL, and stores no files")
        elif isinstance(part.get("image_url"), dict):
            holder, name = part.object("image_url"), "url"
        elif "file_id" in part:
            part.refuse("file_id", f"can't be used: {_HOW}")
        else:
            holder, name = part, "image" if "image" in part else "image_url"
        low = holder.one_of("detail", ("auto", "low", "high", "original"), "auto") == "low"
        return self._read(_decoded(holder.required_string(name), holder.path(name)), holder.path(name), low)

    def read_local(self, text: str, param: str) -> Image:
        """For the bridge, whose client is the user's own program and may name a file."""
        if not self.sees:
            raise RequestError(f"{param} can't be read: {self._served.why_no_images}", param)
        if _DATA_URL.match(text) or len(text) > 4096:
            return self._read(_decoded(text, param), param)
        try:
            path = user_path(text.removeprefix("file://"))
            if not path.is_file():  # nor a pipe, which might never end
                return self._read(_decoded(text, param, "is neither a file nor base64"), param)
            if path.stat().st_size > Limits.body_bytes:
                raise RequestError(f"{param} is larger than {Limits.body_bytes} bytes", param)
            return self._read(path.read_bytes(), param)
        except OSError:
            return self._read(_decoded(text, param, "is neither a readable file nor base64"), param)

    def _read(self, data: bytes, param: str, low_detail: bool = False) -> Image:
        assert self._served.images
        if self._count == MAX_IMAGES:
            raise RequestError(f"a request may have {MAX_IMAGES} images at most", param)
        if self._tokens > (maximum := self._served.prompter.maximum):  # each takes a while to read
            raise ContextOverflow(self._tokens, maximum, param, why="from its first images alone")
        try:
            image = self._served.images.read(data, low_detail=low_detail)
        except ValueError as error:
            raise RequestError(f"{param} {error}", param) from None
        self._count, self._tokens = self._count + 1, self._tokens + len(image.tokens)
        return image


def _decoded(text: str, param: str, otherwise: str = f"must be a data URL or base64: {_HOW}") -> bytes:
    """Line breaks, the URL-safe alphabet and missing padding are all met with."""
    head = _DATA_URL.match(text)
    digits = text[head.end() if head else 0 :].translate(_TO_STANDARD)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{param} {'does not hold valid base64' if head else otherwise}", param) from None
