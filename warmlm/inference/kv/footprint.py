"""How much memory a running sequence takes."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """The bytes that one running sequence takes, as a function of its length."""

    per_token: int
    fixed: int
    per_window_token: int = 0
    window: int = 0  # sliding-window layers stop growing at this many tokens

    def of(self, tokens: int) -> int:
        """Return the bytes for a sequence of this many tokens."""
        return self.fixed + tokens * self.per_token + min(tokens, self.window) * self.per_window_token

    def tokens_within(self, nbytes: int, context: int) -> int:
        """Return the length of the longest sequence that fits in `nbytes`, up to `context`."""
        return bisect_right(range(1, context + 1), nbytes, key=self.of)

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.per_token + other.per_token,
            self.fixed + other.fixed,
            self.per_window_token + other.per_window_token,
            max(self.window, other.window),
        )
