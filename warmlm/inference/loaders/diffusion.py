"""Loads masked-diffusion models."""

from collections.abc import Mapping
from dataclasses import replace

from warmlm.errors import StartupError
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.diffusion.engine import DiffusionEngine, refuse_what_needs_order
from warmlm.inference.engines.diffusion.model import MaskedModel
from warmlm.inference.instance import ModelInstance
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import CHAT_CAPABILITIES, Loader
from warmlm.inference.request import GenerateRequest
from warmlm.models.families.bert_types import BERT_TYPES


class DiffusionLoader(Loader[GenerateRequest]):
    _mask: int
    _width: int

    def prepare(self) -> None:
        unused = ("adapter", "adapters", "draft_model", "uses_mtp", "block_size", "kv_bits", "workers")
        self.settings.refuse("a masked-diffusion model", *unused)
        config = self.checkpoint.config
        tokenizer = self.prompter.vocabulary.tokenizer
        mask = config.values.get("mask_token_id", tokenizer.mask_token_id)
        if mask is None:
            raise StartupError(f"{self.settings.model} does not say which token is its mask.")
        self._mask = mask
        if config.model_type in BERT_TYPES:
            self.prompter.frame = ([tokenizer.cls_token_id], [tokenizer.sep_token_id])

    def build_engine(self, context: EngineContext[GenerateRequest]) -> Engine:
        model = MaskedModel(context.load_model(self.checkpoint), self.backend)
        context.settle_weights(model.weight_bytes)
        self._plan_context(model.footprint, context.memory)
        self._width = model.width
        return DiffusionEngine(model, self.prompter, self._mask, context)

    def describe(self, instance: ModelInstance[GenerateRequest]) -> LoadedModel:
        self.prompter.log_formats(self.settings.model_name)
        served = self._served(instance, (*CHAT_CAPABILITIES, "diffusion"), self._width)
        return replace(served, mode="diffusion", refuse=refuse_what_needs_order)

    def _fallback_sampling(self) -> Mapping[str, float]:
        return {"temperature": 0.0}  # LLaDA's files state no temperature, and it is made to be run at 0.
