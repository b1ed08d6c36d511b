"""Searches the Hub for models that warmlm can run, and says whether each fits this machine."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from typing import TypeVar

from huggingface_hub import HfApi, ModelInfo, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from warmlm.errors import StartupError, one_line
from warmlm.kernels.backend import Backend
from warmlm.models import fit
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.gguf import remote
from warmlm.models.checkpoint.gguf.architectures import ARCHITECTURES
from warmlm.models.store import hub
from warmlm.models.store.download import check_config
from warmlm.models.store.needs import Needs
from warmlm.models.store.runnable import has_family

SECONDS = 20  # for a whole search
MAX_RESULTS = 20  # repositories that are looked into
_LISTED = 50  # repositories that each of the two queries asks for
_MAX_FILES = 1000  # of one repository, which is one page of the Hub's listing
_TASKS = (
    *(None, "text-generation", "image-text-to-text", "any-to-any"),
    *("feature-extraction", "sentence-similarity", "text-ranking", "text-classification"),
)
_GGUF_TAGS = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32")  # the best first
_SMALLER_GGUF_TAGS = ("Q3_K_M", "Q2_K")  # for a model whose usual file does not fit

# Chat models that unsloth publishes as GGUF and mlx-community in MLX's format, with their billions of parameters.
_SUGGESTED = {
    "Qwen3-30B-A3B-Instruct-2507": 30.5,
    "Qwen3-14B": 14.8,
    "Qwen3-8B": 8.2,
    "Qwen3-4B-Instruct-2507": 4.0,
    "Llama-3.2-3B-Instruct": 3.2,
    "Qwen3-1.7B": 1.7,
    "Llama-3.2-1B-Instruct": 1.2,
    "Qwen3-0.6B": 0.6,
}
_SUGGESTIONS = 5
_Q4_K_M_BITS = 5  # for each weight, with its scales

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Found:
    name: str  # as `warmlm pull` takes it
    form: str
    nbytes: int  # of the weights' files
    fits: str  # "yes", "no", "maybe", "with --quantize 4" or "with experts on disk"
    downloads: int | None = None  # in the last 30 days
    is_gated: bool = False


class Search:
    def __init__(self, backend: Backend, memory_limit: int) -> None:
        self._backend = backend
        self._best_form = "mlx" if backend.name == "metal" else "gguf"  # as the Hub's tags have it
        self.memory_limit = backend.memory_within(memory_limit)
        self.unanswered = 0  # the repositories that the last search could not look into

    def suggest(self) -> list[Found]:
        """Return the largest of some well-known models that leave room for conversations. Their sizes are estimates."""
        found = []
        for model, billions in _SUGGESTED.items():
            parameters = int(billions * 1e9)
            if self._best_form == "mlx":
                each = Found(f"mlx-community/{model}-4bit", "MLX", fit.quantized_bytes(parameters, 4), "yes")
            else:
                each = Found(f"unsloth/{model}-GGUF:Q4_K_M", "GGUF", parameters * _Q4_K_M_BITS // 8, "yes")
            if self._fits(each.nbytes * 3 // 2):
                found.append(each)
        return found[:_SUGGESTIONS]

    def find(self, words: str) -> list[Found]:
        """Return what can run. What fits comes first, then the form that suits this machine, then the most popular."""
        deadline = time.monotonic() + SECONDS
        queries = _run_until(deadline, [partial(_list, words, form) for form in (self._best_form, None)])
        if not all(query.done() for query in queries):
            raise StartupError(f"the Hub did not answer the search in {SECONDS} s; check the network.")
        try:
            suited, others = (query.result() for query in queries)
        except Exception as error:
            raise StartupError(f"can't search the Hub: {one_line(error).rstrip('.')}.") from None
        by_id = {info.id: info for info in [*suited[: MAX_RESULTS // 2], *others, *suited]}
        chosen = list(by_id.values())[:MAX_RESULTS]
        looks = _run_until(deadline, [partial(self._describe, info) for info in chosen])
        answers = [look.result() for look in looks if look.done() and not look.exception()]
        self.unanswered = len(looks) - len(answers)
        return sorted(filter(None, answers), key=self._rank)

    def _rank(self, found: Found) -> tuple[bool, bool, int]:
        return found.fits == "no", found.form.lower() != self._best_form, -(found.downloads or 0)

    def _describe(self, info: ModelInfo) -> Found | None:
        """Look at a repository's files. The Hub's counts of parameters give no size for a quantised model."""
        tree = islice(HfApi().list_repo_tree(info.id, recursive=True), _MAX_FILES)
        sizes = {each.path: int(each.size) for each in tree if isinstance(each, RepoFile)}
        return self._describe_gguf(info, sizes) if _has_gguf(info) else self._describe_folder(info, sizes)

    def _describe_gguf(self, info: ModelInfo, sizes: dict[str, int]) -> Found | None:
        files = gguf_names.models_among(sizes)
        tagged = (gguf_names.with_tag(files, tag) for tag in (*_GGUF_TAGS, *_SMALLER_GGUF_TAGS))
        choices = [min(matches, key=len) for matches in tagged if matches]
        if not choices:
            return None
        parts = {file: {part: sizes.get(part, 0) for part in gguf_names.parts_of(file)} for file in choices}
        file = next((each for each in choices if self._fits(sum(parts[each].values()))), choices[0])
        nbytes = sum(parts[file].values())
        if self._fits(nbytes):
            # Without our kernels, the blocks are converted to MLX's formats, which take up to twice the room.
            fits = "yes" if self._backend.tier or self._fits(2 * nbytes) else "maybe"
        else:
            fits = "with experts on disk" if self._fits_without_experts(info, parts[file]) else "no"
        return _found(info, f"{info.id}:{gguf_names.own_tag(file, files)}", "GGUF", nbytes, fits)

    def _fits_without_experts(self, info: ModelInfo, parts: dict[str, int]) -> bool:
        """Read a GGUF model's headers, which alone give its experts' size. `parts` has the size of each file."""
        if info.gated or not ARCHITECTURES[(info.gguf or {})["architecture"]].may_have_experts:
            return False
        sizes = {hf_hub_url(info.id, part): size for part, size in parts.items()}
        source = remote.fetch_source(sizes, build_hf_headers())
        nbytes = remote.bytes_once_loaded(source, sum(parts.values()), self._backend)
        return self._fits(nbytes - remote.experts_of(source, nbytes).on_disk)

    def _describe_folder(self, info: ModelInfo, sizes: dict[str, int]) -> Found | None:
        nbytes = sum(size for path, size in sizes.items() if fnmatch(path, hub.WEIGHT_FILES))
        if not (nbytes and "config.json" in sizes):
            return None
        try:  # a gated model's config.json can't be fetched before its terms are accepted
            config = ModelConfig(info.config or {}) if info.gated else check_config(info.id, None, sizes, Needs())
        except StartupError:
            return None
        as_it_is, quantized = (self._fits(fit.bytes_once_loaded(config, nbytes, None, bits)) for bits in (None, 4))
        loaded = fit.bytes_once_loaded(config, nbytes, None, None)
        last_resort = (
            "with experts on disk" if self._fits(loaded - fit.stated_experts(config, loaded).on_disk) else "no"
        )
        fits = "yes" if as_it_is else "with --quantize 4" if quantized else last_resort
        return _found(info, info.id, "MLX" if "mlx" in (info.tags or ()) else "safetensors", nbytes, fits)

    def _fits(self, nbytes: int) -> bool:
        return fit.room_beside(nbytes, self.memory_limit, loaded=False) > 0


def _list(words: str, tag: str | None) -> list[ModelInfo]:
    """Return the most downloaded repositories that match, less those whose task or family rules them out."""
    listed = HfApi().list_models(
        search=words,
        filter=tag,
        sort="downloads",
        limit=_LISTED,
        expand=["config", "downloads", "gated", "gguf", "pipeline_tag", "tags"],
    )
    return [info for info in listed if _may_run(info)]


def _may_run(info: ModelInfo) -> bool:
    try:
        validate_repo_id(info.id)
        return info.pipeline_tag in _TASKS and (_has_gguf(info) or has_family(ModelConfig(info.config or {})))
    except (ValueError, TypeError, AttributeError):  # one odd entry hides no other
        return False


def _has_gguf(info: ModelInfo) -> bool:
    return (info.gguf or {}).get("architecture") in ARCHITECTURES


def _found(info: ModelInfo, name: str, form: str, nbytes: int, fits: str) -> Found:
    return Found(name, form, nbytes, fits, int(info.downloads or 0), bool(info.gated))


def _run_until(deadline: float, calls: Iterable[Callable[[], _Result]]) -> list[Future[_Result]]:
    """Run calls at once, and wait no longer than the deadline. huggingface_hub's listings take no timeout."""

    def run(call: Callable[[], _Result], future: Future[_Result]) -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    futures: list[Future[_Result]] = []
    for call in calls:
        futures.append(Future())
        threading.Thread(target=run, args=(call, futures[-1]), daemon=True).start()  # a pool's would hold up the exit
    wait(futures, deadline - time.monotonic())
    return futures
