"""Turns an image file into tokens and pixels. It runs on worker threads, never on the inference thread."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

from warmlm.chat.messages import Image
from warmlm.errors import one_line
from warmlm.models.vision.family import Prepared, Tile
from warmlm.models.vision.opening import open_family
from warmlm.models.vision.pictures import decode

MAX_PIXELS = 64_000_000
_BYTES_A_PIXEL = 64  # of memory limit that each pixel requires; decoding takes about 12
_LONGEST_SIDE = 4096
_LOW_DETAIL_SIDE = 512
_REMEMBERED = 1024  # the most files whose tokens are cached


class Processor:
    def __init__(self, folder: Path, memory_limit: int, cache_root: Path | None = None) -> None:
        self.family = open_family(folder, cache_root)
        self._salt = b"".join(path.read_bytes() for path in sorted(folder.glob("*processor_config.json")))
        self._max_pixels = min(MAX_PIXELS, memory_limit // _BYTES_A_PIXEL)
        self._lock = threading.Lock()  # one picture at a time bounds the memory
        self._known: OrderedDict[tuple[bytes, bool], Image] = OrderedDict()
        self._latest: dict[bytes, list[Tile]] = {}  # of the last image read, which the encoder is likely to want next

    def read(self, data: bytes, *, low_detail: bool = False) -> Image:
        """Return the image in a file, with its tokens. Raise `ValueError` with the cause if it can't be read."""
        key = (hashlib.sha256(data).digest(), low_detail)
        known = self._known.get(key) or self._read_new(key, data, low_detail)
        return replace(known, data=data)

    def tiles_of(self, image: Image) -> list[Tile]:
        """Return an image's pixels. A waiting request holds only the file, since these are many times larger."""
        with self._lock:
            tiles = self._latest.pop(image.digest, None)
            return tiles or self._prepare(image.data, image.low_detail)[1].tiles

    def _read_new(self, key: tuple[bytes, bool], data: bytes, low_detail: bool) -> Image:
        with self._lock:
            digest, prepared = self._prepare(data, low_detail)
            self._latest = {digest: prepared.tiles}
            self._known[key] = Image(
                b"",
                low_detail,
                digest,
                tuple(prepared.tokens),
                placeholder=self.family.placeholder,
                marker=self.family.marker,
                margin=self.family.margin,
                grid=prepared.grid,
                bidirectional=self.family.bidirectional,
            )
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
            return self._known[key]

    def _prepare(self, data: bytes, low_detail: bool) -> tuple[bytes, Prepared]:
        """Return a digest of the pixels, by which the prefix cache knows the image, and what the model takes."""
        picture = decode(data, self._max_pixels, _LOW_DETAIL_SIDE if low_detail else _LONGEST_SIDE)
        digest = hashlib.sha256(self._salt + repr((picture.size, low_detail)).encode())
        digest.update(picture.tobytes())
        try:
            return digest.digest(), self.family.prepare(picture, low_detail)
        except Exception as error:
            raise ValueError(f"was refused by the model's processor: {one_line(error)}") from None
