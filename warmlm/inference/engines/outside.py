"""Generates by asking another process, over the token protocol of docs/programs.md."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from warmlm.chat.prompts.prompt import Prompt
from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import RequestError
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.job import Job
from warmlm.inference.request import GenerateRequest
from warmlm.inference.sampling.stop import StopDetector
from warmlm.jsonl import LineError, LineReader, encode_line

MAX_TOKENS = 512  # the outside engine can neither stream nor be stopped
DEFAULT_SECONDS = 300.0
_MAX_REPLY_BYTES = 2**20
_POLL_SECONDS = 0.1  # how soon a cancel is noticed
# A seed and the cuts of top-k, top-p and min-p change nothing for a greedy engine.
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


def refuse_beyond_greedy(request: GenerateRequest) -> None:
    request.refuse("the outside engine only decodes greedily", *_BEYOND_GREEDY)


@dataclass(frozen=True)
class _Answer:
    output: list[int]
    prefill_tps: float = 0.0
    decode_tps: float = 0.0


@dataclass(frozen=True)
class _Question:
    """One choice that the outside engine is working on."""

    job: Job[GenerateRequest]
    choice: int
    prompt: Prompt
    limit: int
    answer: Future[_Answer]


class OutsideEngine(Engine):
    """Asks for one choice at a time. A thread of its own waits on the socket, so the inference thread never does."""

    def __init__(self, path: Path, prompter: Prompter, context: EngineContext[GenerateRequest]) -> None:
        self._path = path
        self._prompter = prompter
        self._context = context
        self._seconds = context.settings.request_timeout or DEFAULT_SECONDS
        self._socket_thread = ThreadPoolExecutor(1, "warmlm-outside")
        self._closing = threading.Event()
        self._question: _Question | None = None

    @property
    def busy(self) -> bool:
        return self._question is not None

    def step(self) -> bool:
        self._context.queue.drop_abandoned()
        question = self._question
        if not question:
            admitted = self._context.queue.next_choice()
            self._question = self._ask(*admitted) if admitted else None
            return admitted is not None
        if not question.answer.done():
            return False
        self._question = None
        try:
            self._deliver(question, question.answer.result())
        except RequestError as error:
            question.job.fail(error)
        return True

    def close(self) -> None:
        self._closing.set()
        self._socket_thread.shutdown()
        if self._question:
            self._question.job.abandon()

    def _ask(self, job: Job[GenerateRequest], choice: int) -> _Question:
        prompt = job.prompts[choice // job.request.n]
        room = self._prompter.maximum + 1 - len(prompt.tokens)
        limit = job.request.reply_limit(min(MAX_TOKENS, room))
        answer = self._socket_thread.submit(
            self._exchange, prompt.tokens, limit, lambda: job.cancelled or self._closing.is_set()
        )
        answer.add_done_callback(lambda _: self._context.wake())
        return _Question(job, choice, prompt, limit, answer)

    def _deliver(self, question: _Question, answer: _Answer) -> None:
        job = question.job
        vocabulary = self._prompter.vocabulary
        detector = StopDetector(vocabulary, job.request, question.prompt.reply_format, question.choice, job.sink)
        used = []
        for token in answer.output[: question.limit]:
            used.append(token)
            job.record_token()
            detector.feed(token)
            if detector.finish:
                break
        detector.end("length" if len(used) == question.limit else "stop")  # an engine may leave its EOS out
        job.finish_choice(
            lambda usage: replace(
                usage, output=tuple(used), prefill_tps=answer.prefill_tps, decode_tps=answer.decode_tps
            )
        )

    def _exchange(self, tokens: list[int], limit: int, cancelled: Callable[[], bool]) -> _Answer:
        """Send one line and read one. This runs on the socket's thread."""
        if not limit:
            return _Answer([])
        deadline = time.monotonic() + self._seconds
        unsent = encode_line({"tokens": tokens, "max_tokens": limit})
        reader = LineReader(_MAX_REPLY_BYTES)
        reply = None
        with self._connect() as link, suppress(OSError, LineError):
            while reply is None:
                if cancelled():
                    raise RequestError("the request was cancelled", status=503)
                if time.monotonic() > deadline:
                    raise RequestError(f"the outside engine gave no answer in {self._seconds:g} s", status=504)
                with suppress(TimeoutError):
                    if unsent:
                        unsent = unsent[link.send(unsent) :]
                        continue
                    data = link.recv(2**16)
                    if not data:
                        reader.feed_eof()
                        return self._parse(reader.next_message())
                    reader.feed(data)
                    reply = reader.next_message()
        return self._parse(reply)

    def _connect(self) -> socket.socket:
        link = socket.socket(socket.AF_UNIX)
        link.settimeout(_POLL_SECONDS)
        try:
            link.connect(str(self._path))
        except OSError:
            link.close()
            raise RequestError("the outside engine is not listening; start it", status=503) from None
        return link

    def _parse(self, reply: dict[str, object] | None) -> _Answer:
        reply = reply or {}
        output = reply.get("output")
        ids = range(len(self._prompter.vocabulary))
        if not isinstance(output, list) or not all(type(token) is int and token in ids for token in output):
            raise RequestError('the outside engine did not answer {"output": [token ids]}', status=502)
        return _Answer(output, _speed(reply.get("prefill_tps")), _speed(reply.get("decode_tps")))


def _speed(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return 0.0
    return float(value) if 0 <= value < 1e12 else 0.0
