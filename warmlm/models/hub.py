"""Finds a model in the Hugging Face cache, or downloads it once the Hub's metadata shows that it will fit."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, hf_hub_url, snapshot_download
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import WeakFileLock, build_hf_headers, tqdm  # type: ignore[attr-defined]

from warmlm.errors import StartupError, one_line
from warmlm.models import fit
from warmlm.models.config import ModelConfig
from warmlm.models.files import read_json as read_json
from warmlm.models.folder import SMALL_FILES, is_whole

Progress = Callable[[int, int], None]  # takes the bytes that are here, and those of the whole download

_WEIGHT_FILES = "model*.safetensors"


@dataclass(frozen=True)
class Limits:
    """What a model has to fit in."""

    memory_limit: int | None = None
    quantize: int | None = None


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
            snapshot_download(repo, revision=folder.name, allow_patterns=["chat_template.*"], tqdm_class=_Silent)


def download(
    repo: str, revision: str | None, limits: Limits, *, weights: bool = True, progress: Progress | None = None
) -> Path:
    """Download a model and return its folder. A download that was interrupted goes on where it stopped."""
    try:
        api = HfApi()
        info = api.model_info(repo, revision=revision)
        listing = [each for each in api.list_repo_tree(repo, revision=info.sha) if isinstance(each, RepoFile)]
        large = [file for file in listing if weights and fnmatch(file.path, _WEIGHT_FILES)]
        if weights:
            if not large or not any(file.path == "config.json" for file in listing):
                raise StartupError(f"{repo} lacks config.json or its model*.safetensors files, so MLX can't load it.")
            config = ModelConfig(read_json(Path(api.hf_hub_download(repo, "config.json", revision=info.sha))))
            nbytes = sum(file.size for file in large)
            parameters = info.safetensors.total if info.safetensors else nbytes // 2
            _refuse_if_too_large(repo, nbytes, parameters, config.quantized_bits, limits)
        _fetch_large_files(repo, str(info.sha), large, progress)
        # The large files are in the cache now, so this only links them.
        return Path(snapshot_download(repo, revision=revision, allow_patterns=_patterns(weights), tqdm_class=_Silent))
    except _Cancelled as cancelled:
        raise cancelled.reason from None
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(_explain(repo, revision, error)) from None


def repo_folder(repo: str) -> Path:
    """Return the folder of the Hugging Face cache that holds every download from one repository."""
    return Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repo, repo_type="model")


def downloaded_repos() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).expanduser().glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def _patterns(weights: bool) -> list[str]:
    return [*SMALL_FILES, _WEIGHT_FILES] if weights else list(SMALL_FILES)


def _refuse_if_too_large(name: str, nbytes: int, parameters: int, bits: int | None, limits: Limits) -> None:
    if limits.quantize and bits is None:
        bits = limits.quantize
        nbytes = fit.quantized_bytes(parameters, bits)
    if limits.memory_limit:
        fit.refuse_download_if_too_large(name, nbytes, limits.memory_limit, bits)


def _fetch_large_files(repo: str, commit: str, files: list[RepoFile], progress: Progress | None) -> None:
    """Put files into the cache's blobs. huggingface_hub would start each again from nothing after an interruption."""
    blobs = repo_folder(repo) / "blobs"
    blobs.mkdir(parents=True, exist_ok=True)
    # Plain HTTP does not serve the very largest files, so those are left to huggingface_hub.
    by_hash = {file.lfs.sha256: file for file in files if file.lfs and file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE}
    total = sum(file.size for file in files)
    done = sum(path.stat().st_size for sha in by_hash for path in blobs.glob(f"{sha}*") if path.suffix in ("", ".part"))
    free = shutil.disk_usage(blobs).free
    if total - done > free:
        raise StartupError(
            f"{repo} needs {fit.readable_size(total - done)} of disk, and {blobs.parent.parent} has "
            f"{fit.readable_size(free)} free; make room there, or set HF_HUB_CACHE."
        )
    bar = _reporting_bar(progress, done, total) if progress else None
    for sha, file in by_hash.items():
        with WeakFileLock(blobs / f"{sha}.lock"):
            if not (blobs / sha).exists():
                _fetch_blob(hf_hub_url(repo, file.path, revision=commit), file, blobs / sha, bar)
        (blobs / f"{sha}.lock").unlink(missing_ok=True)
    if progress:
        progress(total, total)


def _fetch_blob(url: str, file: RepoFile, blob: Path, bar: type[tqdm] | None) -> None:
    partial = blob.with_suffix(".part")
    with partial.open("ab") as stream:
        http_get(
            url,
            stream,
            resume_size=stream.tell(),
            headers=build_hf_headers(),
            expected_size=file.size,
            displayed_filename=file.path,
            tqdm_class=bar,
        )
    with partial.open("rb") as stream:
        intact = hashlib.file_digest(stream, "sha256").hexdigest() == blob.name
    if not intact:
        partial.unlink()
        raise OSError(f"{file.path} arrived damaged; try again")
    partial.rename(blob)


class _Silent(tqdm):
    """A progress bar that draws nothing."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **{**options, "disable": True})  # type: ignore[no-untyped-call]


class _Cancelled(BaseException):
    """Carries what a progress callback raised past the handlers of network errors."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


def _reporting_bar(progress: Progress, done: int, total: int) -> type[tqdm]:
    """Return a class of progress bar that adds the bytes of every file to one count, and reports that."""

    class Reporting(_Silent):
        def update(self, n: float | None = 1) -> None:
            nonlocal done
            done += int(n or 0)
            try:
                progress(done, total)
            except Exception as error:
                raise _Cancelled(error) from None

    return Reporting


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


def find_folder(name: str, revision: str | None = None, *, weights: bool = True) -> Path:  # until its callers move
    from warmlm.models.locate import open_checkpoint

    return open_checkpoint(name, revision=revision, weights=weights).path
