"""The one memory budget of the process: weights, KV in use and prefix caches, for all its models."""

from collections.abc import Callable
from typing import Protocol

from warmlm import machine
from warmlm.errors import RequestError

_UNMEASURED_BYTES = 512 * 2**20  # for Python and the tokenizer, where the system does not say


class Cache(Protocol):
    """Memory that is given up whenever something else needs it."""

    @property
    def nbytes(self) -> int: ...

    def fit(self, nbytes: int) -> None:
        """Evict down to this size, and stay within it."""


class MemoryBudget:
    """Each model has an account. What the process holds beside them is measured at every load and unload.

    `unload_idle` unloads one idle model other than the given account's, and returns False if there is none.
    """

    def __init__(self, unload_idle: Callable[["MemoryAccount"], bool] = lambda account: False) -> None:
        self.unload_idle = unload_idle
        self.accounts: list[MemoryAccount] = []  # the most recently used first
        self.overhead = 0  # Python, the libraries and the tokenizers
        self._bare_overhead = 0

    def open_account(self, usable: int, *, evictable: bool = False) -> "MemoryAccount":
        """Open an account for a model that wants the whole process kept within `usable` bytes."""
        account = MemoryAccount(self, usable, evictable)
        self.accounts.append(account)
        return account

    def measure(self) -> None:
        resident = machine.own_bytes() or _UNMEASURED_BYTES
        if not any(account.weights for account in self.accounts):
            self.overhead = resident
            self._bare_overhead = resident
        else:
            # Weights on a GPU, or in a mapped file that is not read yet, are missing from the resident size.
            counted = sum(account.weights + account.reserved + account.cached for account in self.accounts)
            self.overhead = max(self._bare_overhead, resident - counted)

    def fit_caches(self) -> None:
        """Give the prefix caches what weights and running sequences leave. The model used last is served first."""
        taken = 0
        for account in self.accounts:
            if account.cache:
                account.cache.fit(max(0, account.free - taken))
                taken += account.cached


class MemoryAccount:
    """One model's part of the budget. It belongs to the inference thread."""

    def __init__(self, budget: MemoryBudget, usable: int, evictable: bool) -> None:
        self.budget = budget
        self.usable = usable
        self.evictable = evictable  # whether its model may be unloaded to make room for another
        self.weights = 0
        self.scratch = 0  # set aside for as long as the model is loaded
        self.reserved = 0  # for the KV of running sequences
        self.starved = False  # whether its latest reservation failed
        self.cache: Cache | None = None
        self._planned_beside: int | None = None

    @property
    def cached(self) -> int:
        return self.cache.nbytes if self.cache else 0

    @property
    def free(self) -> int:
        """The bytes that nothing but prefix caches are using."""
        held = sum(account.weights + account.scratch + account.reserved for account in self.budget.accounts)
        return self.usable - self.budget.overhead - held

    @property
    def pool(self) -> int:
        """The bytes that this model's KV could have now, in use and cached."""
        return self.free + self.reserved

    @property
    def greatest_pool(self) -> int:
        """The same, once the other models are idle and those that may be unloaded are gone."""
        others = self._others()
        running = sum(other.reserved for other in others)
        evictable = sum(other.weights + other.scratch for other in others if other.evictable)
        return self.pool + running + evictable

    @property
    def _worth_waiting(self) -> bool:
        """Whether memory will free up: a sequence is running, or a model that is not stuck too may be unloaded."""
        unloadable = any(other.evictable and other.weights and not other.starved for other in self._others())
        return unloadable or any(account.reserved for account in self.budget.accounts)

    def plan_context(self) -> int:
        """Return the pool that the model's context is sized by. A sequence that runs alone is promised that much."""
        self._planned_beside = sum(other.weights for other in self._others() if not other.evictable)
        return self.greatest_pool

    def reserve(self, nbytes: int, *, alone: bool = False) -> bool:
        """Try to have `nbytes` in all for running sequences, unloading idle models if that helps."""
        while self.reserved < nbytes > self.pool and self.budget.unload_idle(self):
            pass
        fits = nbytes <= max(self.pool, self.reserved) or (alone and self._keeps_promise())
        self.starved = not fits
        if fits:
            self.reserved = nbytes
        return fits

    def refuse_if_hopeless(self) -> None:
        """After a reservation has failed, raise unless memory will free up."""
        if not self._worth_waiting:
            message = "the other models leave too little memory for this request; serve fewer, or give the server more"
            raise RequestError(message, status=503)

    def mark_used(self) -> None:
        accounts = self.budget.accounts
        accounts.insert(0, accounts.pop(accounts.index(self)))

    def clear(self) -> None:
        """Note that the model is unloaded."""
        self.weights = 0
        self.scratch = 0
        self.reserved = 0
        self.cache = None

    def close(self) -> None:
        self.budget.accounts.remove(self)

    def _keeps_promise(self) -> bool:
        """Tell whether the other models take no more than was planned, so that a shortfall is only measuring error."""
        taken = sum(other.weights + other.reserved for other in self._others())
        return taken <= (self._planned_beside or 0)

    def _others(self) -> list["MemoryAccount"]:
        return [account for account in self.budget.accounts if account is not self]
