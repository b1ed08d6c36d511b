"""Loads what a decode engine is made of: the runner, the prefix cache, the drafter and the vision encoder."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mlx import nn

from warmlm.errors import StartupError
from warmlm.inference.engines.base import EngineContext
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.combined import LookupFirst
from warmlm.inference.engines.decode.speculative.dflash import DFlashDrafter, TargetWithDFlash
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.lookup import LookupDrafter
from warmlm.inference.engines.decode.speculative.mtp import MTPDrafter, TargetWithHiddenStates
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.open_store import open_store
from warmlm.inference.kv.state import Layout, SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import LocalRunner, Runner, Span
from warmlm.inference.runners.choose import choose_runner
from warmlm.kernels.backend import Backend, WeightsKey
from warmlm.models.adapters import add_adapters, apply_adapter
from warmlm.models.checkpoint.base import Checkpoint, Fingerprinted, files_digest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.lora import read_adapter
from warmlm.models.mtp import load_mtp_head
from warmlm.models.vision.language import accept_images
from warmlm.models.weights import bytes_of
from warmlm.origin import Origin
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.images import ImageEncoding
    from warmlm.models.vision.processor import Processor

log = logging.getLogger("warmlm")

_DRAFT_SHARE = 1 / 8  # of the cache's budgets, for a draft model's KV
_IMAGE_BYTES = 384 * 2**20  # for decoding and encoding one image, and for the cached embeddings


@dataclass(frozen=True)
class DecodeParts:
    runner: Runner
    store: KVStore
    drafter: Drafter
    footprint: Footprint  # of one sequence, in the target and the draft model together
    step_seconds: float  # of a pass over one token
    on_gpu: bool = False
    images: "ImageEncoding | None" = None
    adapters: tuple[str, ...] = ()  # a digest of each adapter that a request may name

    def close(self) -> None:
        self.store.close().result()
        self.drafter.close()
        if self.images:
            self.images.close()


class PartsLoader:
    """Loads the parts once. `draft` is a draft model or DFlash, and with a `processor` the model reads images."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        draft: Checkpoint | None,
        processor: "Processor | None",
        backend: Backend,
        context: EngineContext[GenerateRequest],
    ) -> None:
        self._checkpoint = checkpoint
        self._draft = draft
        self._processor = processor
        self._backend = backend
        self._context = context
        self._settings = context.settings
        self._sources: list[Fingerprinted] = [checkpoint]  # all the files that shape the target's KV
        self._weight_bytes = 0

    def load(self) -> DecodeParts:
        settings = self._settings
        model = self._context.load_model(self._checkpoint)
        adapters = self._add_adapters(model)
        images = self._add_vision(model)
        target = self._with_taps(model)
        overrides = {**settings.model_config, "mtp": True} if settings.uses_mtp else settings.model_config
        files = files_digest(self._sources, overrides)
        runner = self._runner_for(target, f"{files} {adapters}", settings.kv_bits)
        draft = self._load_draft_model(model, files)

        probe, step_seconds = warm_up(runner)
        footprint = runner.footprint(probe)
        store = self._open_store(runner, probe, files, 1 - _DRAFT_SHARE if draft else 1)
        drafter = lookup_drafter(settings, runner.layout)
        if draft:
            drafter, draft_footprint = self._model_drafter(*draft, runner.width)
            footprint += draft_footprint
        elif isinstance(target, TargetWithDFlash):
            drafter = DFlashDrafter(target, runner, settings.block_size)
        self._settle_memory(drafter)
        return DecodeParts(runner, store, drafter, footprint, step_seconds, self._backend.on_gpu, images, adapters)

    def _with_taps(self, model: nn.Module) -> nn.Module:
        """Wrap the model for a drafter that reads its hidden states."""
        if self._settings.uses_mtp:
            return TargetWithHiddenStates(model)
        if self._draft and self._draft.kind is Kind.DRAFTER:
            self._sources.append(self._draft)
            return TargetWithDFlash(model, self._context.load_model(self._draft))
        return model

    def _load_draft_model(self, model: nn.Module, target_files: str) -> tuple[LocalRunner, str] | None:
        """Return the runner of a draft model or an MTP head, if there is one, and the digest of its files."""
        if self._settings.uses_mtp:
            draft = load_mtp_head(self._checkpoint, model, self._settings.quantize)
            self._context.claim_weights(bytes_of(draft), None)
            files = f"{target_files} head"
        elif self._draft and self._draft.kind is not Kind.DRAFTER:
            draft = self._context.load_model(self._draft)
            files = files_digest([self._draft])
        else:
            return None
        return self._runner_for(draft, files), files

    def _model_drafter(self, runner: LocalRunner, files: str, target_width: int) -> tuple[Drafter, Footprint]:
        """Return the drafter, and the memory that it takes for a sequence."""
        probe, _ = warm_up(runner)
        footprint = runner.footprint(probe)
        store = self._open_store(runner, probe, files, _DRAFT_SHARE, for_drafts=True)
        longest = _longest_draft(self._settings)
        if self._settings.uses_mtp:
            return LookupFirst(LookupDrafter(longest), MTPDrafter(runner, store, target_width, longest)), footprint
        return ModelDrafter(runner, store, target_width, longest), footprint

    def _add_adapters(self, model: nn.Module) -> tuple[str, ...]:
        """Put the LoRA adapters into the model. Return the digests of those that a request may name."""
        settings = self._settings
        if settings.adapter and settings.adapters:
            raise StartupError("an --adapter without a name is for every request; give it a name, as the others have.")
        if settings.adapter:
            adapter = read_adapter(settings.adapter)
            apply_adapter(model, adapter)
            self._sources.append(adapter)
        named = [read_adapter(path) for _, path in settings.adapters]
        if named:
            add_adapters(model, named)
        return tuple(files_digest([adapter]) for adapter in named)

    def _add_vision(self, model: nn.Module) -> "ImageEncoding | None":
        """Load the vision encoder, and make the language model take its embeddings."""
        if not self._processor:
            return None
        from warmlm.inference.engines.decode.images import ImageEncoding
        from warmlm.inference.runners.vision import VisionEncoder

        accept_images(model, self._processor.family.image_inputs())
        encoder = VisionEncoder(self._processor, self._backend)
        self._weight_bytes += encoder.weight_bytes
        return ImageEncoding(encoder)

    def _runner_for(self, model: nn.Module, files: str, kv_bits: int | None = None) -> LocalRunner:
        """Read a model's weights. `files` is a digest of all that they come from."""
        key = WeightsKey(self._settings.cache_root / "packed", f"{files} {self._settings.quantize}")
        backend = replace(self._backend, weights_key=key)
        runner = choose_runner(model, backend, kv_bits=kv_bits, between_steps=self._context.between_steps)
        self._weight_bytes += runner.weight_bytes
        if runner.layout.known:
            return runner
        if self._draft or self._settings.uses_mtp:
            message = "drafting needs a kind of KV cache that can be undone, and these models lack it; drop --draft."
            raise StartupError(message)
        log.warning("warmlm does not know this model's kind of KV cache, so it runs without prefix caching or drafts")
        return runner

    def _open_store(
        self, runner: LocalRunner, probe: SequenceCache, files: str, share: float, *, for_drafts: bool = False
    ) -> KVStore:
        """Open a prefix cache with a share of the budgets in memory and on disk."""
        source = self._draft if for_drafts and self._draft else self._checkpoint
        name = self._settings.draft if for_drafts else self._settings.model_name
        origin = Origin(name, files_digest([source]), files, self._settings.quantize)
        return open_store(
            runner,
            probe,
            self._settings,
            origin=origin,
            backend=self._backend.name,
            arithmetic=runner.arithmetic,
            weight_bytes=self._weight_bytes,
            share=share,
            for_drafts=for_drafts,
        )

    def _settle_memory(self, drafter: Drafter) -> None:
        memory = self._context.memory
        memory.scratch = _IMAGE_BYTES if self._processor else 0
        self._context.settle_weights(self._weight_bytes)
        memory.scratch += drafter.fit_cache(max(0, int(memory.pool * _DRAFT_SHARE)))


def lookup_drafter(settings: Settings, layout: Layout) -> Drafter:
    """Return prompt lookup if it is wanted and possible, and otherwise a drafter that drafts nothing."""
    return LookupDrafter(_longest_draft(settings)) if settings.draft == "lookup" and layout.known else Drafter()


def _longest_draft(settings: Settings) -> int | None:
    return settings.block_size - 1 if settings.block_size else None  # a block begins with a token that is known


def warm_up(
    runner: Runner, forward: Callable[[list[Span]], Sequence[object]] | None = None
) -> tuple[SequenceCache, float]:
    """Run a few fixed tokens, by `forward` if it is given. Return their KV, and the time of a one-token pass."""
    state = runner.new_state()
    seconds = 0.0
    for tokens in ([1, 2], [3]):
        spans = [Span(state, tokens, 1)]
        started = time.perf_counter()
        if forward:
            forward(spans)
        else:
            runner.wait(runner.launch(spans, runner.run(spans)))
        seconds = time.perf_counter() - started
    return state, seconds
