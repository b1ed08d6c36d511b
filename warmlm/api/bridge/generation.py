"""Implements the bridge's `generate`: its parameters, and its events."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from warmlm import machine
from warmlm.api.bridge.session import Session
from warmlm.api.parse.conversation import single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import MAX_IMAGES, ImageReader
from warmlm.api.parse.options import read_request, read_truncate
from warmlm.api.pipeline.exchange import truncation_notice
from warmlm.api.pipeline.reply import Reply
from warmlm.chat.messages import Image
from warmlm.inference.events import Event, Failure, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.json_types import JsonObject
from warmlm.jsonl import Message

if TYPE_CHECKING:
    from warmlm.inference.job import Job

CallId = str | int | None

# These are mlx-lm's, which the protocol's clients expect.
_DEFAULT_SAMPLING = Sampling(temperature=0, repetition_context_size=20)
_DEFAULT_MAX_TOKENS = 256


class Generation:
    """One call of `generate`, from the time that it is queued."""

    def __init__(self, call_id: CallId, send: Callable[[Message], None], on_end: Callable[[], object]) -> None:
        self._call_id = call_id
        self._send = send
        self._on_end = on_end
        self._job: Job[GenerateRequest] | None = None
        self._cancelled = False
        self._reply = Reply(choices=1)
        self._notice: JsonObject = {}

    def start(self, params: Fields, session: Session) -> None:
        try:
            with session.hold_model() as model:
                request = _read_request(params, model)
                self._notice = truncation_notice(request)
                self._job = model.submit(request, self._on_event)
        except BaseException:
            self._on_end()
            raise
        if self._cancelled:  # It was cancelled while it was queued.
            self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        if self._job:
            self._job.cancel()

    def interrupt_if_running(self) -> None:
        """Cancel the generation if it has started. A queued generation will run on the next model."""
        if self._job:
            self.cancel()

    def _on_event(self, event: Event) -> None:
        self._reply.add(event)
        match event:
            case Text(text=text, token=token):
                self._send({"id": self._call_id, "event": "token", "data": {"token": text, "token_id": token}})
            case Usage():
                self._conclude(event, interrupted=False)
            case Failure(usage=Usage() as usage) if self._cancelled:
                self._conclude(usage, interrupted=True)
            case Failure(error):
                self._on_end()
                self._send({"id": self._call_id, "error": {"message": str(error)}})

    def _conclude(self, usage: Usage, *, interrupted: bool) -> None:
        _, peak_bytes = machine.resident_bytes()
        data = {
            "text": self._reply.first.text,
            "interrupted": interrupted,
            "finish_reason": self._reply.first.finish_reason,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "prompt_tps": usage.prefill_tps,
            "generation_tokens": usage.completion_tokens,
            "generation_tps": usage.decode_tps,
            "peak_memory": peak_bytes / 1e9,
            **self._notice,
        }
        self._on_end()
        self._send({"id": self._call_id, "event": "result", "data": data})


def _read_request(params: Fields, model: LoadedModel) -> GenerateRequest:
    refuse_unsupported("bridge", params)
    request = single(params, read_request(params, model, defaults=_DEFAULT_SAMPLING))
    cap = _read_cap(params)
    # In mlx-lm this bounds memory, and never ends a reply. Here --memory-limit bounds it, so no token is forgotten.
    params.integer("max_kv_size", 2)
    images = _read_images(params, model)
    prompt = model.prompter.text(params.required_string("prompt"), images, truncate=read_truncate(params, model))
    return replace(request, prompts=(prompt,), max_tokens=cap)


def _read_cap(params: Fields) -> int | None:
    cap = params.integer("max_tokens", -1)
    if cap is None:
        return _DEFAULT_MAX_TOKENS
    return None if cap == -1 else cap


def _read_images(params: Fields, model: LoadedModel) -> list[Image]:
    value = params.get("image") or []
    sources = value if isinstance(value, list) else [value]
    if len(sources) > MAX_IMAGES or not all(isinstance(source, str) for source in sources):
        params.invalid("image", f"a list of up to {MAX_IMAGES} paths, data URLs or strings of base64")
    reader = ImageReader(model)
    return [reader.read_local(source, f"image[{index}]") for index, source in enumerate(sources)]
