"""Sets up an outside engine. Only the tokenizer and the template are loaded here."""

from dataclasses import replace

from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.outside import OutsideEngine, refuse_beyond_greedy
from warmlm.inference.instance import ModelInstance
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import CHAT_CAPABILITIES, Loader
from warmlm.inference.request import GenerateRequest, Sampling


class OutsideLoader(Loader[GenerateRequest]):
    def prepare(self) -> None:
        unused = ("adapter", "adapters", "quantize", "draft_model", "uses_mtp", "temperature", "idle_unload", "workers")
        self.settings.refuse(
            "an outside engine, which --sock names", *unused, "kv_bits", "embedding_model", "rerank_model"
        )
        super().prepare()

    def build_engine(self, context: EngineContext[GenerateRequest]) -> Engine:
        assert self.settings.sock
        return OutsideEngine(self.settings.sock, self.prompter, context)

    def describe(self, instance: ModelInstance[GenerateRequest]) -> LoadedModel:
        self.prompter.log_formats(self.settings.model_name)
        return replace(
            self._served(instance, CHAT_CAPABILITIES),
            mode="socket",
            outside=True,
            kernels=None,
            runner=None,
            defaults=Sampling(temperature=0),
            refuse=refuse_beyond_greedy,
        )
