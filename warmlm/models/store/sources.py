"""Chooses where a name is downloaded from: the Hub, or Ollama's registry."""

from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.store import hub, ollama
from warmlm.models.store.matching import UnknownModel
from warmlm.models.store.names import OLLAMA_PREFIX, names_hub, names_ollama, split_name
from warmlm.models.store.needs import Needs, Progress


def fetch(
    name: str, revision: str | None, needs: Needs, cache_root: Path, progress: Progress | None = None
) -> Path | str:
    """Download a model from where its name says. Return its files in the Hub's cache, or else its name of Ollama's."""
    from warmlm.models.store import registry  # these import huggingface_hub, which is slow
    from warmlm.models.store.download import download_model

    repo_name, tag = split_name(name)
    if is_in_registry(name, cache_root):
        if revision:
            raise StartupError(f"--revision is for a Hub id, and {name} is a name of Ollama's; give it a tag.")
        return registry.pull_model(name, cache_root, needs, progress)
    if repo_name.count("/") > 1:
        raise StartupError(f"{name} is not a model's main page; give owner/name, and any branch as --revision.")
    try:
        return download_model(name, revision, needs, progress)
    except UnknownModel as error:
        if names_hub(name) or revision or not error.is_certain:
            raise
        # A private repository looks like a missing one. A stranger's model must not stand in for it, so only a name
        # whose tag is not a GGUF file's is looked for in the registry.
        if not tag or gguf_names.is_file_tag(tag):
            raise UnknownModel(f"{error} For a model of Ollama's, put {OLLAMA_PREFIX} before its name.") from None
        try:
            return registry.pull_model(name, cache_root, needs, progress)
        except UnknownModel as second:
            raise UnknownModel(f"{error} Also, {second}") from None


def is_in_registry(name: str, cache_root: Path) -> bool:
    """Return whether a name stands for a model in Ollama's registry. One without a host may be a Hub id too."""
    repo_name, _ = split_name(name)
    if names_ollama(name) or names_hub(name) or hub.has_repo(repo_name):
        return names_ollama(name)
    place = ollama.place_of(name)
    came_from_there = place and (
        place in ollama.OwnStore(cache_root).places() or ollama.find_manifest(place.name, cache_root)
    )
    return "/" not in repo_name or bool(came_from_there)
