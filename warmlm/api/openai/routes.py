"""Lists the routes of OpenAI's dialect."""

from functools import partial

from warmlm.api.dialect import Dialect, Route
from warmlm.api.model_list import model_routes
from warmlm.api.openai import tokens
from warmlm.api.openai.chat import ChatExchange
from warmlm.api.openai.completions import CompletionExchange, OutsideCompletionExchange
from warmlm.api.openai.embeddings import EmbeddingExchange
from warmlm.api.openai.exchange import error_body
from warmlm.api.openai.infill import InfillExchange
from warmlm.api.openai.rerank import RerankExchange
from warmlm.api.openai.responses.routes import responses_routes
from warmlm.api.pipeline.service import Service
from warmlm.inference.info import ModelInfo
from warmlm.inference.request import EmbedRequest, ScoreRequest
from warmlm.json_types import JsonObject


def _routes(service: Service) -> list[Route]:
    completion = OutsideCompletionExchange if service.settings.sock else CompletionExchange
    rerank = service.handler(RerankExchange, ScoreRequest)
    return [
        Route("POST", "/chat/completions", service.handler(partial(ChatExchange, store=service.store))),
        Route("POST", "/completions", service.handler(completion)),
        Route("POST", "/embeddings", service.handler(EmbeddingExchange, EmbedRequest)),
        Route("POST", "/infill", service.handler(InfillExchange)),
        Route("POST", "/rerank", rerank),
        Route("POST", "/reranking", rerank),  # llama.cpp's name
        Route("POST", "/v2/rerank", rerank),  # Cohere's newer client adds its own version to the base URL.
        Route("POST", "/tokenize", service.handler(tokens.tokenize, None)),
        Route("POST", "/detokenize", service.handler(tokens.detokenize, None)),
        *model_routes(service.catalog, _describe_model),
        *responses_routes(service),
    ]


def _describe_model(info: ModelInfo) -> JsonObject:
    known = {"max_model_len": info.context, "capabilities": list(info.capabilities), "dimensions": info.dimensions}
    return {
        "id": info.name,
        "object": "model",
        "created": int(info.modified),
        "owned_by": "warmlm",
        "loaded": info.loaded,
        **{name: value for name, value in known.items() if value},
    }


OPENAI = Dialect(_routes, error_body, claims=lambda request: True)
