"""Merges a model's options with what its files state, into the defaults of its requests. The options win."""

from dataclasses import dataclass
from typing import Any

from warmlm.chat.messages import Message
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.settings import Settings


@dataclass(frozen=True)
class StatedDefaults:
    sampling: dict[str, Any]  # only the options that something states, and the seed
    stops: tuple[str, ...]
    max_tokens: int | None  # -1 is no cap
    repeat_last_n: int
    messages: tuple[Message, ...]  # turns that come before every conversation


def stated_defaults(checkpoint: Checkpoint, settings: Settings) -> StatedDefaults:
    config = checkpoint.config
    modelfile = checkpoint.modelfile
    return StatedDefaults(
        sampling={**config.sampling, "seed": modelfile.seed, **settings.sampling},
        stops=config.stops if settings.stop is None else settings.stop,
        max_tokens=settings.max_tokens or modelfile.max_tokens,
        repeat_last_n=modelfile.repeat_last_n if settings.repeat_last_n is None else settings.repeat_last_n,
        messages=tuple(Message(role, text) for role, text in settings.messages) or modelfile.messages,
    )
