"""Finds a model in the Hugging Face cache, or downloads it once the Hub's metadata shows that it will fit."""

import glob
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from warmlm.errors import StartupError, one_line
from warmlm.models import fit
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.safetensors import SMALL_FILES, is_whole
from warmlm.models.store.download import Cancelled, Progress, SilentBar, fetch_large_files

if TYPE_CHECKING:
    from warmlm.kernels.backend import Backend

_WEIGHT_FILES = "model*.safetensors"
_DENSE_FILES = "*_Dense/model.safetensors"  # the layers that some embedding models apply after pooling


@dataclass(frozen=True)
class Limits:
    """What a model has to fit in."""

    memory_limit: int | None = None
    quantize: int | None = None
    device: str = "auto"


def find_download(repo: str, revision: str | None, *, weights: bool = True) -> Path | None:
    """Return the folder of a finished download. It needs no network, so a model never changes unasked."""
    with suppress(OSError, ValueError):
        patterns = _patterns(weights)
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, local_files_only=True))
        if is_whole(folder) if weights else (folder / "tokenizer_config.json").exists():
            return folder
    return None


def fetch_missing_template(repo: str, folder: Path) -> None:
    """Ask the Hub once for a chat template that another program's download left out. Offline, it stays missing."""
    if any(folder.glob("chat_template.*")) or "chat_template" in read_json(folder / "tokenizer_config.json"):
        return
    try:
        get_cached_repo_tree(repo, revision=folder.name)  # with this listing, `find_download` has seen every file
    except (OSError, errors.CachedRepoTreeNotFoundError):
        with suppress(Exception):
            snapshot_download(repo, revision=folder.name, allow_patterns=["chat_template.*"], tqdm_class=SilentBar)


def downloaded_ggufs(repo: str, revision: str | None = None) -> list[Path]:
    """Return the first file of each GGUF model that is wholly downloaded, from the newest snapshot that has it."""
    snapshots = sorted(repo_folder(repo).glob("snapshots/*"), key=lambda folder: folder.stat().st_mtime)
    if revision:
        try:
            snapshots = [Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))]
        except (OSError, ValueError):
            return []
    found: dict[str, Path] = {}
    for snapshot in snapshots:
        present = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
        whole = [name for name in gguf_names.models_among(present) if present.issuperset(gguf_names.parts_of(name))]
        found |= {name: snapshot / name for name in whole}
    return [file for file in found.values() if not gguf_names.is_helper(file)]


