"""Sets up an outside engine. Only the tokenizer and the template are loaded here."""

from dataclasses import replace

from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.outside import OutsideEngine, refuse_beyond_greedy
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.settings import PENALTIES

_FOR_OUR_ENGINE = ("adapter", "adapters", "quantize", "draft_model", "uses_mtp", "temperature", "kv_bits", "workers")


class OutsideLoader(Loader[GenerateRequest]):
    subject = "an outside engine, which --sock names"
    refused = (*_FOR_OUR_ENGINE, *PENALTIES, "idle_unload", "embedding_model", "rerank_model")

    def load(self, context: EngineContext[GenerateRequest]) -> tuple[LoadedModel, Engine]:
        assert self.settings.sock
        prompter = self._wait_for_prompter(context)
        loaded = self._loaded(context, replace(self.info, mode="socket"))
        loaded = replace(loaded, outside=True, defaults=Sampling(temperature=0), refuse=refuse_beyond_greedy)
        return loaded, OutsideEngine(self.settings.sock, prompter, context)
