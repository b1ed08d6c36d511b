"""Finds and deletes files in a Hugging Face cache, which other programs share. It never touches the network.

A repository's folder has blobs, which are named by their hash; a snapshot of links to them for each commit; and refs,
each of which holds the commit of a branch or a tag. Only deleting imports huggingface_hub, which is slow to import.
"""

import os
import re
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.safetensors import SMALL_FILES, is_whole

REPO_PREFIX = "models--"
WEIGHT_FILES = "model*.safetensors"
_DENSE_FILES = "*_Dense/model.safetensors"  # the layers that some embedding models apply after pooling
_TREE_FORMAT = 1
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Repo:
    """All that has been downloaded from one repository."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix(REPO_PREFIX).replace("--", "/")

    def ref(self, revision: str | None) -> Path:
        return self.folder / "refs" / (revision or "main")

    def snapshot(self, revision: str | None) -> Path | None:
        commit = revision or ""
        with suppress(OSError, ValueError):
            commit = self.ref(revision).read_text()
        folder = self.folder / "snapshots" / commit
        return folder if _COMMIT.fullmatch(commit) and os.path.isdir(folder) else None

    def snapshots(self) -> list[Path]:
        """Return every snapshot, the oldest first and that of the main branch last."""
        main = self.snapshot(None)
        try:
            return sorted(self.folder.glob("snapshots/*"), key=lambda each: (each == main, each.stat().st_mtime))
        except (OSError, ValueError):
            return []

    def snapshot_of(self, path: Path) -> Path:
        return self.folder.joinpath(*path.relative_to(self.folder).parts[:2])

    def has_ref_to(self, snapshot: Path) -> bool:
        return any(ref.read_bytes() == snapshot.name.encode() for ref in files_in(self.folder / "refs"))

    def published_files(self, snapshot: Path) -> list[str] | None:
        """Return the files that the Hub has at a snapshot's commit, if the program that downloaded it noted them."""
        try:
            tree = read_json(self.folder / "trees" / f"{snapshot.name}.json")
        except StartupError:
            return None
        files = tree.get("files")
        return list(files) if tree.get("format_version") == _TREE_FORMAT and isinstance(files, dict) else None

    def unfinished_blobs(self) -> list[Path]:
        return list(self.folder.glob("blobs/*.part"))

    def find_folder(self, revision: str | None = None, *, weights: bool = True) -> Path | None:
        """Return the snapshot of a finished download of safetensors. Without `weights`, a tokenizer is enough."""
        snapshot = self.snapshot(revision)
        if not snapshot:
            return None
        with suppress(OSError, StartupError):
            needed = model_files(self.published_files(snapshot) or (), weights=weights)
            has_model = is_whole(snapshot) if weights else (snapshot / "tokenizer_config.json").exists()
            if has_model and all((snapshot / name).exists() for name in needed):
                return snapshot
        return None

    def find_ggufs(self, revision: str | None = None) -> dict[str, Path]:
        """Return the first file of each whole GGUF model, by its path in the repository.

        Each tag is downloaded at its own time, so without a revision they come from any snapshot.
        """
        found: dict[str, Path] = {}
        for snapshot in filter(None, [self.snapshot(revision)]) if revision else self.snapshots():
            present = {str(path.relative_to(snapshot)) for path in files_in(snapshot)}
            whole = [name for name in gguf_names.models_among(present) if present.issuperset(gguf_names.parts_of(name))]
            found |= {name: snapshot / name for name in whole}
        return {name: file for name, file in found.items() if not gguf_names.is_helper(file)}

    def find_gguf(self, tag: str | None, revision: str | None = None) -> Path | None:
        files = self.find_ggufs(revision)
        try:
            return files[gguf_names.choose(self.name, files, tag)]
        except StartupError:
            return None

    def may_lack_template(self, snapshot: Path) -> bool:
        """Return whether another program may have left the model's chat template out of its download."""
        if any(snapshot.glob("chat_template.*")) or "chat_template" in read_json(snapshot / "tokenizer_config.json"):
            return False
        published = self.published_files(snapshot)
        if published is not None:
            return any(name.startswith("chat_template.") for name in published)
        # huggingface_hub leaves this mark when it has asked for a file that the Hub lacks.
        return not (self.folder / ".no_exist" / snapshot.name / "chat_template.jinja").exists()

    def delete_files(self, files: Collection[Path]) -> None:
        """Delete files of snapshots, with the blobs that no other file links to."""
        others = set(files_in(self.folder / "snapshots")) - set(files)
        unshared = self._blobs_of(files) - self._blobs_of(others)
        self._delete(files=files, blobs=unshared)
        for snapshot in self.snapshots():
            if not files_in(snapshot) and not self.has_ref_to(snapshot):
                shutil.rmtree(snapshot)
                (self.folder / "trees" / f"{snapshot.name}.json").unlink(missing_ok=True)
        if not others and not files_in(self.folder / "blobs"):
            self.delete()

    def delete(self) -> None:
        self._delete(files=(), blobs=files_in(self.folder / "blobs"))
        shutil.rmtree(self.folder)

    def _delete(self, files: Collection[Path], blobs: Collection[Path]) -> None:
        """A blob may link to a file that repositories share. huggingface_hub deletes that with its last link."""
        from huggingface_hub import DeleteCacheStrategy

        none: frozenset[Path] = frozenset()
        DeleteCacheStrategy(0, frozenset(blobs), none, none, none, frozenset(files), self.folder.parent).execute()

    def _blobs_of(self, files: Collection[Path]) -> set[Path]:
        targets = {Path(os.path.normpath(file.parent / file.readlink())) for file in files if file.is_symlink()}
        return {target for target in targets if target.parent == self.folder / "blobs"}


def cached_repo(name: str) -> Repo:
    """Return a repository's place in this machine's cache, whether or not anything is there."""
    return Repo(_cache_folder() / f"{REPO_PREFIX}{name}".replace("/", "--"))


def cached_repos() -> list[Repo]:
    return [Repo(folder) for folder in sorted(_cache_folder().glob(f"{REPO_PREFIX}*"))]


def has_repo(name: str) -> bool:
    """Return whether the cache has a repository of exactly this name, even where the disk ignores case."""
    return name in [repo.name for repo in cached_repos()]


def repo_of(folder: Path) -> str | None:
    """Return the name of the repository that a folder is a snapshot of."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith(REPO_PREFIX)
    return Repo(folder.parent.parent).name if is_snapshot else None


def model_files(names: Collection[str], *, weights: bool = True) -> list[str]:
    """Return those of a repository's files that a safetensors model needs."""
    patterns = [*SMALL_FILES, WEIGHT_FILES, _DENSE_FILES] if weights else list(SMALL_FILES)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def files_in(folder: Path) -> list[Path]:
    return [path for parent, _, names in os.walk(folder) for name in names if (path := Path(parent, name)).is_file()]


def _cache_folder() -> Path:
    """Return the folder that huggingface_hub downloads to. It reads the variables once, when it is imported."""
    folder = getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None)
    if folder is None:
        home = os.getenv("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        stated = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
        folder = os.path.expandvars(stated)
    expanded = os.path.expanduser(folder)
    return machine.NOWHERE if expanded.startswith("~/") else Path(os.path.abspath(expanded))
