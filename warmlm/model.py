"""The Python API. It imports the rest only when a model is opened, so that `import warmlm` is instant."""

import atexit
import os
import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from warmlm import machine
from warmlm.errors import RequestError
from warmlm.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from warmlm.api.openai.exchange import OpenAIExchange
    from warmlm.inference.served import ServedModel

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # as OpenAI has them, so that they can go back into the messages
    logprobs: dict[str, Any] | None
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Stream(Iterator[str]):
    """The pieces of a reply's text. Closing it, or dropping it before its end, cancels the work."""

    def __init__(self, exchange: "OpenAIExchange", served: "ServedModel") -> None:
        self._exchange, self._queue = exchange, queue.SimpleQueue[Any]()
        self._events: list[Any] = []
        self._ended = False
        self._job = served.submit(exchange.request, self._queue.put)

    def __next__(self) -> str:
        from warmlm.inference.events import Failure, Text, Usage

        while not self._ended:
            try:
                event = self._queue.get()
            except BaseException:  # Ctrl-C
                self.close()
                raise
            self._events.append(event)
            self._ended = isinstance(event, Usage | Failure)
            if isinstance(event, Failure) and not self._job.cancelled:
                raise event.error
            if isinstance(event, Text) and event.text:
                return event.text
        raise StopIteration

    def reply(self) -> Reply:
        """Waits for the end, and gives the whole."""
        from warmlm.inference.events import Usage

        for _ in self:
            pass
        if not self._events or not isinstance(usage := self._events[-1], Usage):
            raise RequestError("the stream ended before the reply did")
        choice = self._exchange.collect(0, self._events[:-1])
        message = choice.get("message", {})
        return Reply(
            text=choice.get("text") or message.get("content") or "",
            reasoning=message.get("reasoning_content", ""),
            tool_calls=message.get("tool_calls", []),
            logprobs=choice["logprobs"],
            finish_reason=choice["finish_reason"],
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )

    def close(self) -> None:
        self._ended = True
        if job := getattr(self, "_job", None):  # there is none if it was refused
            job.cancel()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model:
    """A loaded model, for any thread to use. The arguments are those of `warmlm serve`.

    No conversation is written to disk unless `cache_dir` is given. Raises `StartupError`.
    """

    def __init__(
        self,
        model: _PathLike = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        adapter: _PathLike | None = None,
        quantize: Literal[4, 8] | None = None,
        max_seq_len: int | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
        draft: str = "lookup",
        cache_memory: int | None = None,
        cache_dir: _PathLike | None = None,
        cache_disk: int = Settings.cache_disk,
        idle_unload: float | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from warmlm.inference.catalog import Catalog

        self._settings = Settings(
            model=os.fspath(model),
            revision=revision,
            adapter=None if adapter is None else Path(adapter),
            quantize=quantize,
            max_seq_len=max_seq_len,
            threads=threads,
            memory_limit=machine.usable_bytes() if memory_limit is None else memory_limit,
            draft=draft,
            cache_memory=cache_memory,
            cache_dir=None if cache_dir is None else Path(cache_dir),
            cache_disk=0 if cache_dir is None else cache_disk,
            idle_unload=idle_unload,
            trust_remote_code=trust_remote_code,
        )
        self._catalog = Catalog(self._settings)
        with ExitStack() as opened:
            opened.callback(self._catalog.stop)
            self._catalog.start()
            self._catalog.loaded.result()
            self._opened = opened.pop_all()
        # A thread that is still inside MLX when the interpreter ends would abort the process.
        atexit.register(self._opened.close)
        self._opened.callback(atexit.unregister, self._opened.close)

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> Reply:
        """The options are those of /v1/chat/completions. A string is one user message. Raises `RequestError`."""
        return self.stream_chat(messages, **options).reply()

    def complete(self, prompt: str | Sequence[int], **options: Any) -> Reply:
        """The options are those of /v1/completions."""
        return self.stream_complete(prompt, **options).reply()

    def stream_chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> Stream:
        from warmlm.api.openai.chat import ChatExchange

        listed = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else [dict(each) for each in messages]
        )
        return self._stream(ChatExchange, {**options, "messages": listed})

    def stream_complete(self, prompt: str | Sequence[int], **options: Any) -> Stream:
        from warmlm.api.openai.completions import CompletionExchange

        return self._stream(
            CompletionExchange, {**options, "prompt": [prompt if isinstance(prompt, str) else list(prompt)]}
        )

    def serve(self, host: str = "127.0.0.1", port: int = 0, *, api_key: str | None = None) -> str:
        """Serves HTTP from a background thread until the model is closed. Returns the URL, without /v1."""
        from warmlm.server import in_background, listening

        self._served()
        settings = replace(self._settings, host=host, port=port, api_key=api_key)
        return self._opened.enter_context(in_background(listening(settings, self._catalog)))

    def close(self) -> None:
        """Ends open requests, flushes the cache, and returns the threads and the memory."""
        from warmlm.inference.catalog import Catalog
        from warmlm.inference.device import release_memory

        self._opened.close()
        self._catalog = Catalog(self._settings)  # one that never starts, in place of the one that holds the tokenizer
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _served(self) -> "ServedModel":
        if self._catalog.ended.done() or not (served := self._catalog.main):
            raise RequestError("the model is closed", status=503)
        return served

    def _stream(self, dialect: "type[OpenAIExchange]", body: dict[str, Any]) -> Stream:
        from warmlm.api.parse.conversation import single
        from warmlm.api.parse.fields import Fields

        fields, served = (
            Fields({name: list(each) if isinstance(each, tuple) else each for name, each in body.items()}),
            self._served(),
        )
        exchange = dialect(fields, served)
        single(fields, exchange.request)
        return Stream(exchange, served)
