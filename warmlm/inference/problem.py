"""What /health says of a model that is not well."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """Why a model can't serve requests for now."""

    status: str  # as /health gives it
    reason: str
    worker: str | None = None
