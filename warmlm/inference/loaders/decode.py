"""Loads autoregressive models: in this process, or sharded over several machines."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx import nn

from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import StartupError
from warmlm.inference.distributed.root import TensorParallelEngine
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.decode.engine import DecodeEngine
from warmlm.inference.engines.decode.parts import DRAFT_SHARE, DecodeParts, longest_draft, lookup_drafter, warm_up
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.combined import LookupFirst
from warmlm.inference.engines.decode.speculative.dflash import DFlashDrafter, TargetWithDFlash
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.lookup import LookupDrafter
from warmlm.inference.engines.decode.speculative.mtp import MTPDrafter, TargetWithHiddenStates
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.open_store import open_store
from warmlm.inference.kv.store import KVStore
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import LocalRunner
from warmlm.inference.runners.choose import choose_runner
from warmlm.inference.spec import ModelSpec
from warmlm.kernels.backend import WeightsKey
from warmlm.models.adapters import add_adapters, apply_adapter
from warmlm.models.checkpoint.base import Checkpoint, Fingerprinted, files_digest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.tokenizer import check_draft_tokenizer
from warmlm.models.load import is_calibrated
from warmlm.models.lora import read_adapter
from warmlm.models.mtp import load_mtp_head
from warmlm.models.shard import check_rank_count
from warmlm.models.store.resolver import open_checkpoint
from warmlm.models.vision.language import accept_images
from warmlm.models.weights import bytes_of
from warmlm.origin import Origin
from warmlm.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.images import ImageEncoding
    from warmlm.models.vision.processor import Processor

log = logging.getLogger("warmlm")

_Context = EngineContext[GenerateRequest]

_QUICK_WEIGHTS_BYTES = 2**30  # these load while the tokenizer does
_IMAGE_BYTES = 384 * 2**20  # for decoding and encoding one image, and for the cached embeddings
# The default model is small, and needs its model card's cooler values.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_DEFAULT_MODEL_SAMPLING = {"temperature": 0.2, "top_p": 0.9}


class DecodeLoader(Loader[GenerateRequest]):
    subject = "a chat model"

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        draft, root = spec.settings.draft_model, spec.settings.cache_root
        self._draft = open_checkpoint(draft, cache_root=root, download=False) if draft else None
        self._weight_bytes = 0
        super().__init__(spec, checkpoint)
        self._processor = None if self.info.why_no_images else self._load_processor()

    def load(self, context: _Context) -> tuple[LoadedModel, Engine]:
        if self.checkpoint.weight_bytes > _QUICK_WEIGHTS_BYTES:
            self._wait_for_prompter(context)  # so that a bad tokenizer or template is reported before a long wait
        with ExitStack() as on_failure:
            parts = self._load_parts(context)
            on_failure.callback(parts.close)
            prompter = self._wait_for_prompter(context)
            context.memory.scratch = _IMAGE_BYTES if self._processor else 0
            context.settle_weights(self._weight_bytes)
            self._fit_context(prompter, parts.footprint, context)
            on_failure.pop_all()
        return self._describe(parts, prompter, context), DecodeEngine(parts, context, prompter)

    def _load_parts(self, context: _Context) -> DecodeParts:
        """Load the weights into runners, and open their prefix caches."""
        settings = self.settings
        model = context.load_model(self.checkpoint)
        sources: list[Fingerprinted] = [self.checkpoint]  # all the files that shape the KV
        adapters = self._add_adapters(model, sources)
        images = self._add_vision(model)
        target = self._with_taps(model, sources, context)
        overrides = {**settings.model_config, "mtp": True} if settings.uses_mtp else settings.model_config
        origin = self._origin(self.info.name, self.checkpoint, files_digest(sources, overrides), model)
        runner = self._runner_for(target, origin, context, adapters, settings.kv_bits)
        draft = self._load_draft_model(model, origin, context)

        store, footprint, step_seconds = self._open_store(runner, origin, 1 - DRAFT_SHARE if draft else 1)
        drafter = lookup_drafter(settings, runner.layout)
        draft_store = None
        if draft:
            draft_store, draft_footprint, _ = self._open_store(*draft, DRAFT_SHARE, for_drafts=True)
            drafter = self._model_drafter(draft[0], draft_store, runner.width)
            footprint += draft_footprint
        elif isinstance(target, TargetWithDFlash):
            drafter = DFlashDrafter(target, runner, settings.block_size)
        on_gpu = self.backend.on_gpu
        return DecodeParts(runner, store, drafter, footprint, step_seconds, on_gpu, draft_store, images, adapters)

    def _add_adapters(self, model: nn.Module, sources: list[Fingerprinted]) -> tuple[str, ...]:
        """Put the LoRA adapters into the model. Return the digests of those that a request may name."""
        settings = self.settings
        if settings.adapter and settings.adapters:
            raise StartupError("an --adapter without a name is for every request; give it a name, as the others have.")
        if settings.adapter:
            adapter = read_adapter(settings.adapter)
            apply_adapter(model, adapter)
            sources.append(adapter)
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
        encoder = VisionEncoder(self._processor, self.backend)
        self._weight_bytes += encoder.weight_bytes
        return ImageEncoding(encoder)

    def _with_taps(self, model: nn.Module, sources: list[Fingerprinted], context: _Context) -> nn.Module:
        """Wrap the model for a drafter that reads its hidden states."""
        if self.settings.uses_mtp:
            return TargetWithHiddenStates(model)
        if self._draft and self._draft.kind is Kind.DRAFTER:
            sources.append(self._draft)
            return TargetWithDFlash(model, context.load_model(self._draft))
        return model

    def _load_draft_model(
        self, model: nn.Module, target: Origin, context: _Context
    ) -> tuple[LocalRunner, Origin] | None:
        """Return the runner of a draft model or an MTP head, if there is one."""
        if self.settings.uses_mtp:
            draft = load_mtp_head(self.checkpoint, model, self.settings.quantize)
            context.claim_weights(bytes_of(draft), None)
            origin = replace(target, name=self.settings.draft, files=f"{target.files} head")
        elif self._draft and self._draft.kind is not Kind.DRAFTER:
            draft = context.load_model(self._draft)
            origin = self._origin(self.settings.draft, self._draft, files_digest([self._draft]), draft)
        else:
            return None
        return self._runner_for(draft, origin, context), origin

    def _model_drafter(self, runner: LocalRunner, store: KVStore, target_width: int) -> Drafter:
        longest = longest_draft(self.settings)
        if self.settings.uses_mtp:
            return LookupFirst(LookupDrafter(longest), MTPDrafter(runner, store, target_width, longest))
        return ModelDrafter(runner, store, target_width, longest)

    def _origin(self, name: str, checkpoint: Checkpoint, files: str, model: nn.Module) -> Origin:
        return Origin(name, files_digest([checkpoint]), files, self.settings.quantize, is_calibrated(model))

    def _runner_for(
        self,
        model: nn.Module,
        origin: Origin,
        context: _Context,
        adapters: tuple[str, ...] = (),
        kv_bits: int | None = None,
    ) -> LocalRunner:
        """Read a model's weights, which a CPU packs and keeps on disk."""
        digest = f"{origin.files} {adapters} {origin.quantize} {origin.calibrated}"
        key = WeightsKey(self.settings.cache_root / "packed", digest, origin, self.checkpoint.stamp.verify)
        backend = replace(self.backend, weights_key=key)
        runner = choose_runner(model, backend, kv_bits=kv_bits, between_steps=context.between_steps)
        self._weight_bytes += runner.weight_bytes
        if runner.layout.known:
            return runner
        if self._draft or self.settings.uses_mtp:
            message = "drafting needs a kind of KV cache that can be undone, and these models lack it; drop --draft."
            raise StartupError(message)
        log.warning("warmlm does not know this model's kind of KV cache, so it runs without prefix caching or drafts")
        return runner

    def _open_store(
        self, runner: LocalRunner, origin: Origin, share: float, *, for_drafts: bool = False
    ) -> tuple[KVStore, Footprint, float]:
        """Warm a runner up. Return its prefix cache, the memory that a sequence takes, and the time of a step."""
        probe, step_seconds = warm_up(runner)
        store = open_store(
            runner,
            probe,
            self.settings,
            origin=origin,
            backend=self.backend.name,
            arithmetic=runner.arithmetic,
            weight_bytes=self._weight_bytes,
            share=share,
            for_drafts=for_drafts,
        )
        return store, runner.footprint(probe), step_seconds

    def _describe(self, parts: DecodeParts, prompter: Prompter, context: _Context) -> LoadedModel:
        info = self._info(prompter.maximum + 1, parts.drafter.label, parts.runner.kind)
        return replace(self._loaded(context, info, parts.runner.width), images=self._processor)

    def _read_prompter(self) -> Prompter:
        prompter = super()._read_prompter()
        if self._draft and self._draft.kind is not Kind.DRAFTER:
            check_draft_tokenizer(self._draft, prompter.vocabulary, self.settings)
        return prompter

    def _fallback_sampling(self) -> Mapping[str, float]:
        is_default_model = self.settings.model.partition(":")[0] == DEFAULT_MODEL
        return _DEFAULT_MODEL_SAMPLING if is_default_model else _USUAL_SAMPLING

    def _load_processor(self) -> "Processor":
        from warmlm.models.vision.processor import Processor

        return Processor(self.checkpoint.path, self.settings.memory_limit)


class TensorParallelLoader(DecodeLoader):
    """The weights and the KV cache are in the ranks' processes, and only the scheduler is in this one."""

    subject = "a model that --workers share"
    refused = ("adapter", "adapters", "draft_model", "uses_mtp")

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        super().__init__(spec, checkpoint)
        if self.settings.cache_disk not in (0, Settings.cache_disk):
            raise StartupError("a model that --workers share has its cache in memory only; drop --cache-disk.")
        check_rank_count(checkpoint, self.settings, 1 + len(self.settings.workers))

    def load(self, context: _Context) -> tuple[LoadedModel, Engine]:
        prompter = self._wait_for_prompter(context)

        def build_engine(parts: DecodeParts, own_context: _Context) -> DecodeEngine:
            self._fit_context(prompter, parts.footprint, own_context)
            return DecodeEngine(parts, own_context, prompter)

        engine = TensorParallelEngine(self.checkpoint, context, build_engine)
        return self._describe(engine.parts, prompter, context), engine