def split_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the GGUF tag in a name such as owner/repo:Q4_K_M, which may start with hf.co/."""
    repo, _, tag = name.removeprefix("hf.co/").removeprefix("huggingface.co/").partition(":")
    return repo, None if tag in ("", "latest") else tag


def download(
    name: str, revision: str | None, limits: Limits, *, weights: bool = True, progress: Progress | None = None
) -> Path:
    """Download a model, and return its folder or its GGUF file. An interrupted download goes on where it stopped."""
    repo, tag = split_name(name)
    try:
        api = HfApi()
        info = api.model_info(repo, revision=revision)
        tree = api.list_repo_tree(repo, revision=revision, recursive=True)
        files = {each.path: each for each in tree if isinstance(each, RepoFile)}
        large = [file for path, file in files.items() if weights and fnmatch(path, _WEIGHT_FILES)]
        patterns = _patterns(weights)
        entry = ""  # the file to open, if it is not the folder
        if tag or (weights and not large and gguf_names.models_among(files)):
            entry = gguf_names.choose(repo, files, tag)
            large = [files[part] for part in gguf_names.parts_of(entry) if part in files]
            patterns = [glob.escape(file.path) for file in large]
            _check_gguf_size(name, revision, large, limits)
        elif weights:
            if not large or "config.json" not in files:
                raise StartupError(f"{repo} lacks config.json or its model*.safetensors files, so MLX can't load it.")
            commit = _served_commit(repo, revision, "config.json")
            config = ModelConfig(read_json(Path(api.hf_hub_download(repo, "config.json", revision=commit))))
            config.check_format(name)
            _check_folder_size(name, large, info.safetensors.total if info.safetensors else None, config, limits)
        wanted = list(filter_repo_objects(files, allow_patterns=patterns))
        if not wanted:
            raise StartupError(f"{repo} has no configuration or tokenizer.")
        commit = _served_commit(repo, revision, wanted[0])
        fetch_large_files(repo, commit, large, repo_folder(repo) / "blobs", progress)
        # The large files are in the cache now, so this only links them.
        folder = Path(snapshot_download(repo, revision=commit, allow_patterns=patterns, tqdm_class=SilentBar))
        # Asking for a file by the branch's name records which commit that is, so that later starts need no network.
        api.hf_hub_download(repo, wanted[0], revision=revision, tqdm_class=SilentBar)
        return folder / entry
    except Cancelled as cancelled:
        raise cancelled.reason from None
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(_explain(repo, revision, error)) from None


def repo_folder(repo: str) -> Path:
    """Return the folder of the Hugging Face cache that holds every download from one repository."""
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo}".replace("/", "--")


def repo_of(folder: Path) -> str | None:
    """Return the repository that a folder in the Hugging Face cache is a snapshot of."""
    owner = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not owner.startswith("models--"):
        return None
    return owner.removeprefix("models--").replace("--", "/")


def downloaded_repos() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).expanduser().glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def _served_commit(repo: str, revision: str | None, path: str) -> str:
    """Return the commit that a file comes from. A mirror's description of a model may name one that it lacks."""
    return str(get_hf_file_metadata(hf_hub_url(repo, path, revision=revision)).commit_hash)


def _patterns(weights: bool) -> list[str]:
    return [*SMALL_FILES, _WEIGHT_FILES, _DENSE_FILES] if weights else list(SMALL_FILES)


def _check_folder_size(
    name: str, files: list[RepoFile], parameters: int | None, config: ModelConfig, limits: Limits
) -> None:
    nbytes = sum(file.size for file in files)
    bits = config.quantized_bits
    parameters = parameters or (nbytes if config.is_decoded else nbytes // 2)
    if limits.quantize and bits is None:
        bits = limits.quantize
        nbytes = fit.quantized_bytes(parameters, bits)
    elif config.is_decoded:
        nbytes = 2 * parameters
    if limits.memory_limit:
        fit.refuse_download_if_too_large(name, nbytes, _backend(limits).memory_within(limits.memory_limit), bits)


def _check_gguf_size(name: str, revision: str | None, parts: list[RepoFile], limits: Limits) -> None:
    if not limits.memory_limit:
        return
    backend = _backend(limits)
    limit = backend.memory_within(limits.memory_limit)
    bits = gguf_names.bits_of(gguf_names.tag_of(parts[0].path))
    nbytes = sum(part.size for part in parts)
    fit.refuse_download_if_too_large(name, nbytes, limit, bits)
    # Our kernels read the blocks as they are. MLX's formats take up to twice the room.
    if backend.tier is None and 2 * nbytes >= limit - fit.memory_margin(limit):
        from warmlm.models.checkpoint.gguf.remote import converted_bytes

        repo = split_name(name)[0]
        commit = _served_commit(repo, revision, parts[0].path)
        fit.refuse_download_if_too_large(name, sum(converted_bytes(repo, commit, part) for part in parts), limit, bits)


def _backend(limits: Limits) -> "Backend":
    from warmlm.kernels.backend import choose_backend  # MLX is slow to import

    return choose_backend(limits.device)


def _explain(repo: str, revision: str | None, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{repo} is gated; accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision}."
    if isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
        return f"{repo} is not a folder or a public model on the Hub; check the spelling, or run `hf auth login`."
    # The name is tested since the HTTP library differs between versions of huggingface_hub.
    is_network = any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
    if is_network or isinstance(cause, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        state = "only partly downloaded" if repo_folder(repo).exists() else "not downloaded yet"
        return f"{repo} is {state}, and the Hub can't be reached; check the network."
    return f"downloading {repo} failed: {one_line(error)}."
