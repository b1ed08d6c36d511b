"""Downloads a model from the Hugging Face Hub, once its config or header shows that it can run and will fit."""

import glob
import logging
import tempfile
import time
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Protocol, TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.models import fit
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import require_kind
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.store import hub
from warmlm.models.store.blobs import Blob, Cancelled, SilentBar, fetch_blobs, is_served_over_http
from warmlm.models.store.matching import UnknownModel
from warmlm.models.store.names import canonical_name, split_name
from warmlm.models.store.needs import Needs, Progress
from warmlm.models.store.runnable import refuse_unrunnable, refuse_unrunnable_gguf

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 8, 15)  # the wait before each new try, while the server says that it is busy
_DESCRIBING_FILES = ("config.json", "hf_quant_config.json", "modules.json")  # these say what a model is
_Result = TypeVar("_Result", covariant=True)


class Download(Protocol[_Result]):
    def run(self) -> _Result: ...

    def explain(self, error: BaseException, status: int) -> StartupError:
        """Return the error to report. `status` is the HTTP status that caused it, or 0."""


def download_model(name: str, revision: str | None, needs: Needs, progress: Progress | None = None) -> Path:
    """Download a model, and return its folder or its GGUF file. An interrupted download goes on where it stopped."""
    if hub.cached_repo(name).folder.is_relative_to(machine.NOWHERE):
        raise StartupError(f"there is no home folder to download {name} to; set HF_HOME, or give --cache-dir.")
    return with_retries(_Download(name, revision, needs, progress))


def with_retries(download: Download[_Result]) -> _Result:
    waits = list(RETRY_SECONDS)
    while True:
        try:
            return download.run()
        except Cancelled as cancelled:
            raise cancelled.reason from None
        except StartupError:
            raise
        except Exception as error:
            # When huggingface_hub can't fetch a file, it reports that the cache lacks it, and gives the cause.
            cause = error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
            if not (waits and (status == 429 or status >= 500)):
                raise download.explain(cause, status) from None
        log.warning("the server answered %d, so the download is tried again in %g s", status, waits[0])
        time.sleep(waits.pop(0))


def check_gguf(name: str, parts: list[Blob], headers: dict[str, str], needs: Needs) -> None:
    """Refuse a GGUF model that can't run or fit. Only its header is fetched."""
    from warmlm.models.checkpoint.gguf import remote  # the gguf package is slow to import
    from warmlm.models.checkpoint.gguf.header import BadHeader

    try:
        source = remote.fetch_source({part.url: part.size for part in parts}, headers)
    except BadHeader as error:
        raise StartupError(f"the GGUF file of {name} {error}.") from None
    refuse_unrunnable_gguf(name, source)
    if needs.memory_limit:
        backend = needs.backend()
        nbytes = remote.bytes_once_loaded(source, sum(part.size for part in parts), backend)
        experts = remote.experts_of(source, nbytes)
        largest = max(source.tensors.values(), key=lambda tensor: tensor.nbytes, default=None)
        bits = gguf_names.bits_of(largest.type) if largest else None
        bits = gguf_names.bits_of(gguf_names.tag_of(parts[0].name)) or bits  # the registry's blobs have no tags
        fit.refuse_download_if_too_large(name, nbytes, backend.memory_within(needs.memory_limit), bits, experts)


