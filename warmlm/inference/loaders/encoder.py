"""Loads embedding models and rerankers."""

from dataclasses import replace

from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.encoder import EmbeddingEngine, RerankEngine
from warmlm.inference.instance import ModelInstance
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.request import EmbedRequest, ScoreRequest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.encoders.embedding import EmbeddingRecipe
from warmlm.models.encoders.rerank import RerankRecipe

_FOR_GENERATION = ("adapter", "adapters", "draft_model", "uses_mtp", "kv_bits", "workers", "chat_template", "system")
_FOR_SAMPLING = ("temperature", "top_p", "top_k", "min_p")


class EmbeddingLoader(Loader[EmbedRequest]):
    _recipe: EmbeddingRecipe

    def prepare(self) -> None:
        self.settings.refuse("an embedding model", *_FOR_GENERATION, *_FOR_SAMPLING)
        self._recipe = EmbeddingRecipe(self.checkpoint, self.prompter.vocabulary, self.prompter.maximum + 1)
        self._recipe.name = self.settings.model_name

    def build_engine(self, context: EngineContext[EmbedRequest]) -> Engine:
        self._recipe.read_dense_layers(self.checkpoint)
        model = context.load_model(self.checkpoint, kind=Kind.EMBEDDER)
        return EmbeddingEngine(model, self.backend, context, self._recipe)

    def describe(self, instance: ModelInstance[EmbedRequest]) -> LoadedModel:
        return replace(self._served(instance, ("embeddings",)), serves=EmbedRequest, embedding=self._recipe)


class RerankLoader(Loader[ScoreRequest]):
    _recipe: RerankRecipe

    def prepare(self) -> None:
        self.settings.refuse("a reranker", *_FOR_GENERATION, *_FOR_SAMPLING)
        self._recipe = RerankRecipe(self.checkpoint, self.prompter.vocabulary, self.prompter.maximum + 1)
        self._recipe.name = self.settings.model_name

    def build_engine(self, context: EngineContext[ScoreRequest]) -> Engine:
        model = context.load_model(self.checkpoint, kind=Kind.RERANKER)
        return RerankEngine(model, self.backend, context, self._recipe)

    def describe(self, instance: ModelInstance[ScoreRequest]) -> LoadedModel:
        return replace(self._served(instance, ("rerank",)), serves=ScoreRequest, reranking=self._recipe)
