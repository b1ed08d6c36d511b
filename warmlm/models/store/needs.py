"""What a download is asked for. Importing this module is cheap, unlike the modules that download."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmlm.kernels.backend import Backend

Progress = Callable[[int, int], None]  # takes the bytes that are here, and those of the whole download


@dataclass(frozen=True)
class Needs:
    """How a model will be served, which decides what is fetched and what is refused."""

    memory_limit: int | None = None
    quantize: int | None = None
    device: str = "auto"
    overrides: Mapping[str, object] = field(default_factory=dict)
    weights: bool = True  # if not, only the config and the tokenizer are fetched

    def backend(self) -> "Backend":
        from warmlm.kernels.backend import choose_backend  # MLX is slow to import

        return choose_backend(self.device)
