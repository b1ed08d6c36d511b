"""Runs the engine over a group, and forms the group again when it is lost."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.inference.distributed.group import Group, GroupLost
from warmlm.inference.distributed.link import Message
from warmlm.inference.distributed.remote import RemoteRunner, RemoteStore
from warmlm.inference.engines.decode.cost_model import Pacing
from warmlm.inference.engines.decode.engine import Engine
from warmlm.inference.engines.decode.parts import Resident, lookup_drafter
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.generator import Problem, Stepper
from warmlm.inference.kv.footprint import Footprint
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0  # for a group that answers but can't load, since each try costs every machine


class Root(Stepper):
    def __init__(
        self,
        settings: Settings,
        folder: Path,
        scheduler: Scheduler,
        wake: Callable[[], None],
        make_engine: Callable[[Resident, int], Engine],  # the number is the memory for KV
    ) -> None:
        self._settings, self._scheduler, self._wake, self._make_engine = settings, scheduler, wake, make_engine
        self._new_group, self._closing = partial(Group, settings, folder, wake), threading.Event()
        self._problem: Problem | None = None  # while there is no engine
        self._formed: list[Message] | None = None  # from the thread that forms the group again
        self._group = self._new_group()
        try:
            self._engine: Engine | None = self._engine_for(self._group.form())
        except BaseException as error:
            self._group.close()
            raise StartupError(f"{error}.") if isinstance(error, GroupLost) else error from None

    @property
    def problem(self) -> Problem | None:
        return self._problem or self._group.problem

    def figures(self) -> dict[str, int]:
        engine = self._engine
        return engine.figures() if engine else {}

    def step(self) -> bool:
        if self._formed:
            shares, self._formed = self._formed, None
            self._engine, self._problem = self._engine_for(shares), None
        if self._engine and (problem := self._group.problem):
            log.error("%s; forming the group again", problem.reason)
            self._problem, self._engine = problem, None
            for sequence in self._scheduler.running:
                sequence.job.fail(GroupLost(problem))
            self._scheduler.running.clear()
            threading.Thread(target=self._form_again, name="warmlm-group", daemon=True).start()
        if self._problem:
            self._scheduler.fail_waiting(GroupLost(self._problem))
        return bool(self._engine and self._engine.step())

    def close(self) -> None:
        self._closing.set()
        self._group.close()
        self._scheduler.running.clear()

    def _form_again(self) -> None:
        wait = _RETRY_SECONDS
        while not self._closing.wait(wait):
            group = self._group = self._new_group()
            with suppress(OSError):  # such as no descriptors, or no memory, for a process
                try:
                    self._formed = group.form()
                    self._wake()
                    return
                except GroupLost as lost:
                    if lost.problem != self._problem and not self._closing.is_set():
                        log.warning("%s", lost)
                    self._problem = lost.problem
            group.close()
            wait = min(2 * wait, _LONGEST_RETRY_SECONDS) if group.reached_all else _RETRY_SECONDS

    def _engine_for(self, shares: list[Message]) -> Engine:
        """Memory is counted as the machine with least of it would count."""
        footprints = [Footprint(*share["footprint"]) for share in shares]
        for member, share, footprint in zip(self._group.members, shares, footprints, strict=True):
            log.info(
                "%s holds %.0f MB of weights, and %.1f kB of KV a token (kernels %s)",
                member.worker or "this machine",
                share["weight_bytes"] / 1e6,
                footprint.per_token / 1e3,
                share["kernels"],
            )
        pools = [max(1, share["pool"]) for share in shares]
        footprint, pool = min(
            zip(footprints, pools, strict=True), key=lambda pair: pair[0].tokens_within(pair[1], 2**24)
        )
        runner = RemoteRunner(self._group, shares)
        store = RemoteStore(self._group, runner, min(share["cache_tokens"] for share in shares), pool)
        drafter = lookup_drafter(self._settings, runner.layout)
        return self._make_engine(Resident(runner, store, Pacing(shares[0]["seconds"]), drafter, footprint, 0), pool)
