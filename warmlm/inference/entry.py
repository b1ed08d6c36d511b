"""One entry of the catalog."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from warmlm.inference.served import ServedModel
from warmlm.models.checkpoint import Checkpoint
from warmlm.models.kinds import Kind
from warmlm.settings import Settings


@dataclass(eq=False)
class Entry:
    """A model that a server offers, whether or not it has ever been loaded."""

    name: str
    settings: Settings
    checkpoint: Checkpoint
    kind: Kind
    named: bool = True  # by the user, and not just found in a folder or the library
    base: "Entry | None" = None  # for a LoRA adapter, the model whose weights it shares
    adapter: int = 0
    opening: Future[ServedModel] | None = field(default=None, repr=False)  # from its first use on

    @property
    def served(self) -> ServedModel | None:
        """The model, once it has been loaded for the first time."""
        if self.base:
            served = self.base.served
            return self.adapted(served) if served else None
        opening = self.opening
        return opening.result() if opening and opening.done() and not opening.exception() else None

    @property
    def loaded(self) -> bool:
        served = self.served
        return served is not None and served.loaded

    def adapted(self, base: ServedModel) -> ServedModel:
        """Return this adapter as a model of its own."""
        return replace(base, name=self.name, adapter=self.adapter)
