"""Lists the routes of Anthropic's dialect."""

from functools import partial

from warmlm.api.anthropic.messages import MessageExchange, count_message_tokens, error_body
from warmlm.api.anthropic.models import describe_model
from warmlm.api.dialect import Dialect, Route
from warmlm.api.model_list import model_routes
from warmlm.api.pipeline.service import Service
from warmlm.httpcore.messages import Request


def _routes(service: Service) -> list[Route]:
    exchange = partial(MessageExchange, store=service.store)
    return [
        Route("POST", "/messages", service.handler(exchange)),
        Route("POST", "/messages/count_tokens", service.handler(partial(count_message_tokens, store=service.store))),
        *model_routes(service.catalog, describe_model, paged=True),
    ]


def _claims(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.path.removeprefix("/v1").startswith("/messages")


ANTHROPIC = Dialect(_routes, error_body, _claims)
