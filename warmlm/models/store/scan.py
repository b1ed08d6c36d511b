"""Finds the models under --models-dir, however other programs have laid them out, and gives each a name of its own."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.safetensors import FolderCheckpoint, is_whole
from warmlm.models.store import hub

MAX_DEPTH = 6
MAX_FOLDERS = 5000  # that are looked into, the shallowest first

_WRITING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

_Parts = tuple[str, ...]  # a model's own name, after those of the folders that it is in


def scan_folder(root: Path) -> dict[str, Path]:
    """Return each model under the shortest end of its path that no other model's path has."""
    models = dict(_walk(root))
    counts = Counter(name for parts in models for name in _endings(parts))
    named = {}
    for parts, path in models.items():
        unique = (name for name in _endings(parts) if counts[name] == 1)
        named[next(unique, "/".join(parts))] = path
    return named


def scan_repo(repo: hub.Repo) -> dict[str, Path]:
    """Return a repository's finished downloads, as owner/name and owner/name:TAG."""
    folder = repo.find_folder()
    models = {repo.name: folder} if folder and is_language_model(repo.name, folder) else {}
    ggufs = repo.find_ggufs()
    return models | {f"{repo.name}:{gguf_names.own_tag(name, ggufs)}": file for name, file in ggufs.items()}


def is_language_model(name: str, folder: Path) -> bool:
    """Other programs keep their models of speech, pictures and the like in the same cache."""
    try:
        checkpoint = FolderCheckpoint(name, folder)
        if checkpoint.kind is not Kind.CHAT:
            return True
    except StartupError:
        return False
    config = checkpoint.config
    writes_text = all(each.endswith(_WRITING_HEADS) for each in config.architectures)
    return writes_text and not config.stated.get("is_encoder_decoder")


def _walk(root: Path) -> Iterator[tuple[_Parts, Path]]:
    """Follow links, but look into no folder twice, and into none above the root."""
    seen = set(root.resolve().parents)
    queue = deque([root])
    for _ in range(MAX_FOLDERS):
        if not queue:
            return
        folder = queue.popleft()
        parts = folder.relative_to(root).parts
        with suppress(OSError, StartupError):  # one unreadable folder hides no other
            if folder.name.startswith(hub.REPO_PREFIX) and (folder / "snapshots").is_dir():
                yield from (((*parts, name), path) for name, path in scan_repo(hub.Repo(folder)).items())
                continue
            is_model = is_whole(folder)
            if is_model:
                yield parts or (root.name,), folder
            if folder.resolve() in seen:
                continue
            seen.add(folder.resolve())
            paths = sorted(folder / name for name in os.listdir(folder) if not name.startswith("."))
            for name in gguf_names.models_among(path.name for path in paths if os.path.isfile(path)):
                if not gguf_names.is_helper(folder / name):
                    yield (*parts, name), folder / name
            # A model's subfolders are its own parts, such as the dense layers of an embedder.
            if len(parts) < MAX_DEPTH and (folder == root or not is_model):
                queue.extend(filter(os.path.isdir, paths))


def _endings(parts: _Parts) -> list[str]:
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
