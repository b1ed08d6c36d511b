"""Keeps the process within --memory-limit: what the weights may take, and what they leave for KV."""

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.inference.job import Sequence
from warmlm.inference.kv.footprint import Footprint

_LEAST_CONTEXT = 256  # tokens; with room for fewer, a model is of no use
_UNMEASURED_BYTES = 512 * 2**20  # for Python and the tokenizer, where the system does not say
_HEADROOM = 256  # tokens reserved ahead of a reply
_ONE_STEP = 66  # the most tokens that passes in flight can add


def room_beside(weight_bytes: int, limit: int, *, loaded: bool) -> int:
    """What is left for KV, in use and at rest."""
    margin = 128 * 2**20 + limit // 16  # for activations, request bodies and the disk's queue
    if (own := machine.own_bytes()) is None:
        return limit - margin - weight_bytes - _UNMEASURED_BYTES
    return limit - margin - (max(own, weight_bytes) if loaded else own + weight_bytes)  # `own` lacks a GPU's memory


def refuse_if_too_large(name: str, weight_bytes: int, limit: int, bits: int | None) -> None:
    if (room := room_beside(weight_bytes, limit, loaded=False)) <= 0:
        smaller = "pick a smaller model" if bits and bits <= 4 else "use --quantize 4"
        raise StartupError(
            f"{name} has {_size(weight_bytes)} of weights, and a memory limit of {_size(limit)} has room for "
            f"{_size(max(0, room + weight_bytes))}; {smaller}, share it with --workers, or raise --memory-limit."
        )


def context_within(name: str, footprint: Footprint, pool: int, context: int) -> int:
    fitting = footprint.tokens_within(pool, context)
    if fitting < min(context, _LEAST_CONTEXT):
        raise StartupError(f"{name} leaves no memory for a conversation; use --quantize 4, or raise --memory-limit.")
    return fitting


class Reservations:
    """A sequence reserves its prompt and a little more, and tops that up as it grows. Its cap costs nothing."""

    def __init__(self, footprint: Footprint, pool: int, running: list[Sequence]) -> None:
        self._footprint, self.pool, self._running = footprint, pool, running

    @property
    def nbytes(self) -> int:
        return sum(self._footprint.of(each.reserved) for each in list(self._running) if each.reserved)

    def reserve(self, sequence: Sequence) -> bool:
        """Covers its next step. One that is alone always fits, since the context was cut to the pool."""
        final, before = len(sequence.prompt.tokens) + sequence.limit, sequence.reserved
        if before >= min(final, len(sequence.tokens) + _ONE_STEP):
            return True
        sequence.reserved = min(final, len(sequence.tokens) + _HEADROOM)
        if self.nbytes > max(self.pool, self._footprint.of(sequence.reserved)):
            sequence.reserved = before
        return sequence.reserved > before

    def top_up(self) -> Sequence | None:
        """Gives the sequence that must make way, if not all can go on: the youngest, so that the oldest ends."""
        holders = sorted((each for each in self._running if each.reserved), key=lambda each: each.number)
        return None if all(map(self.reserve, holders)) else holders[-1]


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MB"
