"""What a quantised copy, packed weights or stored KV was made from. Each says so in its own header."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    name: str  # of the model, for people to read
    checkpoint: str  # a digest of the model's own files, by which the store finds what belongs to a model
    files: str  # a digest that also covers the adapter, the drafter and the changes to the config
    quantize: int | None = None
    calibrated: bool = False  # whether --quantize calibrated the weights, and did not just round them
