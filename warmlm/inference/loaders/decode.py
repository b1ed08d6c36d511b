"""Loads autoregressive models: in this process, or sharded over several machines."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from warmlm.errors import StartupError
from warmlm.inference.distributed.root import TensorParallelEngine
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.decode.engine import DecodeEngine
from warmlm.inference.engines.decode.parts import DecodeParts, PartsLoader
from warmlm.inference.instance import ModelInstance
from warmlm.inference.listing import open_draft
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import CHAT_CAPABILITIES, Loader
from warmlm.inference.request import GenerateRequest
from warmlm.kernels.backend import Backend
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.tokenizer import check_draft_tokenizer
from warmlm.models.shard import check_rank_count
from warmlm.models.vision.support import why_no_images
from warmlm.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from warmlm.models.vision.processor import Processor

_QUICK_WEIGHTS_BYTES = 2**30  # these load while the tokenizer does
# The default model is small, and needs its model card's cooler values.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_DEFAULT_MODEL_SAMPLING = {"temperature": 0.2, "top_p": 0.9}


@dataclass(frozen=True)
class _Facts:
    """What only a load can tell."""

    width: int
    runner: str
    drafter: str


class DecodeLoader(Loader[GenerateRequest]):
    def __init__(self, settings: Settings, checkpoint: Checkpoint, backend: Backend) -> None:
        super().__init__(settings, checkpoint, backend)
        self._draft = open_draft(settings)
        self._why_no_images = why_no_images(settings, checkpoint.path)
        if not self._why_no_images and self._draft and self._draft.kind is Kind.DRAFTER:
            self._why_no_images = "a model with a DFlash drafter reads only text; drop --draft"
        self._processor = None if self._why_no_images else self._load_processor()
        self._tokenizer_checked: Future[None] = Future()
        self._facts: _Facts | None = None

    def prepare(self) -> None:
        # A bad tokenizer or template is reported before a long wait.
        if self.checkpoint.weight_bytes > _QUICK_WEIGHTS_BYTES:
            self.prepare_meanwhile()

    def prepare_meanwhile(self) -> None:
        if self._tokenizer_checked.done():
            return
        try:
            vocabulary = self.prompter.vocabulary
            if self._draft and self._draft.kind is not Kind.DRAFTER:
                check_draft_tokenizer(self._draft, vocabulary, self.settings)
        except Exception as error:
            self._tokenizer_checked.set_exception(error)
            raise
        self._tokenizer_checked.set_result(None)

    def build_engine(self, context: EngineContext[GenerateRequest]) -> Engine:
        parts = PartsLoader(self.checkpoint, self._draft, self._processor, self.backend, context).load()
        try:
            while not wait([self._tokenizer_checked], timeout=0.01).done:
                context.between_steps()
            self._tokenizer_checked.result()
            return self._engine_of(parts, context)
        except BaseException:
            parts.close()
            raise

    def describe(self, instance: ModelInstance[GenerateRequest]) -> LoadedModel:
        assert self._facts
        self.prompter.log_formats(self.settings.model_name)
        capabilities = (*CHAT_CAPABILITIES, "structured_output", *(["vision"] if self._processor else []))
        served = self._served(instance, capabilities, self._facts.width)
        return replace(
            served,
            runner=self._facts.runner,
            mode=self._facts.drafter,
            images=self._processor,
            why_no_images=self._why_no_images or "",
        )

    def _engine_of(self, parts: DecodeParts, context: EngineContext[GenerateRequest]) -> DecodeEngine:
        self._plan_context(parts.footprint, context.memory)
        self._facts = _Facts(parts.runner.width, parts.runner.kind, parts.drafter.label)
        return DecodeEngine(parts, context, self.prompter)

    def _fallback_sampling(self) -> Mapping[str, float]:
        is_default_model = self.settings.model.partition(":")[0] == DEFAULT_MODEL
        return _DEFAULT_MODEL_SAMPLING if is_default_model else _USUAL_SAMPLING

    def _load_processor(self) -> "Processor":
        from warmlm.models.vision.processor import Processor

        return Processor(self.checkpoint.path, self.settings.memory_limit)


class TensorParallelLoader(DecodeLoader):
    """The weights and the KV cache are in the ranks' processes, and only the scheduler is in this one."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, backend: Backend) -> None:
        settings.refuse("a model that --workers share", "adapter", "adapters", "draft_model", "uses_mtp")
        if settings.cache_disk not in (0, Settings.cache_disk):
            raise StartupError("a model that --workers share has its cache in memory only; drop --cache-disk.")
        super().__init__(settings, checkpoint, backend)
        check_rank_count(checkpoint, settings, 1 + len(settings.workers))

    def prepare(self) -> None:
        self.prepare_meanwhile()

    def build_engine(self, context: EngineContext[GenerateRequest]) -> Engine:
        return TensorParallelEngine(self.checkpoint, context, self._engine_of)
