"""Completes the rounded copies of 92f2fb3, which have weights and a config, but no manifest and no tokenizer."""

from contextlib import suppress
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import BetweenSteps, Checkpoint, do_nothing
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.store import copies, hub


def adopt_copy(folder: Path, original: Checkpoint, bits: int, between_steps: BetweenSteps = do_nothing) -> None:
    """Give a copy what it needs to be listed, and to be served once its original is removed."""
    with suppress(OSError):  # a read-only cache still serves
        if not copies.is_copy(folder):
            copies.complete(folder, original, bits, False, between_steps)


def adopt_copies(cache_root: Path) -> None:
    """Complete the copies that were made from any revision of a download."""
    for copy in copies.list_copies(cache_root):
        for repo in () if copy.origin else hub.cached_repos():
            for snapshot in repo.snapshots():
                with suppress(OSError, StartupError):
                    original = FolderCheckpoint(repo.name, snapshot)
                    if copy.folder in {copies.copy_folder(cache_root, original, kind, copy.bits) for kind in Kind}:
                        adopt_copy(copy.folder, original, copy.bits)
