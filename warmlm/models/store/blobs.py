"""Downloads large files that are known by their hash, with progress and resumption."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]

from warmlm.errors import StartupError
from warmlm.models import fit
from warmlm.models.store.needs import Progress


@dataclass(frozen=True)
class Blob:
    name: str  # for messages
    url: str
    size: int
    sha256: str
    path: Path  # where it goes

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".part")

    def bytes_here(self) -> int:
        return next((path.stat().st_size for path in (self.path, self.partial) if path.exists()), 0)


def fetch_blobs(
    model: str,
    blobs: list[Blob],
    folder: Path,
    headers: dict[str, str],
    progress: Progress | None,
    *,
    other_bytes: int = 0,
    when_full: str = "make room there",
) -> None:
    """Fetch the blobs that are not in their folder yet. `other_bytes` are those that the caller will fetch itself."""
    folder.mkdir(parents=True, exist_ok=True)
    here = {blob.path: blob.bytes_here() for blob in blobs}
    total = sum({blob.path: blob.size for blob in blobs}.values()) + other_bytes
    needed = total - sum(here.values())
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StartupError(
            f"{model} needs {fit.readable_size(needed)} of disk, and {folder.parent.parent} has "
            f"{fit.readable_size(free)} free; {when_full}."
        )

    def report(blob: Blob, nbytes: int) -> None:
        here[blob.path] = nbytes
        if progress:
            progress(sum(here.values()), total)

    for blob in blobs:
        lock = blob.path.with_suffix(".lock")
        with WeakFileLock(lock):
            if not blob.path.exists():
                _fetch_blob(blob, headers, report)
        lock.unlink(missing_ok=True)
    if progress:
        progress(total, total)


def _fetch_blob(blob: Blob, headers: dict[str, str], report: Callable[[Blob, int], None]) -> None:
    with blob.partial.open("ab") as stream:

        class Reporting(SilentBar):
            def update(self, n: float | None = 1) -> None:
                nbytes = stream.tell() + max(0, int(n or 0))  # it is called before a chunk is written
                if nbytes > blob.size:
                    raise OSError(f"{blob.name} is longer than its stated size")
                try:
                    report(blob, nbytes)
                except Exception as error:
                    raise Cancelled(error) from None

        if stream.tell() < blob.size:
            http_get(
                blob.url,
                stream,
                resume_size=stream.tell(),
                headers=headers,
                expected_size=blob.size if is_served_over_http(blob.size) else None,  # or it refuses any server's file
                displayed_filename=blob.name,
                tqdm_class=Reporting,
            )
    with blob.partial.open("rb") as whole:
        intact = hashlib.file_digest(whole, "sha256").hexdigest() == blob.sha256
    if not intact:
        blob.partial.unlink()
        raise OSError(f"{blob.name} arrived damaged; try again")
    blob.partial.rename(blob.path)


def is_served_over_http(size: int) -> bool:
    """The Hub serves its very largest files only over Xet."""
    return size <= constants.MAX_HTTP_DOWNLOAD_SIZE


class SilentBar(tqdm):
    """A progress bar that draws nothing."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **{**options, "disable": True})  # type: ignore[no-untyped-call]


class Cancelled(BaseException):
    """Carries what a progress callback raised past the handlers of network errors."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason
