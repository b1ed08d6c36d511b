"""Holds the bridge's model, and implements the methods that have one result."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from warmlm import machine
from warmlm.api.bridge.templates import apply_chat_template
from warmlm.api.openai.tokens import detokenize, read_tokens
from warmlm.api.parse.fields import Fields
from warmlm.errors import RequestError
from warmlm.inference.catalog import Catalog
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
            "tokenize": lambda params: {"tokens": read_tokens(params, self.served())},
            "detokenize": lambda params: {"text": detokenize(params, self.served())["text"]},
            "apply_chat_template": lambda params: apply_chat_template(params, self.served()),
            "configure_cache": self._configure_cache,
            "release": self._release,
            "get_info": self._get_info,
        }

    def served(self) -> LoadedModel:
        """Return the loaded model, or raise `RequestError`."""
        served = self._served_or_none()
        if not served:
            raise RequestError("No model loaded")
        return served

    def unload(self) -> None:
        catalog = self.catalog
        self.catalog = None
        if catalog:
            self._before_unload()
            catalog.stop()

    def _served_or_none(self) -> LoadedModel | None:
        return self.catalog.main if self.catalog else None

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
        self.catalog = Catalog(settings)
        self.catalog.start()
        served = self.catalog.loaded.result()
        self.settings = settings
        return {"loaded": True, "model": settings.model, "vlm": served.images is not None}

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
        served = self._served_or_none()
        entries = served.configure_disk(self.settings) if served else 0
        return {"configured": True, "enabled": enabled, "entries": entries}

    def _release(self, params: Fields) -> JsonObject:
        self.unload()
        return {"released": True}

    def _get_info(self, params: Fields) -> JsonObject:
        if not self._served_or_none():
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
