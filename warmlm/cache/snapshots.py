"""Which snapshots on a path a sequence can resume from, and which may be dropped.

A snapshot holds the layers that can't be trimmed, as they were at one position. For sliding-window layers it may
hold only the tokens since an earlier snapshot, and is then usable only with enough of those to fill the window.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise

_RECENT = 6  # snapshots kept on a path, beside its first and those where it forks


class Snapshots:
    """The snapshots on one path."""

    def __init__(self, bases: Mapping[int, int], window: int) -> None:
        """`bases` maps each snapshot's position to that of the one that it builds on, or to 0 if it is whole."""
        self.bases = bases
        self._window = window
        reaches: dict[int, int] = {}  # how far back each snapshot's chain goes
        for position in sorted(bases):
            reaches[position] = reaches.get(bases[position], bases[position])
        self.usable = [position for position, first in reaches.items() if first <= self._window_start(position)]

    @property
    def latest(self) -> int:
        """Return the furthest position that can be resumed from, or 0."""
        return self.usable[-1] if self.usable else 0

    def chain(self, position: int) -> list[int]:
        """Return the snapshots that resuming from `position` reads, in ascending order."""
        chain = [position]
        while self.bases.get(chain[-1], 0) > self._window_start(position):
            chain.append(self.bases[chain[-1]])
        return chain[::-1]

    def base_for(self, position: int) -> int:
        """Return the snapshot that a new one at `position` can build on, or 0 if it has to be whole."""
        base = max((earlier for earlier in self.usable if earlier < position), default=0)
        return base if self._window and base > self._window_start(position) else 0

    def unneeded(self, forks: Iterable[int]) -> set[int]:
        """Return the snapshots to drop before a new one is added. `forks` are where other paths leave this one."""
        positions = sorted(self.bases)
        kept = {*positions[:1], *positions[1 - _RECENT :]}
        forks = list(forks)
        for position, following in pairwise(positions):
            if any(position <= fork < following for fork in forks):
                kept.add(position)
        return set(positions).difference(*map(self.chain, kept))

    def _window_start(self, position: int) -> int:
        return max(0, position - self._window + 1)
