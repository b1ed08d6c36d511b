"""Finds each message among a prompt's tokens. A wrong guess can only cost a cache miss."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from warmlm.chat.messages import IMAGE, Message
from warmlm.chat.vocabulary import Vocabulary

_RECENT_MESSAGES = 2  # A client is likely to edit or retry one of this many last messages.
_MAX_MISSES = 256  # Each message that is not found costs a search of the whole prompt.


class Places:
    """Holds the positions in a prompt that the prefix cache cares about."""

    def __init__(self, vocabulary: Vocabulary, tokens: Sequence[int], messages: Sequence[Message]) -> None:
        pieces = [vocabulary.bytes_of(token) for token in tokens]
        self._messages = messages
        self._token_ends = list(accumulate(map(len, pieces)))  # in bytes
        self.starts: list[int | None] = []  # None for a message whose text was not found
        self.ends: list[int] = []
        prompt_bytes = b"".join(pieces)
        searched = 0
        misses = 0
        for message in messages:
            content = max(message.content.split(IMAGE), key=len).strip().encode(errors="replace")
            found = prompt_bytes.find(content, searched) if content and misses < _MAX_MISSES else -1
            if found >= 0:
                searched = found + len(content)
            elif content:
                misses += 1
            self.starts.append(self._token_at(found) if found >= 0 else None)
            self.ends.append(self._token_at(searched))

    def replies(self) -> tuple[range, ...]:
        """Returns a range of tokens around each assistant message, the last first."""
        ranges = []
        following = len(self._token_ends)
        for index in reversed(range(len(self._messages))):
            start = self.starts[index]
            if self._messages[index].role == "assistant":
                ranges.append(range(self.ends[index - 1] if index else 0, following))
            elif start is not None:
                following = start
        return tuple(ranges)

    def snapshot_points(self, opening: str) -> tuple[int, ...]:
        """Returns the positions at which a later prompt is likely to diverge. `opening` is the generation prompt."""
        pairs = zip(self.starts, self._messages, strict=True)
        questions = [start for start, message in pairs if start and message.role in ("user", "tool")]
        history_end = self._token_at(self._token_ends[-1] - len(opening.encode(errors="replace")))
        last = min(history_end, len(self._token_ends) - 1)
        return tuple(sorted({*questions[:1], *questions[-_RECENT_MESSAGES:], last}))

    def _token_at(self, byte: int) -> int:
        return bisect_right(self._token_ends, byte)
