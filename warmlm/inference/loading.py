"""Puts an engine together from the settings. It runs on the inference thread."""

import ctypes
import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from warmlm import machine
from warmlm.cache.disk import DiskCache
from warmlm.cache.folder import DRAFTS
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.chat.prompt import Prompter
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import StartupError
from warmlm.inference.constraint import Grammars
from warmlm.inference.drafters.base import Drafter
from warmlm.inference.drafters.dflash import DFlashDrafter, TappedModel
from warmlm.inference.drafters.lookup import LookupDrafter
from warmlm.inference.drafters.model import ModelDrafter
from warmlm.inference.engine import Engine
from warmlm.inference.host import Served
from warmlm.inference.hub import find_folder
from warmlm.inference.identity import identity_of
from warmlm.inference.pacing import Pacing
from warmlm.inference.planned import PlannedRunner
from warmlm.inference.runner import Runner, Span
from warmlm.inference.state import State
from warmlm.inference.store import Store
from warmlm.inference.tokenizer import context_length, load_template, load_vocabulary, sampling_defaults
from warmlm.inference.weights import build_model, is_dflash, quantized_bits
from warmlm.kernels.backend import Backend, native
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_DRAFT_SHARE = 1 / 8  # of the cache's budgets, for a draft model's KV
_CACHE_SHARE = 1 / 4  # of the memory that the weights leave


def load(settings: Settings, folder: Path, backend: Backend) -> Served:
    trusted = settings.trust_remote_code
    if settings.quantize and quantized_bits(folder) not in (None, settings.quantize):
        raise StartupError(f"{settings.model} is quantised already; drop --quantize, or give the unquantised model.")
    if is_dflash(folder):
        raise StartupError(f"{settings.model} is a drafter; pass it as --draft, beside the model that it was made for.")
    tokenizer_folder = find_folder(settings.tokenizer, weights=False) if settings.tokenizer else folder
    draft_folder = None if settings.draft in ("lookup", "none") else find_folder(settings.draft)
    dflash_folder = draft_folder if draft_folder and is_dflash(draft_folder) else None
    context = context_length(folder, settings.max_seq_len)
    _prepare(backend, settings.threads)

    model = build_model(settings.model, folder, settings.quantize, trust_remote_code=trusted)
    vocabulary, wrapper = load_vocabulary(tokenizer_folder, folder, trust_remote_code=trusted)
    prompter = Prompter(vocabulary, load_template(wrapper, settings.chat_template), context)
    draft_model: Any = None
    if draft_folder and not dflash_folder:
        _check_tokenizer(settings, draft_folder, vocabulary)
    if draft_folder:
        draft_model = build_model(settings.draft, draft_folder, settings.quantize, trust_remote_code=trusted)
    runner = PlannedRunner(TappedModel(model, draft_model) if dflash_folder else model, backend)
    draft_runner = PlannedRunner(draft_model, backend) if draft_folder and not dflash_folder else None
    if not all(each.layout.known for each in (runner, draft_runner) if each):
        if draft_folder:
            raise StartupError(
                "drafting needs a kind of cache that can be undone, and these models lack it; drop --draft."
            )
        log.warning("warmlm does not know this model's kind of cache, so it runs without prefix caching or drafts")

    memory = settings.cache_memory
    if memory is None:
        memory = max(0, int(_CACHE_SHARE * (machine.memory_bytes() - runner.weight_bytes)))
    stores = _Stores(settings, memory)
    probe, step_seconds = _warm_up(runner)
    folders = [folder, dflash_folder] if dflash_folder else [folder]
    store = stores.open(runner, probe, settings.model_name, folders, 1 - _DRAFT_SHARE if draft_runner else 1)
    longest = settings.block_size and settings.block_size - 1  # a block begins with a token that is known
    drafter: Drafter | None = None
    if draft_runner and draft_folder:
        draft_store = stores.open(
            draft_runner, _warm_up(draft_runner)[0], settings.draft, [draft_folder], _DRAFT_SHARE, DRAFTS
        )
        drafter = ModelDrafter(draft_runner, draft_store, runner.width, longest)
    elif dflash_folder:
        drafter = DFlashDrafter(runner, settings.block_size)
    elif settings.draft == "lookup" and runner.layout.known:
        drafter = LookupDrafter(longest)

    engine = Engine(
        runner, store, vocabulary, Pacing(step_seconds), drafter, context=context, parallel=settings.parallel
    )
    flags: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p, "seed": settings.seed}
    defaults = replace(sampling_defaults(folder), **{name: value for name, value in flags.items() if value is not None})
    release_memory()
    return Served(
        name=settings.model_name,
        engine=engine,
        prompter=prompter,
        grammars=Grammars(vocabulary, runner.width),
        defaults=defaults,
        token_count=min(len(vocabulary), runner.width),
        kernels=backend.name,
        mode=drafter.mode if drafter else "baseline",
    )


def release_memory() -> None:
    mx.clear_cache()
    with suppress(AttributeError):  # only glibc has it, and keeps freed memory without it
        ctypes.CDLL(None).malloc_trim(0)


class _Stores:
    def __init__(self, settings: Settings, memory: int) -> None:
        self._settings, self._memory = settings, memory

    def open(
        self, runner: Runner, probe: State, name: str, folders: list[Path], share: float, subfolder: str = ""
    ) -> Store:
        settings, layout, disk = self._settings, runner.layout, None
        if settings.cache_disk and layout.known:
            identity = identity_of(folders, settings.quantize, runner.backend.name, probe)
            root = (settings.cache_dir or machine.cache_folder()) / subfolder
            disk = DiskCache(root, int(settings.cache_disk * share), identity, name[-200:])
        cache = PrefixCache(int(self._memory * share), disk, layout.row_bytes, needs_snapshots=layout.needs_snapshots)
        return Store(runner, cache)


def _prepare(backend: Backend, threads: int | None) -> None:
    if backend.advice:
        log.warning("running on stock MLX, which is many times slower: %s", backend.advice)
    if backend.tier:
        native().set_threads(threads or machine.cpu_count())
    if backend.name == "metal":  # as mlx-lm does, so that macOS keeps the weights resident
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))


def _check_tokenizer(settings: Settings, draft_folder: Path, target: Vocabulary) -> None:
    draft = load_vocabulary(draft_folder, draft_folder, trust_remote_code=settings.trust_remote_code)[0]
    shorter, longer = sorted((draft, target), key=len)
    # Sizes of one family may differ in their added control tokens, and in nothing else.
    plain = set(range(len(longer))) - set(longer.added.values()) - set(shorter.added.values())
    if any(draft.bytes_of(token) != target.bytes_of(token) for token in plain):
        raise StartupError(f"--draft {settings.draft} has another tokenizer; pick a small model of the same family.")


def _warm_up(runner: Runner) -> tuple[State, float]:
    """Runs a few fixed tokens. Gives their state, and the time of a one-token pass."""
    state, seconds = runner.new_state(), 0.0
    for tokens in ([1, 2], [3]):
        started, spans = time.perf_counter(), [Span(state, tokens, 1)]
        runner.wait(runner.launch(spans, runner.forward(spans)))
        seconds = time.perf_counter() - started
    return state, seconds
