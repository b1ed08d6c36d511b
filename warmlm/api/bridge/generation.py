"""The bridge's `generate`: its parameters, and its events."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from warmlm import machine
from warmlm.api.parse.conversation import single
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import read_request, refuse_lacking
from warmlm.chat.messages import Image
from warmlm.errors import ContextOverflow
from warmlm.inference.events import Event, Failure, Finish, Text, Usage
from warmlm.inference.request import Sampling
from warmlm.inference.served import ServedModel

if TYPE_CHECKING:
    from warmlm.inference.job import Job


class Generation:
    def __init__(self, name: Any, send: Callable[[dict[str, Any]], None], on_end: Callable[[], object]) -> None:
        self._name, self._send, self._on_end = name, send, on_end
        self._job: Job | None = None
        self._cancelled = False
        self._pieces: list[str] = []
        self._reason: str | None = None

    def start(self, params: Fields, served: Callable[[], ServedModel]) -> None:
        try:
            self._job = self._submit(params, replace(served(), defaults=Sampling(temperature=0)))
        except BaseException:
            self._on_end()
            raise
        if self._cancelled:  # while it waited for its turn
            self.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        if self._job:
            self._job.cancel()

    def interrupt_if_running(self) -> None:
        """One that is still queued is meant for the next model."""
        if self._job:
            self.cancel()

    def _submit(self, params: Fields, served: ServedModel) -> "Job":
        refuse_lacking(params)
        prompt = served.prompter.text(params.required_string("prompt"), _read_images(params, served))
        cap = params.integer("max_tokens", 1) or 256
        if context := params.integer("max_kv_size", 2):
            if len(prompt.tokens) >= context:
                raise ContextOverflow(len(prompt.tokens), context - 1, "prompt")
            cap = min(cap, context - len(prompt.tokens))
        request = single(params, read_request(params, served, [prompt]))
        return served.submit(replace(request, max_tokens=cap), self._on_event)

    def _on_event(self, event: Event) -> None:
        match event:
            case Text(text=text, token=token):
                self._pieces.append(text)
                self._send({"id": self._name, "event": "token", "data": {"token": text, "token_id": token}})
            case Finish(reason=reason):
                self._reason = reason
            case Usage():
                self._conclude(event, interrupted=False)
            case Failure(usage=Usage() as usage) if self._cancelled:
                self._conclude(usage, interrupted=True)
            case Failure(error):
                self._on_end()
                self._send({"id": self._name, "error": {"message": str(error)}})

    def _conclude(self, usage: Usage, *, interrupted: bool) -> None:
        data = {
            "text": "".join(self._pieces),
            "interrupted": interrupted,
            "finish_reason": self._reason,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "prompt_tps": usage.prefill_tps,
            "generation_tokens": usage.completion_tokens,
            "generation_tps": usage.decode_tps,
            "peak_memory": machine.resident_bytes()[1] / 1e9,
        }
        self._on_end()
        self._send({"id": self._name, "event": "result", "data": data})


def _read_images(params: Fields, served: ServedModel) -> list[Image]:
    value, reader = params.get("image") or [], ImageReader(served)
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in listed):
        params.invalid("image", "a list of paths, data URLs or base64")
    return [reader.read_local(each, f"image[{index}]") for index, each in enumerate(listed)]
