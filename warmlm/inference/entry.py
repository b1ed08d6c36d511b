"""One entry of the catalog."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property

from warmlm.errors import StartupError
from warmlm.inference.loaded import LoadedModel
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.kinds import Kind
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
    opening: Future[LoadedModel] | None = field(default=None, repr=False)  # from its first use on

    @property
    def served(self) -> LoadedModel | None:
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

    @cached_property
    def will_read_images(self) -> bool:
        """Whether the model will read images once it is loaded. It reads the checkpoint's files, so it may block."""
        from warmlm.models.store.resolver import open_checkpoint
        from warmlm.models.vision.support import why_no_images

        draft = self.settings.draft_model
        try:
            if self.kind is not Kind.CHAT or why_no_images(self.settings, self.checkpoint.path):
                return False
            return not draft or open_checkpoint(draft, cache_root=self.settings.cache_root).kind is not Kind.DRAFTER
        except StartupError:  # the files have gone since they were listed
            return False

    def adapted(self, base: LoadedModel) -> LoadedModel:
        """Return this adapter as a model of its own."""
        return replace(base, name=self.name, adapter=self.adapter)
