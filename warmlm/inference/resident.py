"""Loads all that takes memory: the weights, their cache and the drafter."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from warmlm import machine
from warmlm.cache.folder import DRAFTS
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.errors import StartupError
from warmlm.inference.drafters.base import Drafter
from warmlm.inference.drafters.dflash import DFlashDrafter, TappedModel
from warmlm.inference.drafters.lookup import LookupDrafter
from warmlm.inference.drafters.model import ModelDrafter
from warmlm.inference.identity import files_digest, identity_of
from warmlm.inference.pacing import Pacing
from warmlm.inference.planned import PlannedRunner
from warmlm.inference.runner import Runner, Span
from warmlm.inference.state import State
from warmlm.inference.store import Store
from warmlm.inference.weights import apply_adapter, build_model, is_dflash
from warmlm.kernels.backend import Backend
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_DRAFT_SHARE = 1 / 8  # of the cache's budgets, for a draft model's KV
_CACHE_SHARE = 1 / 4  # of the memory that the weights leave


@dataclass(frozen=True)
class Resident:
    runner: Runner
    store: Store
    pacing: Pacing
    drafter: Drafter | None


def load_resident(settings: Settings, folder: Path, draft_folder: Path | None, backend: Backend) -> Resident:
    def build(name: str, source: Path, overrides: Any = None) -> Any:
        trusted, root = settings.trust_remote_code, settings.cache_root
        return build_model(
            name, source, settings.quantize, trust_remote_code=trusted, overrides=overrides, cache_root=root
        )

    def open_store(runner: Runner, probe: State, name: str, files: str, share: float, subfolder: str = "") -> Store:
        memory, layout = settings.cache_memory, runner.layout
        if memory is None:
            memory = max(0, int(_CACHE_SHARE * (machine.memory_bytes() - target.weight_bytes)))
        cache = PrefixCache(int(memory * share), None, layout.row_bytes, needs_snapshots=layout.needs_snapshots)
        store = Store(
            runner, cache, identity_of(files, settings.quantize, backend.name, probe) if layout.known else None, name
        )
        store.use_disk(settings.cache_root / subfolder, int(settings.cache_disk * share), settings.cache_entries)
        return store

    if backend.name == "metal":  # as mlx-lm does, so that macOS keeps the weights resident
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
    model, folders = build(settings.model, folder, settings.model_config), [folder]
    if settings.adapter:
        apply_adapter(model, settings.adapter)
        folders.append(settings.adapter)
    if dflash := draft_folder if draft_folder and is_dflash(draft_folder) else None:
        model = TappedModel(model, build(settings.draft, dflash))
        folders.append(dflash)
    target = PlannedRunner(model, backend)
    small = PlannedRunner(build(settings.draft, draft_folder), backend) if draft_folder and not dflash else None
    if not all(runner.layout.known for runner in (target, small) if runner):
        if draft_folder:
            raise StartupError(
                "drafting needs a kind of cache that can be undone, and these models lack it; drop --draft."
            )
        log.warning("warmlm does not know this model's kind of cache, so it runs without prefix caching or drafts")

    probe, step_seconds = _warm_up(target)
    files = files_digest(folders, settings.model_config)
    store = open_store(target, probe, settings.model_name, files, 1 - _DRAFT_SHARE if small else 1)
    longest = settings.block_size and settings.block_size - 1  # a block begins with a token that is known
    drafter: Drafter | None = None
    if small and draft_folder:
        own = open_store(small, _warm_up(small)[0], settings.draft, files_digest([draft_folder]), _DRAFT_SHARE, DRAFTS)
        drafter = ModelDrafter(small, own, target.width, longest)
    elif dflash:
        drafter = DFlashDrafter(target, settings.block_size)
    elif settings.draft == "lookup" and target.layout.known:
        drafter = LookupDrafter(longest)
    return Resident(target, store, Pacing(step_seconds), drafter)


def _warm_up(runner: Runner) -> tuple[State, float]:
    """Runs a few fixed tokens. Gives their state, and the time of a one-token pass."""
    state, seconds = runner.new_state(), 0.0
    for tokens in ([1, 2], [3]):
        started, spans = time.perf_counter(), [Span(state, tokens, 1)]
        runner.wait(runner.launch(spans, runner.forward(spans)))
        seconds = time.perf_counter() - started
    return state, seconds
