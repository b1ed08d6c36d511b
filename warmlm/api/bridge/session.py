"""Holds the bridge's model, and implements the methods that have one result."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from warmlm import machine
from warmlm.api.bridge.templates import apply_chat_template
from warmlm.api.openai.tokens import detokenize, read_tokens
from warmlm.api.parse.fields import Fields
from warmlm.errors import RequestError
from warmlm.inference.catalog import Catalog
from warmlm.inference.handle import ModelHandle
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject
from warmlm.settings import Settings

_MAX_PATH_BYTES = 4096
_DEFAULT_CACHE_ENTRIES = 100


def health() -> JsonObject:
    versions = {}
    for package in ("mlx_lm", "mlx_vlm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"ok": True, **versions}


class Session:
    """The bridge's state: one model at a time, and the settings that calls have changed."""

    def __init__(self, settings: Settings, before_unload: Callable[[], None]) -> None:
        self.settings = replace(settings, cache_disk=0)  # Nothing goes to disk before `configure_cache`.
        self.catalog: Catalog | None = None
        self._before_unload = before_unload
        self.methods: dict[str, Callable[[Fields], JsonObject]] = {
            "load": self._load,
            "tokenize": self._with_model(lambda params, model: {"tokens": read_tokens(params, model)}),
            "detokenize": self._with_model(lambda params, model: {"text": detokenize(params, model)["text"]}),
            "apply_chat_template": self._with_model(apply_chat_template),
            "configure_cache": self._configure_cache,
            "release": self._release,
            "get_info": self._get_info,
        }

    def hold_model(self) -> AbstractContextManager[LoadedModel]:
        """Hold the model, or raise `RequestError` if there is none."""
        if not (self.catalog and self._handle):
            raise RequestError("No model loaded")
        return self.catalog.hold()

    def unload(self) -> None:
        catalog = self.catalog
        self.catalog = None
        if catalog:
            self._before_unload()
            catalog.stop()

    @property
    def _handle(self) -> ModelHandle | None:
        return self.catalog.default if self.catalog and not self.catalog.ended.done() else None

    def _with_model(self, method: Callable[[Fields, LoadedModel], JsonObject]) -> Callable[[Fields], JsonObject]:
        def call(params: Fields) -> JsonObject:
            with self.hold_model() as model:
                return method(params, model)

        return call

    def _load(self, params: Fields) -> JsonObject:
        from warmlm.models.store.resolver import open_model
        from warmlm.models.vision.support import why_no_images

        vlm = str(params.get("vlm")).lower() if "vlm" in params else "auto"
        if vlm not in ("auto", "true", "false"):
            params.invalid("vlm", '"auto", true or false')
        settings = replace(
            self.settings,
            model=params.required_string("model"),
            text_only=vlm == "false",
            revision=params.string("revision"),
            adapter=_read_path(params, "adapter_path"),
            tokenizer_config=params.object("tokenizer_config").values,
            model_config=params.object("model_config").values,
        )
        # These checks come first, so that a typo does not cost the model that is loaded.
        checkpoint = open_model(settings)
        reason = why_no_images(settings, checkpoint.path) if vlm == "true" else None
        if reason:
            params.refuse("vlm", f"can't be true: {reason}")
        self.unload()
        catalog = Catalog(settings)
        self.catalog = catalog
        catalog.start()
        catalog.ready.result()
        self.settings = settings
        return {"loaded": True, "model": settings.model, "vlm": "vision" in catalog.find(None).describe().capabilities}

    def _configure_cache(self, params: Fields) -> JsonObject:
        enabled = params.flag("enabled", True)
        size = params.integer("max_size_bytes", 0)
        if size is None:
            size = Settings.cache_disk
        self.settings = replace(
            self.settings,
            cache_dir=_read_path(params, "cache_dir") or self.settings.cache_dir,
            cache_disk=size if enabled else 0,
            cache_entries=params.integer("max_entries", 1) or _DEFAULT_CACHE_ENTRIES,
        )
        entries = self._handle.use_disk(self.settings) if self._handle else 0
        return {"configured": True, "enabled": enabled, "entries": entries}

    def _release(self, params: Fields) -> JsonObject:
        self.unload()
        return {"released": True}

    def _get_info(self, params: Fields) -> JsonObject:
        if not self._handle:
            return {"model": None, "loaded": False}
        active, peak = machine.resident_bytes()
        memory = {"peak_memory": peak / 2**20, "active_memory": active / 2**20}
        return {"model": self.settings.model, "loaded": True, **memory}


def _read_path(params: Fields, name: str) -> Path | None:
    text = params.string(name)
    if not text:
        return None
    with suppress(UnicodeError):
        encoded = os.fsencode(text)
        if b"\0" not in encoded and len(encoded) < _MAX_PATH_BYTES:
            return machine.user_path(text)
    return params.invalid(name, "a path")
