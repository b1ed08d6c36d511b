"""Chooses a model's drafter, and loads what that needs."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from mlx import nn

from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import StartupError
from warmlm.inference.engines.base import EngineContext
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.choose import choose_drafter, longest_draft
from warmlm.inference.engines.decode.speculative.dflash import DFlashDrafter, TargetWithDFlash
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.mtp import MTPDrafter, TargetWithHiddenStates
from warmlm.inference.kv.store import KVStore
from warmlm.inference.loaders.found_draft import DraftSearch
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import LocalRunner
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import Checkpoint, Fingerprinted, files_digest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.tokenizer import check_draft_tokenizer
from warmlm.models.load import is_calibrated
from warmlm.models.mtp import load_mtp_head
from warmlm.models.store.resolver import open_checkpoint
from warmlm.models.weights import bytes_of
from warmlm.origin import Origin
from warmlm.settings import Settings

_Context = EngineContext[GenerateRequest]


class DrafterLoader:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._vocabulary: Future[Vocabulary] = Future()  # the target's, which is read on another thread
        name = settings.draft_model
        self._draft = open_checkpoint(name, cache_root=settings.cache_root, download=False) if name else None

    @property
    def overrides(self) -> JsonObject:
        """What the drafter changes in the target's KV, for its fingerprint."""
        return {"mtp": True} if self._settings.uses_mtp else {}

    def check_tokenizer(self, vocabulary: Vocabulary) -> None:
        self._vocabulary.set_result(vocabulary)
        if self._draft and self._draft.kind is not Kind.DRAFTER:
            check_draft_tokenizer(self._draft, vocabulary, self._settings)

    def check_runner(self, runner: LocalRunner) -> None:
        if not runner.layout.known and (self._draft or self._settings.uses_mtp):
            message = "drafting needs a kind of KV cache that can be undone, and these models lack it; drop --draft."
            raise StartupError(message)

    def with_taps(self, model: nn.Module, sources: list[Fingerprinted], context: _Context) -> nn.Module:
        """Wrap the model for a drafter that reads its hidden states."""
        if self._settings.uses_mtp:
            return TargetWithHiddenStates(model)
        if self._draft and self._draft.kind is Kind.DRAFTER:
            sources.append(self._draft)
            return TargetWithDFlash(model, context.load_model(self._draft))
        return model

    def load_draft_model(self, model: nn.Module, target: Origin, context: _Context) -> tuple[nn.Module, Origin] | None:
        """Return a draft model or an MTP head, if there is one."""
        settings = self._settings
        if settings.uses_mtp:
            head = load_mtp_head(self._checkpoint, model, settings.quantize)
            context.claim_weights(bytes_of(head), None)
            return head, replace(target, name=settings.draft, files=f"{target.files} head")
        if not self._draft or self._draft.kind is Kind.DRAFTER:
            return None
        draft = context.load_model(self._draft)
        files = files_digest([self._draft])
        return draft, Origin(settings.draft, files, files, settings.quantize, is_calibrated(draft))

    def drafter(
        self, runner: LocalRunner, store: KVStore, draft: tuple[LocalRunner, KVStore] | None, context: _Context
    ) -> Drafter:
        """Return the drafter for the target's runner and prefix cache. `draft` has those of the draft model."""
        settings = self._settings
        named: Drafter | None = None
        if draft:
            kind = MTPDrafter if settings.uses_mtp else ModelDrafter
            named = kind(*draft, runner.width, longest_draft(settings))
        elif isinstance(runner.model, TargetWithDFlash):
            named = DFlashDrafter(runner.model, runner, settings.block_size)
        # Experts on disk have a better use for any memory, and each drafted token would read more of them.
        room = 0 if context.memory.experts else context.budget.greatest_pool(context.memory)
        search = partial(DraftSearch(runner, context).start, self._vocabulary)
        return choose_drafter(settings, runner, store, runner.weight_bytes, room, named, search)
