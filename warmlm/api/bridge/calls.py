"""`warmlm bridge`: the engine over stdin and stdout. docs/programs.md has the protocol."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from warmlm import machine
from warmlm.api.bridge.generation import Generation
from warmlm.api.bridge.stdio import MAX_LINE_BYTES, LineWriter, read_lines
from warmlm.api.openai.chat import read_conversation
from warmlm.api.openai.tokens import detokenize, tokenize
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.chat.messages import Image
from warmlm.errors import RequestError, StartupError, one_line
from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits
from warmlm.inference.catalog import Catalog
from warmlm.inference.served import ServedModel
from warmlm.settings import Settings

log = logging.getLogger(__name__)

MAX_WAITING_CALLS = 1024
_PATH_BYTES = 4096
_EXIT_SECONDS = 10  # for flushing, once the parent has gone
_Result = dict[str, Any]


class Bridge:
    """Calls start in order, so a `generate` may follow its `load` at once. `health` and `cancel` don't queue."""

    def __init__(self, settings: Settings) -> None:
        self._settings = replace(settings, cache_disk=0)
        self._catalog: Catalog | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._generations: dict[Any, Generation] = {}
        self._writer = LineWriter(lambda: self._calls.put(None))
        self._methods: dict[str, Callable[[Fields], _Result]] = {
            "health": self._health,
            "load": self._load,
            "tokenize": lambda params: {"tokens": tokenize(params, self._served())["tokens"]},
            "detokenize": lambda params: {"text": detokenize(params, self._served())["text"]},
            "apply_chat_template": self._apply_chat_template,
            "configure_cache": self._configure_cache,
            "release": self._release,
            "get_info": self._get_info,
        }

    def run(self) -> None:
        threading.Thread(target=self._watch, args=(os.getppid(),), name="warmlm-parent", daemon=True).start()
        self._writer.send({"id": "__init__", "result": {"ready": True, "pid": os.getpid()}})
        threading.Thread(target=self._read, name="warmlm-stdin", daemon=True).start()
        try:
            while call := self._calls.get():
                call()
        finally:
            self._release(Fields({}))
            self._writer.close(_EXIT_SECONDS)

    def _read(self) -> None:
        try:
            for line in read_lines():
                if line is None or line.strip():
                    self._accept(line)
        finally:
            self._calls.put(None)

    def _watch(self, parent: int) -> None:
        """Stdin stays open if another process has inherited its other end."""
        while os.getppid() == parent:
            time.sleep(1)
        self._calls.put(None)
        time.sleep(_EXIT_SECONDS)
        os._exit(0)

    def _accept(self, line: bytes | None) -> None:
        try:
            if line is None:
                raise ValueError(f"the line is longer than {MAX_LINE_BYTES} bytes")
            if not isinstance(message := parse_json(line, Limits.json_depth), dict):
                raise ValueError("the line must hold an object")
            if not _is_id(message.get("id")):
                raise ValueError("id must be a string or an integer")
        except ValueError as error:
            self._writer.send({"error": {"message": f"Invalid JSON: {error}"}})
            return
        name, request = message.get("id"), Fields(message)
        self._guarded(
            name,
            lambda: self._dispatch(name, request.required_string("method"), Fields(request.object("params").values)),
        )

    def _dispatch(self, name: Any, method: str, params: Fields) -> None:
        def answer() -> None:
            self._writer.send({"id": name, "result": self._methods[method](params)})

        if method == "cancel":
            if _is_id(target := params.get("request_id")) and (generation := self._generations.get(target)):
                generation.cancel()
        elif method == "health":
            answer()
        elif method != "generate" and method not in self._methods:
            raise RequestError(f"Unknown method: {method}")
        elif self._calls.qsize() >= MAX_WAITING_CALLS:
            raise RequestError(f"{MAX_WAITING_CALLS} calls are waiting already")
        elif method != "generate":
            self._calls.put(lambda: self._guarded(name, answer))
        elif name in self._generations:
            raise RequestError("a generation with this id is still running")
        else:
            started = self._generations[name] = Generation(name, self._writer.send, lambda: self._generations.pop(name))
            self._calls.put(lambda: self._guarded(name, lambda: started.start(params, self._served)))

    def _guarded(self, name: Any, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not isinstance(error, RequestError | StartupError):
                log.exception("a call failed")
            self._writer.send({"id": name, "error": {"message": one_line(error)}})

    def _served(self) -> ServedModel:
        if not (self._catalog and (served := self._catalog.main)):
            raise RequestError("No model loaded")
        return served

    def _health(self, params: Fields) -> _Result:
        versions = {}
        for name in ("mlx_lm", "mlx_vlm"):
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        return {"ok": True, **versions}

    def _load(self, params: Fields) -> _Result:
        from warmlm.models.hub import find_folder
        from warmlm.models.vision.support import why_no_images

        if (vlm := str(params.get("vlm") if "vlm" in params else "auto").lower()) not in ("auto", "true", "false"):
            params.invalid("vlm", '"auto", true or false')
        settings = replace(
            self._settings,
            model=params.required_string("model"),
            text_only=vlm == "false",
            revision=params.string("revision"),
            adapter=_path(params, "adapter_path"),
            tokenizer_config=params.object("tokenizer_config").values,
            model_config=params.object("model_config").values,
        )
        folder = find_folder(settings.model, settings.revision)  # so that a typo does not cost the model that is loaded
        if vlm == "true" and (reason := why_no_images(settings, folder)):
            params.refuse("vlm", f"can't be true: {reason}")
        self._release(params)
        self._catalog = Catalog(settings)
        self._catalog.start()
        served, self._settings = self._catalog.loaded.result(), settings
        return {"loaded": True, "model": settings.model, "vlm": served.images is not None}

    def _apply_chat_template(self, params: Fields) -> _Result:
        template, own = self._served().prompter.template, ("messages", "tools", "add_generation_prompt")
        variables = {name: value for name, value in params.values.items() if name not in own}
        body = {"messages": params.get("messages"), "tools": params.get("tools"), "chat_template_kwargs": variables}
        opens = params.flag("add_generation_prompt", True)
        conversation = read_conversation(Fields(body), _ImageMarks(self._served()))
        return {"text": template.render(conversation, template.call_format, generation_prompt=opens)}

    def _configure_cache(self, params: Fields) -> _Result:
        enabled, folder, size = (
            params.flag("enabled", True),
            _path(params, "cache_dir"),
            params.integer("max_size_bytes", 0),
        )
        self._settings = replace(
            self._settings,
            cache_dir=folder or self._settings.cache_dir,
            cache_disk=(Settings.cache_disk if size is None else size) * enabled,
            cache_entries=params.integer("max_entries", 1) or 100,
        )
        served = self._catalog and self._catalog.main
        entries = served.configure_disk(self._settings) if served else 0
        return {"configured": True, "enabled": enabled, "entries": entries}

    def _release(self, params: Fields) -> _Result:
        host, self._catalog = self._catalog, None
        if host:
            for generation in list(self._generations.values()):
                generation.interrupt_if_running()
            host.stop()
        return {"released": True}

    def _get_info(self, params: Fields) -> _Result:
        if not (self._catalog and self._catalog.main):
            return {"model": None, "loaded": False}
        active, peak = machine.resident_bytes()
        return {
            "model": self._settings.model,
            "loaded": True,
            "peak_memory": peak / 2**20,
            "active_memory": active / 2**20,
        }


class _ImageMarks(ImageReader):
    """A template needs only to know where the images go. They come with `generate`."""

    def read_part(self, part: Fields) -> Image:
        return Image(b"", False, b"", (), 0) if self.sees else super().read_part(part)


def _path(params: Fields, name: str) -> Path | None:
    if not (text := params.string(name)):
        return None
    with suppress(UnicodeError):
        if b"\0" not in (spelled := os.fsencode(text)) and len(spelled) < _PATH_BYTES:
            return machine.user_path(text)
    return params.invalid(name, "a path")


def _is_id(value: Any) -> bool:
    return value is None or isinstance(value, str | int)
