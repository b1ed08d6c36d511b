"""A prompt: tokens, the places that the cache cares about, and a grammar for the reply."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from warmlm.chat.prompts.images import Placed
from warmlm.chat.reply import ReplyFormat

_IMAGE_IDS = 2**30  # The prefix cache's ids for an image's tokens start here, past any vocabulary.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    message_ends: tuple[int, ...] = ()
    replies: tuple[range, ...] = ()  # around each assistant message
    snapshot_points: tuple[int, ...] = ()  # ascending: where a later prompt is likely to diverge from this one
    reply_format: ReplyFormat = ReplyFormat()  # noqa: RUF009  (it is frozen)
    grammar: str | None = None
    begun: str = ""  # text that the reply continues, and that the grammar covers too
    images: tuple[Placed, ...] = ()
    dropped_messages: int = 0  # by truncation, from a chat
    dropped_tokens: int = 0  # by truncation, from a text

    @cached_property
    def key(self) -> list[int]:
        """The prefix cache's key: the tokens, with each image's placeholders replaced by ids from its digest."""
        key = list(self.tokens) if self.images else self.tokens
        for placed in self.images:
            names = hashlib.shake_256(placed.image.digest).digest(4 * len(placed.places))
            for index, place in enumerate(placed.places):
                key[place] = _IMAGE_IDS + int.from_bytes(names[4 * index : 4 * index + 4]) % _IMAGE_IDS
        return key
