"""Downloads a model from the Hugging Face Hub, once its config or header shows that it can run and will fit."""

import glob
import logging
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from warmlm.errors import StartupError, one_line
from warmlm.models import fit
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import require_kind
from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.store import hub
from warmlm.models.store.blobs import Cancelled, Progress, SilentBar, fetch_large_files
from warmlm.models.store.names import canonical_name, split_name
from warmlm.models.store.runnable import refuse_unrunnable, refuse_unrunnable_gguf

if TYPE_CHECKING:
    from warmlm.kernels.backend import Backend

log = logging.getLogger(__name__)

RETRY_SECONDS = (1, 2, 4, 8, 15)  # the wait before each new try, while the Hub says that it is busy
_DESCRIBING_FILES = ("config.json", "hf_quant_config.json", "modules.json")  # these say what a model is


@dataclass(frozen=True)
class Needs:
    """How a model will be served, which decides what is fetched and what is refused."""

    memory_limit: int | None = None
    quantize: int | None = None
    device: str = "auto"
    overrides: Mapping[str, object] = field(default_factory=dict)
    weights: bool = True  # if not, only the config and the tokenizer are fetched


def download_model(name: str, revision: str | None, needs: Needs, progress: Progress | None = None) -> Path:
    """Download a model, and return its folder or its GGUF file. An interrupted download goes on where it stopped."""
    download = _Download(name, revision, needs, progress)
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
                raise StartupError(download.explain(cause, status)) from None
        log.warning("the Hub answered %d, so the download is tried again in %g s", status, waits[0])
        time.sleep(waits.pop(0))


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
            self._check_gguf(commit, parts)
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

    def explain(self, error: BaseException, status: int) -> str:
        repo = self._repo
        if isinstance(error, errors.GatedRepoError):
            return f"{repo} is gated; accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{repo} has no revision {self._revision}."
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            return f"{repo} is not a folder or a public model on the Hub; check the spelling, or run `hf auth login`."
        if isinstance(error, httpx.TransportError | errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
            state = "only partly downloaded" if hub.cached_repo(repo).folder.exists() else "not downloaded yet"
            return f"{repo} is {state}, and the Hub can't be reached; check the network."
        return f"downloading {repo} failed: {one_line(error)}."

    def _served_commit(self, path: str) -> str:
        """Return the commit that a file comes from. A mirror's description of a model may name one that it lacks."""
        return str(get_hf_file_metadata(hf_hub_url(self._repo, path, revision=self._revision)).commit_hash)

    def _fetch(self, commit: str, wanted: list[str], large: list[RepoFile]) -> Path:
        """Download files, and return their snapshot. The revision points to it only once they are all there."""
        repo = hub.cached_repo(self._repo)
        fetch_large_files(self._repo, commit, large, repo.folder / "blobs", self._progress)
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
        with tempfile.TemporaryDirectory() as folder:  # so that a refused model leaves nothing in the cache
            for path in set(_DESCRIBING_FILES).intersection(wanted):
                self._api.hf_hub_download(self._repo, path, revision=commit, local_dir=folder, tqdm_class=SilentBar)
            checkpoint = FolderCheckpoint(self._name, Path(folder), self._needs.overrides)
            refuse_unrunnable(checkpoint)
            require_kind(checkpoint, checkpoint.kind)
        config = checkpoint.config
        bits = config.quantized_bits
        parameters = parameters or (nbytes if config.is_decoded else nbytes // 2)
        if self._needs.quantize and bits is None:
            bits = self._needs.quantize
            nbytes = fit.quantized_bytes(parameters, bits)
        elif config.is_decoded:
            nbytes = 2 * parameters
        if self._needs.memory_limit:
            limit = self._backend().memory_within(self._needs.memory_limit)
            fit.refuse_download_if_too_large(self._name, nbytes, limit, bits)

    def _check_gguf(self, commit: str, parts: list[RepoFile]) -> None:
        from warmlm.models.checkpoint.gguf import remote  # the gguf package is slow to import

        source = remote.read_source(self._repo, commit, parts)
        refuse_unrunnable_gguf(self._name, source)
        if self._needs.memory_limit:
            backend = self._backend()
            # Our kernels read the blocks as they are. MLX's formats take up to twice the room.
            nbytes = sum(part.size for part in parts) if backend.tier else remote.converted_bytes(source)
            bits = gguf_names.bits_of(gguf_names.tag_of(parts[0].path))
            fit.refuse_download_if_too_large(self._name, nbytes, backend.memory_within(self._needs.memory_limit), bits)

    def _backend(self) -> "Backend":
        from warmlm.kernels.backend import choose_backend  # MLX is slow to import

        return choose_backend(self._needs.device)
