"""The one memory budget of the process. It is a ledger: the model manager acts on its answers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmlm import machine

if TYPE_CHECKING:
    from warmlm.kernels.experts.streaming import Streaming

_UNMEASURED_BYTES = 512 * 2**20  # for Python and the tokenizer, where the system does not say


@dataclass(eq=False)
class ModelMemory:
    """One loaded model's row in the budget, in bytes."""

    usable: int  # what its --memory-limit leaves for the whole process
    evictable: bool = False  # whether it may be unloaded to make room for another model
    weights: int = 0
    scratch: int = 0  # set aside for as long as the model is loaded
    reserved: int = 0  # for the KV of running sequences
    cached: int = 0  # by its prefix caches, which give way to everything else
    tokenizer: int = 0  # an estimate of the part of the measured overhead that an unload gives back
    starved: bool = False  # whether its latest reservation failed
    planned_beside: int = 0  # the weights of the models that could not be unloaded when its context was sized
    experts: "Streaming | None" = None  # if they stay on disk; they get what the prefix caches leave

    @property
    def in_memory(self) -> int:
        experts = self.experts.cache.nbytes if self.experts else 0
        return self.weights + self.reserved + self.cached + experts


class MemoryBudget:
    """What the process holds beside its models' rows is measured at every load and unload."""

    def __init__(self) -> None:
        self.models: list[ModelMemory] = []
        self.overhead = 0  # Python, the libraries and the tokenizers
        self._bare_overhead = 0

    def measure(self) -> None:
        resident = machine.own_bytes() or _UNMEASURED_BYTES
        if not any(model.weights for model in self.models):
            self._bare_overhead = resident
        # Weights on a GPU, or in a mapped file that is not read yet, are missing from the resident size.
        counted = sum(model.in_memory for model in self.models)
        self.overhead = max(self._bare_overhead, resident - counted)

    def free(self, model: ModelMemory) -> int:
        """Return the bytes that nothing but prefix caches and cached experts are using."""
        held = sum(each.weights + each.scratch + each.reserved for each in self.models)
        return model.usable - self.overhead - held

    def pool(self, model: ModelMemory) -> int:
        """Return the bytes that this model's KV could have now, in use and cached."""
        return self.free(model) + model.reserved

    def greatest_pool(self, model: ModelMemory) -> int:
        """Return the pool once the other models are idle, and those that may be unloaded are gone."""
        others = self._others(model)
        running = sum(other.reserved for other in others)
        evictable = sum(other.weights + other.scratch + other.tokenizer for other in others if other.evictable)
        return self.pool(model) + running + evictable

    def promise_pool(self, model: ModelMemory) -> int:
        """Return the pool that the model's context is sized by. A sequence that runs alone is promised that much."""
        model.planned_beside = sum(other.weights for other in self._others(model) if not other.evictable)
        return self.greatest_pool(model)

    def has_room(self, model: ModelMemory, nbytes: int) -> bool:
        """Return whether the model's running sequences can have `nbytes` in all."""
        return nbytes <= max(self.pool(model), model.reserved)

    def reserve(self, model: ModelMemory, nbytes: int, *, alone: bool = False) -> bool:
        """Set `nbytes` in all aside for the model's running sequences, if they fit."""
        # If the other models take no more than was planned, a shortfall is only an error of measurement.
        taken_by_others = sum(other.weights + other.reserved for other in self._others(model))
        fits = self.has_room(model, nbytes) or (alone and taken_by_others <= model.planned_beside)
        model.starved = not fits
        if fits:
            model.reserved = nbytes
        return fits

    def will_free_up(self, model: ModelMemory) -> bool:
        """Return whether waiting can help: a sequence is running, or a model that is not starved may be unloaded."""
        unloadable = any(other.evictable and other.weights and not other.starved for other in self._others(model))
        return unloadable or any(each.reserved for each in self.models)

    def _others(self, model: ModelMemory) -> list[ModelMemory]:
        return [other for other in self.models if other is not model]
