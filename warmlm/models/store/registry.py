"""Downloads a model from Ollama's registry, into a store of our own that is laid out as Ollama's is.

The protocol is the pulling half of OCI's: a manifest lists layers, and each layer is a blob that is named by its hash.
"""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.modelfile import read_modelfile
from warmlm.models.store import ollama
from warmlm.models.store.blobs import Blob, fetch_blobs
from warmlm.models.store.download import check_gguf, with_retries
from warmlm.models.store.matching import UnknownModel
from warmlm.models.store.needs import Needs, Progress
from warmlm.version import VERSION

ADDRESS_VARIABLE = "WARMLM_OLLAMA_REGISTRY"  # a URL, or "off"
_HEADERS = {"User-Agent": f"warmlm/{VERSION}"}  # the Hub's token is never among them
_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_MAX_MANIFEST_BYTES = 2**22
_MAX_SMALL_BYTES = 2**24  # of any layer but the weights


def pull_model(name: str, cache_root: Path, needs: Needs, progress: Progress | None = None) -> str:
    """Download a model or its update, and return its name. An interrupted download goes on where it stopped."""
    address = (os.environ.get(ADDRESS_VARIABLE) or f"https://{ollama.REGISTRY_HOST}").rstrip("/")
    place = ollama.place_of(name)
    if not place:
        raise UnknownModel(f"{name[:100]!r} is not a folder or a model's name; check the spelling.")
    if "/" not in place.name:
        place = place._replace(model=place.model.lower())  # as all the names in Ollama's library are
    if place.tag.lower().rpartition("-")[2] == "cloud":
        raise StartupError(
            f"{place.name} runs only in Ollama's cloud, and has no weights to download; pick another tag."
        )
    if address == "off":
        raise UnknownModel(f"{place.name} is not on this machine, and {ADDRESS_VARIABLE} is off.")
    with_retries(_Pull(address, place, ollama.OwnStore(cache_root), needs, progress))
    return place.name


class _Pull:
    def __init__(
        self, address: str, place: ollama.Place, store: ollama.OwnStore, needs: Needs, progress: Progress | None
    ) -> None:
        self._url = f"{address}/v2/{place.namespace}/{place.model}"
        self._place = place
        self._name = place.name
        self._store = store
        self._needs = needs
        self._progress = progress

    def run(self) -> None:
        manifest = self._fetch_manifest()
        blobs = {role: self._blob(role, layer) for role, layer in ollama.layers_of(manifest).items()}
        if "model" not in blobs:
            raise StartupError(f"{self._name} has no GGUF weights, so it is for Ollama's cloud or its MLX engine.")
        if self._is_here(blobs):
            return
        self._check(blobs)
        self._store.begin(self._place, manifest)
        advice = "make room there, or give --cache-dir"
        fetch_blobs(
            self._name, list(blobs.values()), blobs["model"].path.parent, _HEADERS, self._progress, when_full=advice
        )
        self._store.finish(self._place, manifest)

    def explain(self, error: BaseException, status: int) -> StartupError:
        if status in (401, 403, 404):
            advice = "see https://ollama.com/search for its names and tags, or try `warmlm search`"
            return UnknownModel(f"{self._name} is not a public model in Ollama's registry; {advice}.")
        if isinstance(error, httpx.TransportError | errors.OfflineModeIsEnabled):
            return UnknownModel(f"can't pull {self._name}, since Ollama's registry can't be reached.", is_certain=False)
        reason = f"Ollama's registry answered {status}" if status else one_line(error)
        return StartupError(f"downloading {self._name} failed: {reason}.")

    def _fetch_manifest(self) -> JsonObject:
        url = f"{self._url}/manifests/{self._place.tag}"
        headers = {**_HEADERS, "Accept": _MANIFEST_TYPE}
        data = bytearray()
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > _MAX_MANIFEST_BYTES:
                    raise ValueError(f"its manifest has over {_MAX_MANIFEST_BYTES} bytes")
        try:
            manifest = json.loads(data)
        except (ValueError, RecursionError):
            manifest = None
        if not isinstance(manifest, dict):
            raise ValueError("the registry sent something that is not a manifest")
        return manifest

    def _blob(self, role: str, layer: JsonObject) -> Blob:
        sha256 = ollama.hash_of(layer)
        size = layer.get("size")
        if not sha256 or type(size) is not int or size < 0:
            raise ValueError(f"its manifest gives its {role} layer no valid digest and size")
        if role == "adapter":
            raise ValueError("it has a GGUF adapter, which warmlm does not read")
        if role != "model" and size > _MAX_SMALL_BYTES:
            raise ValueError(f"its {role} layer has over {_MAX_SMALL_BYTES} bytes")
        path = ollama.blob_path(self._store.folder, sha256)
        return Blob(f"its {role} layer", f"{self._url}/blobs/sha256:{sha256}", size, sha256, path)

    def _is_here(self, blobs: dict[str, Blob]) -> bool:
        """Return whether the name means this version already, in our store or in Ollama's."""
        manifest = ollama.find_manifest(self._name, self._store.cache_root)
        try:
            present = ollama.blobs_of(manifest) if manifest else {}
        except StartupError:
            return False
        names = {role: path.name for role, path in present.items() if os.path.isfile(path)}
        return names == {role: blob.path.name for role, blob in blobs.items()}

    def _check(self, blobs: dict[str, Blob]) -> None:
        """Refuse a model from its Modelfile or its GGUF header. A refused model leaves nothing in the store."""
        with tempfile.TemporaryDirectory() as folder:
            small = {role: replace(blob, path=Path(folder, role)) for role, blob in blobs.items() if role != "model"}
            fetch_blobs(self._name, list(small.values()), Path(folder), _HEADERS, None)
            layers = {role: blob.path for role, blob in small.items()}
            read_modelfile(self._name, layers, read_json(Path(folder, "config")))
        check_gguf(self._name, [blobs["model"]], _HEADERS, self._needs)
