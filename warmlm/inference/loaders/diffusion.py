"""Loads masked-diffusion models."""

from collections.abc import Mapping
from dataclasses import replace

from warmlm.errors import StartupError
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.diffusion.engine import DiffusionEngine, refuse_what_needs_order
from warmlm.inference.engines.diffusion.model import MaskedModel
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.request import GenerateRequest
from warmlm.models.families.bert_types import BERT_TYPES


class DiffusionLoader(Loader[GenerateRequest]):
    subject = "a masked-diffusion model"
    refused = ("adapter", "adapters", "draft_model", "uses_mtp", "block_size", "kv_bits", "workers")

    def load(self, context: EngineContext[GenerateRequest]) -> tuple[LoadedModel, Engine]:
        prompter = self._wait_for_prompter(context)
        config = self.checkpoint.config
        tokenizer = prompter.vocabulary.tokenizer
        mask = config.values.get("mask_token_id", tokenizer.mask_token_id)
        if mask is None:
            raise StartupError(f"{self.settings.model} does not say which token is its mask.")
        if config.model_type in BERT_TYPES:
            if tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
                raise StartupError(f"{self.settings.model} does not say which tokens go around a text.")
            prompter.frame = ([tokenizer.cls_token_id], [tokenizer.sep_token_id])

        model = MaskedModel(context.load_model(self.checkpoint), self.backend)
        context.settle_weights(model.weight_bytes)
        self._fit_context(prompter, model.footprint, context)
        loaded = self._loaded(context, self._info(prompter.maximum + 1, "diffusion"), model.width)
        return replace(loaded, refuse=refuse_what_needs_order), DiffusionEngine(model, prompter, mask, context)

    def _fallback_sampling(self) -> Mapping[str, float]:
        return {"temperature": 0.0}  # LLaDA's files state no temperature, and it is made to be run at 0.
