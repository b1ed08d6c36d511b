"""States how large a schema may be, and the error for one that can't be enforced."""

from collections.abc import Iterator
from contextlib import contextmanager

from warmlm.errors import RequestError

# llguidance recurses on each of these, and a stack overflow in native code ends the process.
MAX_DEPTH = 100
MAX_PROPERTIES = 5_000
MAX_PATTERN_LENGTH = 10_000
MAX_LITERAL_LENGTH = 10_000

# Combining keywords multiplies options, so a short schema can stand for a huge grammar.
MAX_STEPS = 400_000


class SchemaError(RequestError):
    """A schema can't be enforced. The message names the schema and the field, once they are known."""

    def __init__(self, reason: str, field: str = "", subject: str = "the schema", param: str | None = None) -> None:
        place = f" at the field {field[-200:]}" if field else ""
        super().__init__(f"{subject} can't be enforced{place}: {reason}", param)
        self.reason = reason
        self.field = field


@contextmanager
def blaming(subject: str, param: str) -> Iterator[None]:
    """Makes a `SchemaError` from inside the block say whose schema it is, unless it says so already."""
    try:
        yield
    except SchemaError as error:
        if error.param is not None:
            raise
        raise SchemaError(error.reason, error.field, subject, param) from None


class Budget:
    """Counts the work and the recursion that one schema has cost."""

    def __init__(self) -> None:
        self._steps = 0
        self._depth = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise SchemaError(f"it is too large, or combines too many options (the limit is {MAX_STEPS} steps)")

    @contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise SchemaError(f"it is too deep (the limit is {MAX_DEPTH} levels, counted through each $ref)")
        self.spend()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
