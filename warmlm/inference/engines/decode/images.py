"""Runs the vision encoder for the images that sequences have yet to prefill, and caches the embeddings."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.runners.encoder import Sliced
from warmlm.inference.runners.vision import Features, VisionEncoder
from warmlm.models.vision.family import Tile

_CACHED_BYTES = 64 * 2**20
_Key = tuple[str, bytes]  # the cache salt, and the digest of the pixels


@dataclass
class _Encoding:
    """An image on its way through the encoder. It stays after a cancel, for the client's retry."""

    key: _Key
    pixels: Future[list[Tile]]
    slices: Sliced[Features] | None = None


class ImageEncoding:
    """An image whose KV is cached needs no embeddings. The same image after other text finds them in this cache."""

    def __init__(self, encoder: VisionEncoder) -> None:
        self._encoder = encoder
        self._pixel_thread = ThreadPoolExecutor(1, "warmlm-pixels")
        self._cached: OrderedDict[_Key, Features] = OrderedDict()
        self._current: _Encoding | None = None
        self.encoded = 0

    def hand_out(self, sequences: Iterable[Sequence]) -> bool:
        """Give sequences the cached embeddings that they lack. Return True if any got some."""
        helped = False
        for sequence in sequences:
            for placed in sequence.images_to_encode():
                key = (sequence.job.request.cache_salt, placed.image.digest)
                if key in self._cached:
                    self._cached.move_to_end(key)
                    sequence.features[placed.image.digest] = self._cached[key]
                    helped = True
        return helped

    def first_waiting(self, sequences: Iterable[Sequence]) -> Sequence | None:
        waiting = [sequence for sequence in sequences if any(sequence.images_to_encode())]
        return min(waiting, key=lambda sequence: sequence.arrival, default=None)

    def step(self, sequence: Sequence, wake: Callable[[], None]) -> bool:
        """Encode a slice of the sequence's next image. Return False while its pixels are still being prepared."""
        image = next(sequence.images_to_encode()).image
        key = (sequence.job.request.cache_salt, image.digest)
        if not self._current or self._current.key != key:
            pixels = self._pixel_thread.submit(self._encoder.processor.tiles_of, image)
            pixels.add_done_callback(lambda _: wake())
            self._current = _Encoding(key, pixels)
        encoding = self._current
        if not encoding.pixels.done():
            return False
        self._current = None  # so that a failure starts afresh
        encoding.slices = encoding.slices or self._encoder.encode(encoding.pixels.result())
        try:
            next(encoding.slices)
        except StopIteration as end:
            sequence.features[image.digest] = end.value
            self._remember(key, end.value)
        else:
            self._current = encoding
        return True

    def close(self) -> None:
        self._pixel_thread.shutdown(cancel_futures=True)

    def _remember(self, key: _Key, features: Features) -> None:
        self.encoded += 1
        self._cached[key] = features
        while sum(each.nbytes for each in self._cached.values()) > _CACHED_BYTES:
            self._cached.popitem(last=False)
