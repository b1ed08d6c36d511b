"""What the model manager needs of an engine, and what it gives one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol

from mlx import nn

from warmlm.inference.budget import MemoryAccount
from warmlm.inference.device import release_freed_memory
from warmlm.inference.job import RequestT
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.problem import Problem
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.load import load_model
from warmlm.settings import Settings


@dataclass(frozen=True)
class EngineContext(Generic[RequestT]):
    """What an engine is built with."""

    settings: Settings
    queue: JobQueue[RequestT]
    memory: MemoryAccount
    # Any thread may call this, to have the engine stepped again.
    wake: Callable[[], None]
    # A load calls this often, so that other models' replies go on meanwhile.
    between_steps: Callable[[], None]
    # This is given the weights' bytes and bits before they are read. It makes room, or raises.
    claim_weights: Callable[[int, int | None], None]

    def load_model(self, checkpoint: Checkpoint, *, kind: Kind | None = None) -> nn.Module:
        """Build a model with lazy weights, once there is room for them."""
        return load_model(
            checkpoint, self.settings, kind=kind, check_size=self.claim_weights, between_steps=self.between_steps
        )

    def settle_weights(self, nbytes: int) -> None:
        """Put the size of the weights, now that they are in memory, in the place of what was claimed."""
        self.memory.weights = nbytes
        release_freed_memory()
        self.memory.budget.measure()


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
