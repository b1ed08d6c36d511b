"""What the user chose. None means: decide from the model or the machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from warmlm import machine
from warmlm.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")


@dataclass(frozen=True)
class ModelChoice:
    """One of the models that the command line or the configuration file names."""

    model: str
    alias: str | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # fields of `Settings`, for this model alone


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8080
    unix_socket: Path | None = None
    api_key: str | None = field(default=None, repr=False)
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()

    request_timeout: float | None = None
    shutdown_grace: float = 8
    log_level: str = "info"

    models: tuple[ModelChoice, ...] = ()  # every model that the flags or the configuration file name
    models_dir: Path | None = None
    library: bool = False
    allow_pull: bool = False
    allow_create: bool = False  # /api/create alone, for the private server of `warmlm run`
    configured: tuple[ModelChoice, ...] = ()  # the config file's models, whether or not they are served
    from_file: frozenset[str] = frozenset()  # the fields that only the config file has set

    model: str = DEFAULT_MODEL
    alias: str | None = None
    embedding_model: str | None = None  # the same as `model` if it is served alone
    rerank_model: str | None = None  # likewise
    text_only: bool = False
    adapter: Path | None = None  # for every request
    adapters: tuple[tuple[str, Path], ...] = ()  # each for the requests that name it
    idle_unload: float | None = None
    sock: Path | None = None
    model_config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    revision: str | None = None
    chat_template: Path | None = None
    quantize: int | None = None
    quantize_effort: str | None = None
    kv_bits: int | None = None
    max_seq_len: int | None = None
    truncate: bool = False
    system: str | None = None
    trust_remote_code: bool = False

    no_mmap: bool = False
    device: str = "auto"
    threads: int | None = None
    parallel: int = 8
    memory_limit: int = field(default_factory=machine.usable_bytes)
    workers: tuple[str, ...] = ()
    distributed_backend: str = "ring"

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    # Only a model's table sets these.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None  # the window of the penalties; -1 is the whole context, and 0 turns them off
    max_tokens: int | None = None  # -1 is no cap, whatever a Modelfile says
    stop: tuple[str, ...] | None = None
    messages: tuple[tuple[Any, str], ...] = ()  # the role and text of turns that come before every conversation

    cache_memory: int | None = None
    cache_disk: int = 5 * 2**30
    cache_dir: Path | None = None
    cache_entries: int | None = None  # conversations on disk

    draft: str = "auto"
    block_size: int | None = None

    @property
    def serves_several(self) -> bool:
        """Whether a request's `model` picks one of several."""
        return len(self.models) > 1 or self.models_dir is not None or self.library or self.allow_pull

    @property
    def sampling(self) -> dict[str, float]:
        """The sampling values that were chosen. A seed of -1 means a random seed for each request."""
        values = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p", *PENALTIES)}
        if self.repeat_last_n == 0:
            values |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
        elif self.repeat_last_n:
            values |= {"repetition_context_size": max(self.repeat_last_n, 0), "shared_window": True}
        values["seed"] = None if self.seed == -1 else self.seed
        return {name: value for name, value in values.items() if value is not None}

    @property
    def cache_root(self) -> Path:
        return self.cache_dir or machine.cache_folder()

    @property
    def packed_folder(self) -> Path | None:
        """Where packed weights are kept, or None if they stay in the process's own memory."""
        has_no_folder = self.cache_root.is_relative_to(machine.NOWHERE)
        return None if self.no_mmap or has_no_folder else self.cache_root / "packed"

    @property
    def model_name(self) -> str:
        return self.alias or public_name(self.model)

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("auto", "learned", "lookup", "none", "mtp") else self.draft

    @property
    def uses_mtp(self) -> bool:
        return self.draft == "mtp"

    def place_downloads(self) -> None:
        """In a process with no home folder, send downloads to the cache folder, and not to one that is named "~"."""
        if machine.cache_folder().is_relative_to(machine.NOWHERE) and self.cache_dir:
            os.environ.setdefault("HF_HOME", str(self.cache_dir.absolute() / "huggingface"))

    def refuse(self, subject: str, *names: str) -> None:
        """Raise `StartupError` if one of these fields is set."""
        flags = {
            "draft_model": "--draft",
            "uses_mtp": "--draft mtp",
            "adapters": "--adapter",
            "model_config": "model_config",
            "text_only": "--text-only (vlm: false, on the bridge)",
        }
        for name in names:
            if getattr(self, name):
                flag = flags.get(name, f"--{name.replace('_', '-')}")
                raise StartupError(f"{flag} can't apply to {subject}; drop it.")


def public_name(model: str) -> str:
    """Return the name that clients see. A local model's path stays private."""
    path = machine.user_path(model)
    return path.absolute().name if os.path.exists(path) else model
