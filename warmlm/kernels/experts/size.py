"""The size of a model's experts, and the speed to expect with some of them on disk. Importing this module is cheap."""

from dataclasses import dataclass

_MEMORY_SPEED = 20e9  # bytes of weights that a small machine multiplies in a second


@dataclass(frozen=True)
class Experts:
    nbytes: int
    blocks: int  # the layers that have experts
    chosen_share: float  # of them, that one token uses

    @property
    def on_disk(self) -> int:
        """The bytes that need not be in memory, which is all but one block."""
        return self.nbytes - self.nbytes // self.blocks

    def tokens_per_second(self, dense_bytes: int, held_bytes: int, disk_speed: float) -> float:
        """Estimate one reply's speed with `held_bytes` of the experts in memory, if no expert is a favourite."""
        reading = self.chosen_share * (self.nbytes - held_bytes) / disk_speed
        multiplying = (dense_bytes + self.chosen_share * self.nbytes) / _MEMORY_SPEED
        return round(1 / (reading + multiplying), 1)


NO_EXPERTS = Experts(0, 1, 0)
