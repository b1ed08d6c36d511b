"""A draft: guesses at a sequence's next tokens, as a chain or a tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

Path = tuple[int, ...]  # tokens that would follow the sequence's last one


@dataclass(frozen=True)
class Draft:
    """Each path is one row of the pass that verifies the draft. Row 0 is the sequence's last token, with no path."""

    paths: tuple[Path, ...] = ((),)  # in depth-first order

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Draft":
        return cls(tuple(tuple(tokens[:length]) for length in range(len(tokens) + 1)))

    @classmethod
    def tree(cls, paths: Sequence[Path]) -> "Draft":
        """Take the paths with the likeliest first, and each after its parent. The likeliest branch stays first."""
        ranks = {path: rank for rank, path in enumerate(paths)}
        return cls(((), *sorted(paths, key=lambda path: [ranks[path[: end + 1]] for end in range(len(path))])))

    def __len__(self) -> int:
        return len(self.paths) - 1

    @property
    def tokens(self) -> list[int]:
        return [path[-1] for path in self.paths[1:]]

    @property
    def is_chain(self) -> bool:
        return len(self.paths[-1]) == len(self)

    @cached_property
    def rows(self) -> dict[Path, int]:
        return {path: row for row, path in enumerate(self.paths)}

    def row_after(self, row: int, token: int) -> int | None:
        """Return the row that guessed `token` to follow `row`, if there is one."""
        return self.rows.get((*self.paths[row], token))

    def pruned(self, allowed_start: Callable[[list[int]], list[int]]) -> "Draft":
        """Return the draft with each branch cut to its `allowed_start`."""
        leaves = set(self.paths) - {path[:-1] for path in self.paths[1:]}
        starts = [tuple(allowed_start(list(leaf))) for leaf in leaves]
        return Draft(tuple(path for path in self.paths if any(start[: len(path)] == path for start in starts)))
