"""Turns requests into events by asking another process, over the token protocol of docs/programs.md."""

import json
import socket
import time
from pathlib import Path
from typing import Any

from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError
from warmlm.inference.events import Sink
from warmlm.inference.generator import Generator
from warmlm.inference.job import Job
from warmlm.inference.sampling.stop import StopDetector

MAX_TOKENS = 512  # the engine can neither stream nor be stopped
DEFAULT_SECONDS = 300.0
_MAX_REPLY_BYTES = 2**20
_BEYOND_GREEDY = (
    "temperature",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "top_logprobs",
    "ignore_eos",
    "thinking_budget",
    "constraint",
)
_POLL_SECONDS = 0.1  # how soon a cancel is noticed


class OutsideEngine(Generator):
    def __init__(self, path: Path, vocabulary: Vocabulary, context: int, seconds: float | None) -> None:
        self._path, self._vocabulary, self._context, self._seconds = (
            path,
            vocabulary,
            context,
            seconds or DEFAULT_SECONDS,
        )
        super().__init__(parallel=1)

    def submit(self, request: Any, sink: Sink) -> Job:
        # A seed and the cuts of top-k, top-p and min-p change nothing for a greedy engine.
        request.refuse("the outside engine only decodes greedily", *_BEYOND_GREEDY)
        return super().submit(request, sink)

    def _turn(self) -> None:
        for job, choice in self.scheduler.admit(lambda: 0):
            try:
                if not job.ended:
                    self._serve(job, choice)
            except RequestError as error:
                job.fail(error)
        if not self._stopping:
            self._wake.wait()

    def _serve(self, job: Job, choice: int) -> None:
        request, prompt = job.request, job.prompts[choice // job.request.n]
        cap = request.reply_limit(min(MAX_TOKENS, self._context - len(prompt.tokens)))
        reply = self._ask(job, {"tokens": prompt.tokens, "max_tokens": cap}) if cap else {"output": []}
        detector, used = StopDetector(self._vocabulary, request, prompt.reply_format, choice, job.sink), []
        for token in reply["output"][:cap]:
            if not detector.finish:
                used.append(token)
                job.note_token()
                detector.feed(token)
        detector.end("length" if len(used) == cap else "stop")  # an engine may leave its EOS out
        speeds = {name: _speed(reply.get(name)) for name in ("prefill_tps", "decode_tps")}
        job.finish_choice(output=tuple(used), **speeds)

    def _ask(self, job: Job, message: dict[str, Any]) -> dict[str, Any]:
        deadline, unsent, received = time.monotonic() + self._seconds, json.dumps(message).encode() + b"\n", b""
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(_POLL_SECONDS)
            try:
                link.connect(str(self._path))
            except OSError:
                raise RequestError("the outside engine is not listening; start it", status=503) from None
            while b"\n" not in received and len(received) <= _MAX_REPLY_BYTES:
                if job.cancelled or self._stopping:
                    raise RequestError("the request was cancelled", status=503)
                if time.monotonic() > deadline:
                    raise RequestError(f"the outside engine gave no answer in {self._seconds:g} s", status=504)
                try:
                    if unsent:
                        unsent = unsent[link.send(unsent) :]
                    elif data := link.recv(2**16):
                        received += data
                    else:
                        break
                except TimeoutError:
                    continue
                except OSError:
                    break
        return self._parse(received.partition(b"\n")[0])

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            reply = json.loads(line)
        except (ValueError, RecursionError):
            reply = None
        output = reply.get("output") if isinstance(reply, dict) else None
        if not isinstance(output, list) or not all(
            type(each) is int and 0 <= each < len(self._vocabulary) for each in output
        ):
            raise RequestError('the outside engine did not answer {"output": [token ids]}', status=502)
        return dict(reply)


def _speed(value: Any) -> float:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e12 else 0.0
