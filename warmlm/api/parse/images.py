"""Reads a request's images, in each dialect's form. No URL or path from an HTTP client is fetched or opened."""

import base64
import re

from warmlm.api.parse.fields import Fields
from warmlm.chat.messages import Image
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore.limits import Limits
from warmlm.inference.loaded import LoadedModel
from warmlm.machine import user_path

MAX_IMAGES = 256
IMAGE_PARTS = ("image_url", "input_image", "image")
DATA_URL = re.compile(r"data:(?P<media_type>[^,;]{0,100})[^,]{0,100};base64,", re.IGNORECASE)

_MAX_PATH_CHARACTERS = 4096
_HOW_TO_SEND = "warmlm fetches no URL and opens no path; send the file's bytes as data:image/png;base64,..."
_TO_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n=")


class ImageReader:
    """Reads the images of one request, and keeps their number and their tokens within the limits."""

    def __init__(self, model: LoadedModel) -> None:
        self.has_vision = model.images is not None
        self._model = model
        self._count = 0
        self._tokens = 0

    def read_part(self, part: Fields) -> Image:
        """Read an image part of a message. The model must have vision."""
        holder, name = _find_data(part)
        param = holder.path(name)
        low_detail = holder.one_of("detail", ("auto", "low", "high", "original"), "auto") == "low"
        return self.read_encoded(holder.required_string(name), param, low_detail=low_detail)

    def read_encoded(self, text: str, param: str, *, low_detail: bool = False) -> Image:
        """Read an image from a data URL or bare base64. The model must have vision."""
        data = _decode(text, param, f"must be a data URL or base64: {_HOW_TO_SEND}")
        return self._read(data, param, low_detail)

    def read_local(self, text: str, param: str) -> Image:
        """Read an image for the bridge, whose client is the user's own program and may name a file."""
        if not self.has_vision:
            raise RequestError(f"{param} can't be read: {self._model.info.why_no_images}", param)
        if DATA_URL.match(text) or len(text) > _MAX_PATH_CHARACTERS:
            return self.read_encoded(text, param)
        try:
            path = user_path(text.removeprefix("file://"))
            if not path.is_file():  # This also excludes a pipe, which might never end.
                data = _decode(text, param, "is neither a file nor base64")
            elif path.stat().st_size > Limits.body_bytes:
                raise RequestError(f"{param} is larger than {Limits.body_bytes} bytes", param)
            else:
                data = path.read_bytes()
        except OSError:
            data = _decode(text, param, "is neither a readable file nor base64")
        return self._read(data, param, low_detail=False)

    def _read(self, data: bytes, param: str, low_detail: bool) -> Image:
        assert self._model.images
        if self._count == MAX_IMAGES:
            raise RequestError(f"a request may have {MAX_IMAGES} images at most", param)
        # Each image takes a while to read, so the rest are not read once the context is full.
        maximum = self._model.prompter.maximum
        if self._tokens > maximum:
            raise ContextOverflow(self._tokens, maximum, param, why="from its first images alone")
        try:
            image = self._model.images.read(data, low_detail=low_detail)
        except ValueError as error:
            raise RequestError(f"{param} {error}", param) from None
        self._count += 1
        self._tokens += len(image.tokens)
        return image


def decode_base64(text: str) -> bytes:
    """Decode a data URL or bare base64, or raise `ValueError`.

    Clients send line breaks, the URL-safe alphabet and missing padding, so all three are taken.
    """
    head = DATA_URL.match(text)
    digits = text[head.end() if head else 0 :].translate(_TO_STANDARD_ALPHABET)
    return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def _decode(text: str, param: str, complaint: str) -> bytes:
    try:
        return decode_base64(text)
    except ValueError:
        if DATA_URL.match(text):
            complaint = "does not hold valid base64"
        raise RequestError(f"{param} {complaint}", param) from None


def _find_data(part: Fields) -> tuple[Fields, str]:
    """Return the object and the field in which an image part has its data."""
    if "source" in part:
        source = part.object("source")
        if source.get("type") != "base64":
            source.refuse("type", "must be base64: warmlm fetches no URL, and stores no files")
        return source, "data"
    if isinstance(part.get("image_url"), dict):
        return part.object("image_url"), "url"
    if "file_id" in part:
        part.refuse("file_id", f"can't be used: {_HOW_TO_SEND}")
    return part, "image" if "image" in part else "image_url"
