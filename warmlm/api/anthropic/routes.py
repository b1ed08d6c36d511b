"""Lists the routes of Anthropic's dialect."""

from functools import partial

from warmlm.api.anthropic import models
from warmlm.api.anthropic.messages import MessageExchange, count_message_tokens, error_body
from warmlm.api.dialect import Dialect, Route
from warmlm.api.pipeline.service import Service
from warmlm.httpcore.messages import Request


def _routes(service: Service) -> list[Route]:
    exchange = partial(MessageExchange, store=service.store)
    return [
        Route("POST", "/messages", service.handler(exchange)),
        Route("POST", "/messages/count_tokens", service.handler(partial(count_message_tokens, store=service.store))),
        Route("GET", "/models", partial(models.list_models, service.catalog)),
        Route("GET", "/models/*", partial(models.retrieve_model, service.catalog)),
    ]


def _claims(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.path.removeprefix("/v1").startswith("/messages")


ANTHROPIC = Dialect(_routes, error_body, _claims)
