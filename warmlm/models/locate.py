"""Turns the name of a model into a checkpoint. Importing this module is cheap."""

from collections.abc import Mapping

from warmlm.models.checkpoint import Checkpoint
from warmlm.models.folder import FolderCheckpoint
from warmlm.models.hub import find_folder
from warmlm.settings import Settings


def open_checkpoint(
    name: str, *, revision: str | None = None, overrides: Mapping[str, object] | None = None, weights: bool = True
) -> Checkpoint:
    """Open a folder or a Hub id, which is downloaded if need be. Without `weights`, only the tokenizer is needed."""
    return FolderCheckpoint(name, find_folder(name, revision, weights=weights), overrides)


def open_model(settings: Settings) -> Checkpoint:
    """Open the model that the settings name."""
    return open_checkpoint(
        settings.model, revision=settings.revision, overrides=settings.model_config, weights=not settings.sock
    )
