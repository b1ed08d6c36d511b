"""The engine of a model that several machines share. It forms their group again when that is lost."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from warmlm.errors import StartupError
from warmlm.inference.budget import MemoryBudget, ModelMemory
from warmlm.inference.distributed.group import GroupLost, RankGroup
from warmlm.inference.distributed.remote import RemoteRunner, RemoteStore
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.decode.engine import DecodeEngine
from warmlm.inference.engines.decode.parts import DecodeParts
from warmlm.inference.engines.decode.speculative.choose import choose_drafter
from warmlm.inference.events import Problem
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.request import GenerateRequest
from warmlm.jsonl import Message
from warmlm.kernels.backend import GPUS
from warmlm.models.checkpoint.base import Checkpoint

log = logging.getLogger("warmlm")

_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0  # for a group that answers but can't load, since each try costs every machine


class TensorParallelEngine(Engine):
    """Runs a decode engine whose runner and prefix cache stand in for those in the ranks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        context: EngineContext[GenerateRequest],
        build_engine: Callable[[DecodeParts, EngineContext[GenerateRequest]], DecodeEngine],
    ) -> None:
        self._checkpoint = checkpoint
        self._context = context
        self._build_engine = build_engine
        self._closing = threading.Event()
        self._problem: Problem | None = None  # while there is no engine
        self._formed: list[Message] | None = None  # from the thread that forms the group again
        self._group = self._new_group()
        try:
            self._engine: DecodeEngine | None = self._engine_for(self._group.form())
        except BaseException as error:
            self._group.close()
            raise StartupError(f"{error}.") if isinstance(error, GroupLost) else error from None

    @property
    def busy(self) -> bool:
        return self._engine is not None and self._engine.busy

    @property
    def problem(self) -> Problem | None:
        return self._problem or self._group.problem

    def stats(self) -> dict[str, int]:
        engine = self._engine
        return engine.stats() if engine else {}

    def step(self) -> bool:
        if self._formed:
            self._engine = self._engine_for(self._formed)
            self._formed = None
            self._problem = None
        problem = self._group.problem
        if self._engine and problem:
            log.error("%s; forming the group again", problem.reason)
            for sequence in self._engine.scheduler.sequences:
                sequence.job.fail(GroupLost(problem))
            self._problem = problem
            self._engine = None
            threading.Thread(target=self._form_again, name="warmlm-group", daemon=True).start()
        if self._problem:
            self._context.queue.fail_all(GroupLost(self._problem))
        return self._engine is not None and self._engine.step()

    def close(self) -> None:
        self._closing.set()
        self._group.close()
        for sequence in self._engine.scheduler.sequences if self._engine else ():
            sequence.job.abandon()

    def _new_group(self) -> RankGroup:
        return RankGroup(self._context.settings, self._checkpoint, self._context.wake)

    def _form_again(self) -> None:
        wait = _RETRY_SECONDS
        while not self._closing.wait(wait):
            group = self._new_group()
            self._group = group
            with suppress(OSError):  # such as no descriptors, or no memory, for a process
                try:
                    self._formed = group.form()
                    self._context.wake()
                    return
                except GroupLost as lost:
                    if lost.problem != self._problem and not self._closing.is_set():
                        log.warning("%s", lost)
                    self._problem = lost.problem
            group.close()
            wait = min(2 * wait, _LONGEST_RETRY_SECONDS) if group.reached_all else _RETRY_SECONDS

    def _engine_for(self, shards: list[Message]) -> DecodeEngine:
        """Build the engine. It counts memory as the rank with room for the fewest tokens would."""
        footprints = [Footprint(*shard["footprint"]) for shard in shards]
        for rank, shard, footprint in zip(self._group.ranks, shards, footprints, strict=True):
            log.info(
                "%s holds %.0f MB of weights, and %.1f kB of KV a token (kernels %s)",
                rank.worker or "this machine",
                shard["weight_bytes"] / 1e6,
                footprint.per_token / 1e3,
                shard["kernels"],
            )
        pools = [max(1, shard["pool"]) for shard in shards]
        tightest = min(range(len(shards)), key=lambda index: footprints[index].tokens_within(pools[index], 2**24))
        runner = RemoteRunner(self._group, shards)
        store = RemoteStore(self._group, runner, min(shard["cache_tokens"] for shard in shards), pools[tightest])
        weight_bytes = sum(shard["weight_bytes"] for shard in shards)
        drafter = choose_drafter(self._context.settings, runner, store, weight_bytes, pools[0])
        on_gpu = all(shard["kernels"] in GPUS for shard in shards)
        self.parts = DecodeParts(runner, store, drafter, footprints[tightest], shards[0]["seconds"], on_gpu)
        budget = MemoryBudget()
        memory = ModelMemory(pools[tightest])
        budget.models.append(memory)
        own_context = replace(
            self._context,
            budget=budget,
            memory=memory,
            unload_idle=lambda: False,
            fit_caches=lambda: store.fit(max(0, budget.free(memory))),
        )
        return self._build_engine(self.parts, own_context)
