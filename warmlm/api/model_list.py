"""Describes the models that are served, for each dialect's list of them. It never waits for a model to load."""

import asyncio
import time
from dataclasses import dataclass

from warmlm.api.parse.fields import shown
from warmlm.api.service import Service
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.inference.entry import Entry
from warmlm.models.checkpoint.kinds import Kind
from warmlm.settings import Settings, public_name

# What a model's kind tells of it before it has been loaded.
_LEAST_CAPABILITIES = {
    Kind.CHAT: ("chat", "completions", "tools"),
    Kind.DIFFUSION: ("chat", "completions", "tools", "diffusion"),
    Kind.EMBEDDER: ("embeddings",),
    Kind.RERANKER: ("rerank",),
}


@dataclass(frozen=True)
class ModelCard:
    """What is known of a model. Its context is known once it has been loaded, since memory may shorten it."""

    name: str
    created: int
    loaded: bool = False
    capabilities: tuple[str, ...] = ()
    context: int | None = None
    dimensions: int | None = None


class ModelList:
    def __init__(self, service: Service) -> None:
        self._catalog = service.catalog
        self._names_at_start = _names_in(service.settings)
        self._created = int(time.time())

    async def cards(self) -> list[ModelCard]:
        if not self._catalog.ready.done():
            return [ModelCard(name, self._created) for name in self._names_at_start]
        return await asyncio.to_thread(self._rescanned_cards) if self._catalog.several else self._cards()

    def _rescanned_cards(self) -> list[ModelCard]:
        self._catalog.rescan()
        return self._cards()

    def _cards(self) -> list[ModelCard]:
        cards: dict[str, ModelCard] = {}
        for entry in self._catalog.entries:  # One model may be served in two roles, and is then listed in its first.
            cards.setdefault(entry.name, self._card(entry))
        return list(cards.values())

    async def named_by(self, request: Request) -> ModelCard:
        """Return the card of the model whose name ends the request's path."""
        name = request.path.partition("/models/")[2].rstrip("/")
        for card in await self.cards():
            if card.name == name:
                return card
        message = f"the model {shown(name)} is not served here; GET /v1/models lists those that are"
        raise RequestError(message, "model", status=404, code="model_not_found")

    def _card(self, entry: Entry) -> ModelCard:
        served = entry.served
        if not served:
            vision = ("vision",) if entry.will_read_images else ()
            return ModelCard(entry.name, self._created, capabilities=_LEAST_CAPABILITIES[entry.kind] + vision)
        recipe = served.embedding or served.reranking
        return ModelCard(
            entry.name,
            self._created,
            served.loaded,
            served.capabilities,
            context=recipe.maximum if recipe else served.prompter.maximum + 1,
            dimensions=served.embedding.size if served.embedding else None,
        )


def _names_in(settings: Settings) -> list[str]:
    names = [choice.alias or public_name(choice.model) for choice in settings.models]
    if not names and not settings.serves_several:
        names = [settings.model_name]
    names += [public_name(name) for name in (settings.embedding_model, settings.rerank_model) if name]
    return list(dict.fromkeys(names))
