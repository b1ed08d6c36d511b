"""Lists the routes of OpenAI's dialect."""

from functools import partial

from warmlm.api.dialect import Dialect, Route
from warmlm.api.model_list import ModelList
from warmlm.api.openai import models, tokens
from warmlm.api.openai.chat import ChatExchange
from warmlm.api.openai.completions import CompletionExchange
from warmlm.api.openai.embeddings import EmbeddingExchange
from warmlm.api.openai.errors import error_body
from warmlm.api.openai.outside import OutsideCompletionExchange
from warmlm.api.openai.responses.routes import responses_routes
from warmlm.api.service import Service


def _routes(service: Service) -> list[Route]:
    model_list = ModelList(service)
    completion = OutsideCompletionExchange if service.settings.sock else CompletionExchange
    return [
        Route("POST", "/chat/completions", service.generating(partial(ChatExchange, calls=service.calls))),
        Route("POST", "/completions", service.generating(completion)),
        Route("POST", "/embeddings", service.computing(EmbeddingExchange)),
        Route("POST", "/tokenize", service.plain(tokens.tokenize)),
        Route("POST", "/detokenize", service.plain(tokens.detokenize)),
        Route("GET", "/models", partial(models.list_models, model_list)),
        Route("GET", "/models/*", partial(models.retrieve_model, model_list)),
        *responses_routes(service),
    ]


OPENAI = Dialect(_routes, error_body, claims=lambda request: True)
