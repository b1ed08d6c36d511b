"""Loads embedding models and rerankers."""

from dataclasses import replace

from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.encoder import EmbeddingEngine, RerankEngine
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.loaders.base import Loader
from warmlm.inference.request import EmbedRequest, ScoreRequest
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.encoders.embedding import EmbeddingRecipe
from warmlm.models.encoders.rerank import RerankRecipe
from warmlm.settings import PENALTIES

_FOR_GENERATION = ("adapter", "adapters", "draft_model", "uses_mtp", "kv_bits", "workers", "chat_template", "system")
_FOR_SAMPLING = ("temperature", "top_p", "top_k", "min_p", *PENALTIES, "max_tokens", "stop", "messages")


class EmbeddingLoader(Loader[EmbedRequest]):
    subject = "an embedding model"
    refused = _FOR_GENERATION + _FOR_SAMPLING

    def load(self, context: EngineContext[EmbedRequest]) -> tuple[LoadedModel, Engine]:
        prompter = self._wait_for_prompter(context)
        recipe = EmbeddingRecipe(self.checkpoint, prompter.vocabulary, prompter.maximum + 1)
        recipe.name = self.info.name
        recipe.read_dense_layers(self.checkpoint)
        engine = EmbeddingEngine(context.load_model(self.checkpoint, kind=Kind.EMBEDDER), self.backend, context, recipe)
        loaded = self._loaded(context, replace(self._info(recipe.maximum), dimensions=recipe.size))
        return replace(loaded, serves=EmbedRequest, embedding=recipe), engine


class RerankLoader(Loader[ScoreRequest]):
    subject = "a reranker"
    refused = _FOR_GENERATION + _FOR_SAMPLING

    def load(self, context: EngineContext[ScoreRequest]) -> tuple[LoadedModel, Engine]:
        prompter = self._wait_for_prompter(context)
        recipe = RerankRecipe(self.checkpoint, prompter.vocabulary, prompter.maximum + 1)
        recipe.name = self.info.name
        engine = RerankEngine(context.load_model(self.checkpoint, kind=Kind.RERANKER), self.backend, context, recipe)
        loaded = self._loaded(context, self._info(recipe.maximum))
        return replace(loaded, serves=ScoreRequest, reranking=recipe), engine
