"""Looks among the downloaded models for one that can draft for the served one, and loads it."""

import logging
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import StartupError
from warmlm.inference.engines.base import EngineContext
from warmlm.inference.engines.decode.parts import DRAFT_SHARE, warm_up
from warmlm.inference.engines.decode.speculative.base import IdleTime
from warmlm.inference.engines.decode.speculative.choose import longest_draft
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.found import MOST_TOKENS, FoundModel, Load
from warmlm.inference.kv.open_store import open_store
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import LocalRunner
from warmlm.inference.runners.choose import choose_runner
from warmlm.kernels.backend import WeightsKey, choose_backend
from warmlm.models.checkpoint.base import Checkpoint, files_digest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.tokenizer import check_draft_tokenizer
from warmlm.models.fit import loaded_bytes
from warmlm.models.load import load_model
from warmlm.models.quantize.rounding import quantize
from warmlm.models.store.inventory import list_models
from warmlm.models.store.resolver import open_checkpoint
from warmlm.origin import Origin
from warmlm.threads import run_in_thread

log = logging.getLogger("warmlm")

_LARGEST_SHARE = 1 / 7  # of the target's weights; a larger model's passes cost what its drafts save
_BITS = 5  # that a model of floats is rounded to
_SPARE_MEMORY_SHARE = 1 / 2  # the most that a draft model takes, of what a whole context leaves


class DraftSearch:
    def __init__(self, target: LocalRunner, context: EngineContext[GenerateRequest]) -> None:
        self._width = target.width
        self._most_bytes = target.weight_bytes * _LARGEST_SHARE
        self._context = context
        self._settings = replace(context.settings, quantize=None, trust_remote_code=False, max_seq_len=None)

    def start(self, vocabulary: Future[Vocabulary]) -> Future[Load | None]:
        searching = run_in_thread(partial(self._search, vocabulary.result()))
        searching.add_done_callback(lambda _: self._context.wake())
        return searching

    def _search(self, vocabulary: Vocabulary) -> Load | None:
        """Choose the largest model that is small enough, and has the target's tokenizer."""
        root = self._settings.cache_root
        suitable: list[tuple[str, Checkpoint]] = []
        for stored in list_models(root):
            with suppress(StartupError):
                if stored.nbytes * _BITS / 32 <= self._most_bytes:
                    checkpoint = open_checkpoint(stored.location, cache_root=root, download=False)
                    suitable += [(stored.name, checkpoint)] if self._may_suit(checkpoint, len(vocabulary)) else []
        for name, checkpoint in sorted(suitable, key=lambda each: -loaded_bytes(each[1], _BITS)):
            with suppress(StartupError):
                check_draft_tokenizer(checkpoint, vocabulary, self._settings)
                return partial(self._load, name, checkpoint)
        return None

    def _may_suit(self, checkpoint: Checkpoint, tokens: int) -> bool:
        config = checkpoint.config
        is_plain = checkpoint.kind is Kind.CHAT and "vision_config" not in config.values
        is_small = loaded_bytes(checkpoint, _BITS) <= self._most_bytes
        return is_plain and is_small and tokens <= config.text.get("vocab_size", 0)

    def _load(self, name: str, checkpoint: Checkpoint, idle: IdleTime) -> FoundModel | None:
        context, settings = self._context, self._settings
        room = idle.spare_bytes * _SPARE_MEMORY_SHARE
        if checkpoint.weight_bytes > room:
            return None
        bits = _BITS if checkpoint.config.quantized_bits is None else None
        files = files_digest([checkpoint])
        origin = Origin(name, files, files, bits, False)
        folder = settings.packed_folder
        key = WeightsKey(folder, f"{files} draft {bits}", origin, checkpoint.stamp.verify) if folder else None
        backend = replace(choose_backend(settings.device), weights_key=key)
        with checkpoint.stamp.verified():
            model = load_model(checkpoint, settings, between_steps=idle.serve_clients)
            if bits:
                quantize(model, bits)
            runner = choose_runner(model, backend, between_steps=idle.serve_clients)
        probe, _ = warm_up(runner)
        kv_bytes = runner.footprint(probe).of(MOST_TOKENS)
        if not runner.layout.known or runner.weight_bytes + 2 * kv_bytes > room:
            return None
        store = open_store(
            runner,
            probe,
            settings,
            origin=origin,
            backend=backend.name,
            arithmetic=runner.arithmetic,
            weight_bytes=context.memory.weights,
            share=DRAFT_SHARE,
            for_drafts=True,
        )
        store.fit(kv_bytes)
        context.memory.scratch += 2 * kv_bytes  # in use, and in its prefix cache
        context.settle_weights(context.memory.weights + runner.weight_bytes)
        log.info("drafting with %s, which has the same tokenizer; `--draft learned` leaves it out", name)
        return FoundModel(ModelDrafter(runner, store, self._width, longest_draft(settings)), store)
