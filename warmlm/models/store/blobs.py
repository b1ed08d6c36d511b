"""Downloads a repository's large files into the Hugging Face cache, with progress and resumption."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import WeakFileLock, build_hf_headers, tqdm  # type: ignore[attr-defined]

from warmlm.errors import StartupError
from warmlm.models import fit

Progress = Callable[[int, int], None]  # takes the bytes that are here, and those of the whole download


def fetch_large_files(repo: str, commit: str, files: list[RepoFile], blobs: Path, progress: Progress | None) -> None:
    """Put files into the cache's blobs. huggingface_hub would start each again from nothing after an interruption."""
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


def unfinished_blobs(blobs: Path) -> list[Path]:
    return list(blobs.glob("*.part"))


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


class SilentBar(tqdm):
    """A progress bar that draws nothing."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **{**options, "disable": True})  # type: ignore[no-untyped-call]


class Cancelled(BaseException):
    """Carries what a progress callback raised past the handlers of network errors."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


def _reporting_bar(progress: Progress, done: int, total: int) -> type[tqdm]:
    """Return a class of progress bar that adds the bytes of every file to one count, and reports that."""

    class Reporting(SilentBar):
        def update(self, n: float | None = 1) -> None:
            nonlocal done
            done += int(n or 0)
            try:
                progress(done, total)
            except Exception as error:
                raise Cancelled(error) from None

    return Reporting
