"""Turns an image into tokens and pixels, with the model's own processor. For any thread but the inference thread."""

import copy
import hashlib
import threading
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from warmlm.chat.messages import Image
from warmlm.errors import StartupError, one_line
from warmlm.models.hub import read_json
from warmlm.models.vision.pictures import decode

MAX_PIXELS = 64_000_000
_BYTES_A_PIXEL = 64  # of the memory limit: decoding takes about 12
_LONGEST_SIDE, _LOW_DETAIL_SIDE = 4096, 512
_REMEMBERED = 1024  # files whose tokens are known

Inputs = dict[str, Any]  # of the encoder, as numpy arrays


class Processor:
    def __init__(self, folder: Path, trust_remote_code: bool, memory_limit: int) -> None:
        from mlx_vlm.utils import get_model_and_args, load_processor

        config = read_json(folder / "config.json")
        try:
            get_model_and_args(config)  # importing a family registers its processor
            self._full = load_processor(folder, add_detokenizer=False, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise StartupError(f"mlx-vlm can't load the image processor in {folder}: {one_line(error)}.") from None
        self._low = copy.copy(self._full)
        self._low.image_processor = copy.copy(self._full.image_processor)
        self._low.image_processor.do_image_splitting = False
        self.placeholder: int = self._full.tokenizer.convert_tokens_to_ids(self._full.image_token)
        self._salt = b"".join(path.read_bytes() for path in sorted(folder.glob("*processor_config.json")))
        self._max_pixels = min(MAX_PIXELS, memory_limit // _BYTES_A_PIXEL)
        self._lock = threading.Lock()  # one picture at a time bounds the memory
        self._known: OrderedDict[tuple[bytes, bool], Image] = OrderedDict()
        self._latest: tuple[bytes, Inputs] | None = None  # which the encoder is likely to ask for next

    def read(self, data: bytes, *, low_detail: bool = False) -> Image:
        """Raises `ValueError` with the cause."""
        name = (hashlib.sha256(data).digest(), low_detail)
        if not (known := self._known.get(name)):
            with self._lock:
                digest, inputs = self._latest = self._process(data, low_detail)
                tokens = tuple(inputs["input_ids"][0].tolist())
                known = self._known[name] = Image(b"", low_detail, digest, tokens, self.placeholder)
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)
        return replace(known, data=data)

    def inputs_for(self, image: Image) -> Inputs:
        """A waiting request holds only the file, since the pixels are many times larger."""
        with self._lock:
            latest, self._latest = self._latest, None
            return (latest if latest and latest[0] == image.digest else self._process(image.data, image.low_detail))[1]

    def _process(self, data: bytes, low_detail: bool) -> tuple[bytes, Inputs]:
        picture = decode(data, self._max_pixels, _LOW_DETAIL_SIDE if low_detail else _LONGEST_SIDE)
        digest = hashlib.sha256(self._salt + repr((picture.size, low_detail)).encode())
        digest.update(picture.tobytes())
        processor = self._low if low_detail else self._full
        try:
            inputs = processor(text=processor.image_token, images=[picture], add_special_tokens=False)
        except Exception as error:
            raise ValueError(f"was refused by the model's processor: {one_line(error)}") from None
        return digest.digest(), {name: np.asarray(value) for name, value in inputs.items() if name != "attention_mask"}
