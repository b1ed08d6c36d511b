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
from warmlm.inference.engines.decode.parts import DRAFT_SHARE, DecodeParts, warm_up
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.open_store import open_store
from warmlm.inference.kv.store import KVStore
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.loaders.drafter import DrafterLoader
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import LocalRunner
from warmlm.inference.runners.choose import choose_runner
from warmlm.inference.spec import ModelSpec
from warmlm.kernels.backend import WeightsKey
from warmlm.kernels.experts.streaming import Streaming, expert_bytes
from warmlm.models.adapters import add_adapters, apply_adapter
from warmlm.models.checkpoint.base import Checkpoint, Fingerprinted, files_digest
from warmlm.models.fit import experts_per_token, readable_size
from warmlm.models.load import is_calibrated
from warmlm.models.lora import read_adapter
from warmlm.models.shard import check_rank_count
from warmlm.models.vision.language import accept_images
from warmlm.origin import Origin
from warmlm.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.images import ImageEncoding
    from warmlm.models.vision.processor import Processor

log = logging.getLogger("warmlm")

_Context = EngineContext[GenerateRequest]

_IMAGE_BYTES = 384 * 2**20  # for decoding and encoding one image, and for the cached embeddings
# The default model is small, and needs its model card's cooler values.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_DEFAULT_MODEL_SAMPLING = {"temperature": 0.2, "top_p": 0.9}


class DecodeLoader(Loader[GenerateRequest]):
    subject = "a chat model"

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        self._drafting = DrafterLoader(checkpoint, spec.settings_for(checkpoint))
        self._weight_bytes = 0
        self._kept_for_experts = 0  # of the memory that the prefix cache takes its share of
        super().__init__(spec, checkpoint)
        self._processor = None if self.info.why_no_images else self._load_processor()

    def load(self, context: _Context) -> tuple[LoadedModel, Engine]:
        with ExitStack() as on_failure:
            parts = self._load_parts(self._watching_tokenizer(context))
            on_failure.callback(parts.close)
            prompter = self._wait_for_prompter(context)
            experts = context.memory.experts
            context.memory.scratch = (_IMAGE_BYTES if self._processor else 0) + (experts.fixed_bytes if experts else 0)
            context.memory.scratch += parts.drafter.nbytes
            context.settle_weights(self._weight_bytes)
            self._fit_context(prompter, parts.footprint, context)
            on_failure.pop_all()
        if experts:
            _log_streaming(self.info.name, experts)
        return self._describe(parts, prompter, context), DecodeEngine(parts, context, prompter)

    def _load_parts(self, context: _Context) -> DecodeParts:
        """Load the weights into runners, and open their prefix caches."""
        settings = self.settings
        model, streams = context.load_streamable_model(self.checkpoint, lambda: self._wait_for_prompter(context))
        sources: list[Fingerprinted] = [self.checkpoint]  # all the files that shape the KV
        adapters = self._add_adapters(model, sources)
        images = self._add_vision(model)
        target = self._drafting.with_taps(model, sources, context)
        files = files_digest(sources, {**settings.model_config, **self._drafting.overrides})
        origin = Origin(self.info.name, files_digest([self.checkpoint]), files, settings.quantize, is_calibrated(model))
        streaming = self._streaming_for(model, context) if streams else None
        runner = self._runner_for(target, origin, context, adapters, settings.kv_bits, streaming)
        context.memory.experts = streaming
        draft = self._drafting.load_draft_model(model, origin, context)
        draft_runner = self._runner_for(*draft, context) if draft else None

        store, footprint, step_seconds = self._open_store(runner, origin, 1 - DRAFT_SHARE if draft else 1)
        draft_store = None
        if draft and draft_runner:
            draft_store, draft_footprint, _ = self._open_store(draft_runner, draft[1], DRAFT_SHARE, for_drafts=True)
            footprint += draft_footprint
        draft_parts = (draft_runner, draft_store) if draft_runner and draft_store else None
        drafter = self._drafting.drafter(runner, store, draft_parts, context)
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

    def _streaming_for(self, model: nn.Module, context: _Context) -> Streaming:
        room = context.budget.greatest_pool(context.memory) + expert_bytes(model)[1]  # one block is claimed already
        self._kept_for_experts = room // 2
        return Streaming(model, experts_per_token(self.checkpoint.config), room, context.let_others_run)

    def _runner_for(
        self,
        model: nn.Module,
        origin: Origin,
        context: _Context,
        adapters: tuple[str, ...] = (),
        kv_bits: int | None = None,
        streaming: Streaming | None = None,
    ) -> LocalRunner:
        """Read a model's weights, which a CPU packs and keeps on disk."""
        digest = f"{origin.files} {adapters} {origin.quantize} {origin.calibrated}"
        folder = self.settings.packed_folder
        key = WeightsKey(folder, digest, origin, self.checkpoint.stamp.verify) if folder else None
        backend = replace(self.backend, weights_key=key)
        runner = choose_runner(
            model, backend, kv_bits=kv_bits, between_steps=context.between_steps, streaming=streaming
        )
        self._weight_bytes += runner.weight_bytes
        self._drafting.check_runner(runner)
        if not runner.layout.known:
            log.warning("this model's kind of KV cache is unknown, so it runs without prefix caching or drafts")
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
            weight_bytes=self._weight_bytes + self._kept_for_experts,
            share=share,
            for_drafts=for_drafts,
        )
        return store, runner.footprint(probe), step_seconds

    def _describe(self, parts: DecodeParts, prompter: Prompter, context: _Context) -> LoadedModel:
        info = self._info(prompter.maximum + 1, parts.drafter.label, parts.runner.kind)
        return replace(self._loaded(context, info, parts.runner.width), images=self._processor)

    def _read_prompter(self) -> Prompter:
        prompter = super()._read_prompter()
        self._drafting.check_tokenizer(prompter.vocabulary)
        return prompter

    def _fallback_sampling(self) -> Mapping[str, float]:
        is_default_model = self.settings.model.partition(":")[0] == DEFAULT_MODEL
        return _DEFAULT_MODEL_SAMPLING if is_default_model else _USUAL_SAMPLING

    def _load_processor(self) -> "Processor":
        from warmlm.models.vision.processor import Processor

        return Processor(self.checkpoint.path, self.settings.memory_limit, self.settings.cache_root)


def _log_streaming(name: str, streaming: Streaming) -> None:
    report = streaming.report()
    log.warning(
        "%s has %s of experts and memory for %s of them, so the others are read from disk as they are chosen; at the "
        "%s a second that this disk gave, expect about %.1f tokens a second, or more if some experts are favourites",
        name,
        *map(readable_size, (report.total_bytes, report.memory_bytes, report.disk_bytes_per_second)),
        report.tokens_per_second,
    )
    if streaming.is_packed_on_reading:
        log.warning("with no packed copy, each expert is packed whenever it is read; a copy on disk is quicker")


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
