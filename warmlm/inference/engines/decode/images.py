"""Encodes the images that running sequences have yet to read, and keeps the results by content."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from warmlm.chat.messages import Image
from warmlm.inference.job import Sequence
from warmlm.inference.runners.encoder import Sliced
from warmlm.models.vision.model import Features, ImageHalf
from warmlm.models.vision.processor import Inputs

KEPT_BYTES = 64 * 2**20


class Sight:
    """An image whose KV is cached never comes here. One that follows other text than before does, and is found."""

    def __init__(self, encoder: ImageHalf) -> None:
        self._encoder, self._helper = encoder, ThreadPoolExecutor(1, "warmlm-pixels")
        self._kept: OrderedDict[bytes, Features] = OrderedDict()
        self._image: Image | None = None  # in progress; it stays after a cancel, for the retry
        self._inputs: Future[Inputs] | None = None
        self._work: Sliced[Features] | None = None
        self.encoded = 0

    def first_waiting(self, sequences: Iterable[Sequence]) -> Sequence | None:
        """Hands out the features that are ready. Gives the oldest sequence that lacks some."""
        waiting = []
        for sequence in sequences:
            for image in _lacking(sequence):
                if image.digest in self._kept:
                    self._kept.move_to_end(image.digest)
                    sequence.features[image.digest] = self._kept[image.digest]
            if any(_lacking(sequence)):
                waiting.append(sequence)
        return min(waiting, key=lambda sequence: sequence.number, default=None)

    def step(self, sequence: Sequence, wake: Callable[[], None]) -> bool:
        """Works on its next image. False while that waits for its pixels."""
        image = next(_lacking(sequence))
        if not (self._inputs and self._image and self._image.digest == image.digest):
            self._image, self._work = image, None
            self._inputs = self._helper.submit(self._encoder.processor.inputs_for, image)
            self._inputs.add_done_callback(lambda _: wake())
        if not self._inputs.done():
            return False
        inputs, self._inputs = self._inputs, None  # so that a failure starts afresh
        self._work = self._work or self._encoder.encode(inputs.result())
        try:
            next(self._work)
            self._inputs = inputs
        except StopIteration as end:
            sequence.features[image.digest] = self._kept[image.digest] = end.value
            self._image = self._work = None
            self.encoded += 1
            while sum(features.nbytes for features in self._kept.values()) > KEPT_BYTES:
                self._kept.popitem(last=False)
        return True

    def close(self) -> None:
        self._helper.shutdown(cancel_futures=True)


def _lacking(sequence: Sequence) -> Iterator[Image]:
    return (placed.image for placed in sequence.unseen())
