"""Describes the models that are served, for each dialect's list of them. It never waits for a model."""

import time
from dataclasses import dataclass

from warmlm.api.service import Service
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.settings import public_name


@dataclass(frozen=True)
class ModelCard:
    """What is known of a model. Until it has been opened, that is only its name."""

    name: str
    created: int
    context: int | None = None
    capabilities: tuple[str, ...] = ()
    dimensions: int | None = None


class ModelList:
    def __init__(self, service: Service) -> None:
        self._catalog = service.catalog
        given = filter(None, (service.settings.model, service.settings.embedding_model))
        self._names = list(dict.fromkeys(map(public_name, given)))
        self._created = int(time.time())

    def cards(self) -> list[ModelCard]:
        return [self._card(name) for name in self._names]

    def named_by(self, request: Request) -> ModelCard:
        """Return the card of the model whose name ends the request's path."""
        name = request.path.partition("/models/")[2].rstrip("/")
        if name not in self._names:
            message = f"{name} is not served here; {self._names[0]} is"
            raise RequestError(message, "model", status=404, code="model_not_found")
        return self._card(name)

    def _card(self, name: str) -> ModelCard:
        served = self._catalog.main
        if not served:
            return ModelCard(name, self._created)
        recipe = self._catalog.embedder.embedding if self._catalog.embedder else None
        if recipe and not (served.generates and name == served.name):
            return ModelCard(name, self._created, recipe.maximum, ("embeddings",), recipe.size)
        return ModelCard(name, self._created, served.prompter.maximum + 1, served.capabilities)