def check_config(repo: str, commit: str | None, files: Collection[str], needs: Needs) -> ModelConfig:
    """Fetch the config of a safetensors model, and refuse one that can't run. It leaves nothing in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        for path in set(_DESCRIBING_FILES).intersection(files):
            HfApi().hf_hub_download(repo, path, revision=commit, local_dir=folder, tqdm_class=SilentBar)
        checkpoint = FolderCheckpoint(repo, Path(folder), needs.overrides)
        refuse_unrunnable(checkpoint)
        require_kind(checkpoint, checkpoint.kind)
    return checkpoint.config


class _Download:
    def __init__(self, name: str, revision: str | None, needs: Needs, progress: Progress | None) -> None:
        self._name = canonical_name(name)
        self._repo, self._tag = split_name(name)
        self._revision = revision
        self._needs = needs
        self._progress = progress
        self._api = HfApi()

    def run(self) -> Path:
        info = self._api.model_info(self._repo, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        tree = self._api.list_repo_tree(self._repo, revision=self._revision, recursive=True)
        files = {each.path: each for each in tree if isinstance(each, RepoFile)}
        weights = [file for path, file in files.items() if self._needs.weights and fnmatch(path, hub.WEIGHT_FILES)]
        if self._tag or (self._needs.weights and not weights and gguf_names.models_among(files)):
            first = gguf_names.choose(self._repo, files, self._tag)
            parts = [files[part] for part in gguf_names.parts_of(first) if part in files]
            commit = self._served_commit(first)
            check_gguf(self._name, [self._blob(commit, part) for part in parts], build_hf_headers(), self._needs)
            return self._fetch(commit, [part.path for part in parts], parts) / first

        wanted = hub.model_files(files, weights=self._needs.weights)
        if self._needs.weights and not (weights and "config.json" in files):
            raise StartupError(f"{self._repo} lacks config.json or its model*.safetensors files, so MLX can't load it.")
        if not wanted:
            raise StartupError(f"{self._repo} has no configuration or tokenizer.")
        commit = self._served_commit(wanted[0])
        if weights:
            parameters = info.safetensors.total if info.safetensors else None
            self._check_folder(commit, wanted, sum(file.size for file in weights), parameters)
        return self._fetch(commit, wanted, weights)

    def explain(self, error: BaseException, status: int) -> StartupError:
        repo = self._repo
        if isinstance(error, errors.GatedRepoError):
            advice = f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
            return StartupError(f"{repo} is gated; {advice}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return StartupError(f"{repo} has no revision {self._revision}.")
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            advice = "check the spelling, or run `hf auth login`"
            return UnknownModel(f"{repo} is not a folder or a public model on the Hub; {advice}.")
        if isinstance(error, httpx.TransportError | errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
            state = "only partly downloaded" if hub.cached_repo(repo).folder.exists() else "not downloaded yet"
            return UnknownModel(
                f"{repo} is {state}, and the Hub can't be reached; check the network.", is_certain=False
            )
        return StartupError(f"downloading {repo} failed: {one_line(error)}.")

    def _blob(self, commit: str, file: RepoFile) -> Blob:
        sha256 = file.lfs.sha256 if file.lfs else file.blob_id
        url = hf_hub_url(self._repo, file.path, revision=commit)
        return Blob(file.path, url, file.size, sha256, hub.cached_repo(self._repo).folder / "blobs" / sha256)

    def _served_commit(self, path: str) -> str:
        """Return the commit that a file comes from. A mirror's description of a model may name one that it lacks."""
        return str(get_hf_file_metadata(hf_hub_url(self._repo, path, revision=self._revision)).commit_hash)

    def _fetch(self, commit: str, wanted: list[str], large: list[RepoFile]) -> Path:
        """Download files, and return their snapshot. The revision points to it only once they are all there."""
        repo = hub.cached_repo(self._repo)
        # huggingface_hub would start each of these again from nothing after an interruption.
        resumable = [file for file in large if file.lfs and is_served_over_http(file.size)]
        fetch_blobs(
            self._repo,
            [self._blob(commit, file) for file in resumable],
            repo.folder / "blobs",
            build_hf_headers(),
            self._progress,
            other_bytes=sum(file.size for file in large if file not in resumable),
            when_full="make room there, or set HF_HUB_CACHE",
        )
        patterns = [glob.escape(path) for path in wanted]
        self._api.snapshot_download(self._repo, revision=commit, allow_patterns=patterns, tqdm_class=SilentBar)
        for path in wanted:  # if the Hub fails, that call returns an unfinished snapshot in silence, and this raises
            self._api.hf_hub_download(self._repo, path, revision=commit, tqdm_class=SilentBar)
        snapshot = repo.folder / "snapshots" / commit
        if repo.snapshot(self._revision) != snapshot:
            ref = repo.ref(self._revision)
            ref.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=repo.folder) as scratch:  # so that no reader sees an empty ref
                Path(scratch, "ref").write_text(commit)
                Path(scratch, "ref").replace(ref)
        return snapshot

    def _check_folder(self, commit: str, wanted: list[str], nbytes: int, parameters: int | None) -> None:
        needs = self._needs
        config = check_config(self._repo, commit, wanted, needs)
        if needs.memory_limit:
            bits = needs.quantize if config.quantized_bits is None else config.quantized_bits
            nbytes = fit.bytes_once_loaded(config, nbytes, parameters, needs.quantize)
            experts = fit.stated_experts(config, nbytes, needs.quantize)
            fit.refuse_download_if_too_large(
                self._name, nbytes, needs.backend().memory_within(needs.memory_limit), bits, experts
            )
