"""Loads all that takes memory: the weights, their cache and the drafter."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmlm.cache.folder import DRAFTS
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.errors import StartupError
from warmlm.inference.engines.decode.cost_model import Pacing
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.dflash import DFlashDrafter, TappedModel
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.lookup import LookupDrafter
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.identity import files_digest, identity_of
from warmlm.inference.kv.state import Layout, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import Runner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import Backend
from warmlm.models.load import apply_adapter, build_model, is_dflash
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.images import Sight
    from warmlm.models.vision.processor import Processor

log = logging.getLogger("warmlm")

_DRAFT_SHARE = 1 / 8  # of the cache's budgets, for a draft model's KV
_CACHE_SHARE = 1 / 4  # of the memory that the weights leave
_QUEUE_SHARE = 1 / 32  # of the memory limit, for KV on its way to the disk


@dataclass(frozen=True)
class Resident:
    runner: Runner
    store: KVStore
    pacing: Pacing
    drafter: Drafter | None
    footprint: Footprint
    weight_bytes: int
    sight: "Sight | None" = None


def load_resident(
    settings: Settings,
    folder: Path,
    backend: Backend,
    draft_folder: Path | None = None,
    processor: "Processor | None" = None,
) -> Resident:
    """With a `processor`, the model reads images."""

    def open_store(
        runner: Runner, probe: SequenceCache, name: str, files: str, share: float, subfolder: str = ""
    ) -> KVStore:
        cache = new_cache(runner, int(cache_budget(settings, target.weight_bytes) * share))
        identity = identity_of(files, settings.quantize, backend.name, probe) if runner.layout.known else None
        store = KVStore(runner, cache, identity, name, int(settings.memory_limit * _QUEUE_SHARE * share))
        store.use_disk(settings.cache_root / subfolder, int(settings.cache_disk * share), settings.cache_entries)
        return store

    model = build_model(settings.model, folder, settings, overrides=settings.model_config, vision=bool(processor))
    folders, sight, beside = [folder], None, 0
    if processor:
        from warmlm.inference.engines.decode.images import Sight
        from warmlm.models.vision.model import ImageHalf, LanguageHalf

        encoder = ImageHalf(model, processor, backend)
        model, sight, beside = LanguageHalf(model), Sight(encoder), encoder.weight_bytes
    if settings.adapter:
        apply_adapter(model, settings.adapter)
        folders.append(settings.adapter)
    if dflash := draft_folder if draft_folder and is_dflash(draft_folder) else None:
        model = TappedModel(model, build_model(settings.draft, dflash, settings))
        folders.append(dflash)
    target = PlanRunner(model, backend)
    small = (
        PlanRunner(build_model(settings.draft, draft_folder, settings), backend)
        if draft_folder and not dflash
        else None
    )
    if not all(runner.layout.known for runner in (target, small) if runner):
        if draft_folder:
            raise StartupError(
                "drafting needs a kind of cache that can be undone, and these models lack it; drop --draft."
            )
        log.warning("warmlm does not know this model's kind of cache, so it runs without prefix caching or drafts")

    probe, step_seconds = warm_up(target)
    footprint = target.footprint(probe)
    files = files_digest(folders, settings.model_config)
    store = open_store(target, probe, settings.model_name, files, 1 - _DRAFT_SHARE if small else 1)
    drafter: Drafter | None = lookup_drafter(settings, target.layout)
    if small and draft_folder:
        probe = warm_up(small)[0]
        footprint, beside = footprint + small.footprint(probe), beside + small.weight_bytes
        own = open_store(small, probe, settings.draft, files_digest([draft_folder]), _DRAFT_SHARE, DRAFTS)
        drafter = ModelDrafter(small, own, target.width, _longest_draft(settings))
    elif dflash:
        drafter = DFlashDrafter(target, settings.block_size)
    return Resident(target, store, Pacing(step_seconds), drafter, footprint, target.weight_bytes + beside, sight)


def cache_budget(settings: Settings, weight_bytes: int) -> int:
    usual = max(0, int(_CACHE_SHARE * (settings.memory_limit - weight_bytes)))
    return usual if settings.cache_memory is None else settings.cache_memory


def new_cache(runner: Runner, budget: int) -> PrefixCache:
    return PrefixCache(budget, None, runner.layout.row_bytes, needs_snapshots=runner.layout.needs_snapshots)


def lookup_drafter(settings: Settings, layout: Layout) -> Drafter | None:
    return LookupDrafter(_longest_draft(settings)) if settings.draft == "lookup" and layout.known else None


def _longest_draft(settings: Settings) -> int | None:
    return settings.block_size and settings.block_size - 1  # a block begins with a token that is known


def warm_up(runner: Runner, forward: Callable[[list[Span]], list[Any]] | None = None) -> tuple[SequenceCache, float]:
    """Runs a few fixed tokens, by `forward` if it is given. Gives their state, and the time of a one-token pass."""
    state, seconds = runner.new_state(), 0.0
    for tokens in ([1, 2], [3]):
        started, spans = time.perf_counter(), [Span(state, tokens, 1)]
        if forward:
            forward(spans)
        else:
            runner.wait(runner.launch(spans, runner.run(spans)))
        seconds = time.perf_counter() - started
    return state, seconds
