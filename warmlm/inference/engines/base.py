"""What the model manager needs of an engine, and what it gives one."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mlx import nn

from warmlm.errors import RequestError
from warmlm.inference.budget import MemoryBudget, ModelMemory
from warmlm.inference.device import release_freed_memory
from warmlm.inference.events import Problem
from warmlm.inference.job import RequestT
from warmlm.inference.job_queue import JobQueue
from warmlm.kernels.experts.streaming import are_stored, expert_bytes
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.fit import TooLarge, fits_whole, more_memory
from warmlm.models.load import load_model
from warmlm.models.weights import bytes_of
from warmlm.settings import Settings

_T = TypeVar("_T")


class WaitFor(Protocol):
    def __call__(self, future: Future[_T]) -> _T: ...


@dataclass(frozen=True)
class EngineContext(Generic[RequestT]):
    """What an engine is built with. The callables are the model manager's."""

    settings: Settings
    queue: JobQueue[RequestT]
    budget: MemoryBudget
    memory: ModelMemory  # this model's row in the budget
    # Any thread may call this, to have the engine stepped again.
    wake: Callable[[], None]
    # A load calls this often, so that other models' replies go on meanwhile.
    between_steps: Callable[[], None]
    # A pass that reads experts from disk calls this between its layers, for the same reason.
    let_others_run: Callable[[], None]
    # A load waits for another thread with this, for the same reason.
    wait_for: WaitFor
    # This is given the weights' bytes and bits before they are read. It makes room, or raises.
    claim_weights: Callable[[int, int | None], None]
    # This unloads one idle model other than this one, and returns False if there is none.
    unload_idle: Callable[[], bool]
    # This shrinks or grows every model's prefix cache to what the budget now leaves it.
    fit_caches: Callable[[], None]
    # An engine that closes hands over its last writes with this, and does not wait for them.
    note_flush: Callable[[Future[None]], None]
    # This makes new requests wait, until the model is idle and has been loaded again.
    ask_reload: Callable[[], None]

    def load_model(self, checkpoint: Checkpoint, *, kind: Kind | None = None) -> nn.Module:
        """Build a model with lazy weights, once there is room for them."""
        return load_model(
            checkpoint, self.settings, kind=kind, check_size=self.claim_weights, between_steps=self.between_steps
        )

    def load_streamable_model(
        self, checkpoint: Checkpoint, wait_for_tokenizer: Callable[[], object]
    ) -> tuple[nn.Module, bool]:
        """Do the same for a model whose experts may stay on disk, and also return whether they have to."""
        on_disk = 0

        def left_on_disk(model: nn.Module) -> int:
            nonlocal on_disk
            total, least = expert_bytes(model)
            if total:
                if 2 * bytes_of(model) > self.budget.greatest_pool(self.memory):
                    wait_for_tokenizer()  # whose memory may tip the balance
                self.fit_caches()
                self.budget.measure()
                room = self.budget.greatest_pool(self.memory)
                on_disk = 0 if fits_whole(bytes_of(model), room, lambda: are_stored(model)) else total - least
            return on_disk

        def claim(nbytes: int, bits: int | None) -> None:
            try:
                self.claim_weights(nbytes, bits)
            except TooLarge as error:
                raise error.without_experts(on_disk) from None

        model = load_model(
            checkpoint, self.settings, check_size=claim, between_steps=self.between_steps, left_on_disk=left_on_disk
        )
        return model, on_disk > 0

    def settle_weights(self, nbytes: int) -> None:
        """Put the size of the weights, now that they are in memory, in the place of what was claimed."""
        self.memory.weights = nbytes
        release_freed_memory()
        self.fit_caches()
        self.budget.measure()

    def reserve(self, nbytes: int, *, alone: bool) -> bool:
        """Try to have `nbytes` in all for running sequences, unloading idle models if that helps."""
        while not self.budget.has_room(self.memory, nbytes):
            if not self.unload_idle():
                break
        return self.budget.reserve(self.memory, nbytes, alone=alone)

    def refuse_if_hopeless(self) -> None:
        """After a reservation has failed, raise unless memory will free up."""
        if not self.budget.will_free_up(self.memory):
            remedy = f"serve fewer, or {more_memory(self.settings.memory_limit)}"
            raise RequestError(f"the other models leave too little memory for this request; {remedy}", status=503)


class Engine(Protocol):
    """A loaded model with its way of serving jobs: decoding, diffusion, encoding or asking another process.

    It takes jobs from its context's queue. It belongs to the inference thread, but for `stats` and `problem`.
    """

    @property
    def busy(self) -> bool:
        """Whether a client is waiting for a job that the engine has taken from the queue."""

    def step(self) -> bool:
        """Work for a short while. Return False if there was nothing to do."""

    def close(self) -> None:
        """End the jobs under way, and save what is worth saving."""

    def fit_cache(self, nbytes: int) -> int:
        """Keep the prefix cache within this size, and return how much it holds."""
        return 0

    def stats(self) -> dict[str, int]:
        """Return figures for /metrics."""
        return {}

    @property
    def problem(self) -> Problem | None:
        return None

    def do_chores(self) -> bool:
        """Do what can wait until the thread is idle. Return True to be called again in a while."""
        return False

    def use_disk(self, settings: Settings) -> int:
        """Switch to the disk cache of these settings, and return how many conversations it holds."""
        return 0
