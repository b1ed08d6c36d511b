"""The Python API. It imports the rest only when a model is opened, so that `import warmlm` is instant."""

import atexit
import os
import queue
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, get_origin

from warmlm import machine
from warmlm.api.pipeline import reply as builder
from warmlm.config import values
from warmlm.errors import RequestError, StartupError
from warmlm.inference.events import Event, Sink
from warmlm.json_types import JsonObject
from warmlm.library import schemas
from warmlm.library.options import ChatOptions, CompleteOptions, EmbedOptions
from warmlm.library.replies import AsyncStream, Parsed, Prepare, Reply, Stream, Submitted
from warmlm.library.wording import rewording, rewording_log
from warmlm.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from warmlm.api.openai.exchange import OpenAIExchange
    from warmlm.api.parse.fields import Fields
    from warmlm.inference.loaded import LoadedModel
    from warmlm.inference.request import Request

_PathLike = str | os.PathLike[str]
_Size = int | str  # bytes, or text such as "2G"
_Messages = str | Sequence[Mapping[str, object]]
_Prompt = str | Sequence[int]
_Format = type[Parsed] | Mapping[str, object] | None
_CALLER = 4  # the stack level of the user's code, for warnings


class Model:
    """A loaded model, for any thread to use. The arguments are the flags of `warmlm serve`.

    Packed weights, quantised copies and tokenizers are kept in `cache_dir`, or else in the user's cache folder.
    Conversations are written only to a `cache_dir` that is given. With `cache_dir=False`, nothing is written.
    Raises `StartupError`.
    """

    def __init__(
        self,
        model: _PathLike = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        adapter: _PathLike | None = None,
        adapters: Mapping[str, _PathLike] | None = None,
        embedding_model: _PathLike | None = None,
        rerank_model: _PathLike | None = None,
        tokenizer: _PathLike | None = None,
        chat_template: _PathLike | None = None,
        text_only: bool = False,
        quantize: Literal[3, 4, 5, 6, 8] | None = None,
        quantize_effort: Literal["none", "high"] | None = None,
        kv_bits: Literal[8, 4] | None = None,
        max_seq_len: int | None = None,
        truncate: bool = False,
        system: str | None = None,
        device: Literal["auto", "cpu", "gpu"] = "auto",
        threads: int | None = None,
        memory_limit: _Size | None = None,
        no_mmap: bool = False,
        draft: str = Settings.draft,
        cache_memory: _Size | None = None,
        cache_dir: _PathLike | Literal[False] | None = None,
        cache_disk: _Size = Settings.cache_disk,
        idle_unload: float | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from warmlm.api.pipeline.next_turn import NextTurns
        from warmlm.inference.catalog import Catalog

        self._settings = Settings(
            model=os.fspath(model),
            revision=revision,
            adapter=None if adapter is None else Path(adapter),
            adapters=tuple((name, Path(path)) for name, path in (adapters or {}).items()),
            embedding_model=None if embedding_model is None else os.fspath(embedding_model),
            rerank_model=None if rerank_model is None else os.fspath(rerank_model),
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            chat_template=None if chat_template is None else Path(chat_template),
            text_only=text_only,
            quantize=quantize,
            quantize_effort=quantize_effort,
            kv_bits=kv_bits,
            max_seq_len=max_seq_len,
            truncate=truncate,
            system=system,
            device=device,
            threads=threads,
            memory_limit=machine.usable_bytes() if memory_limit is None else _bytes("memory_limit", memory_limit),
            no_mmap=no_mmap,
            draft=draft,
            cache_memory=None if cache_memory is None else _bytes("cache_memory", cache_memory),
            cache_dir=machine.NOWHERE if cache_dir is False else None if cache_dir is None else Path(cache_dir),
            cache_disk=0 if cache_dir in (None, False) else _bytes("cache_disk", cache_disk),
            idle_unload=idle_unload,
            trust_remote_code=trust_remote_code,
        )
        self._process = os.getpid()
        self._catalog = Catalog(self._settings)
        self._next_turns = NextTurns()
        with rewording(), ExitStack() as opened:
            opened.enter_context(rewording_log())
            opened.callback(self._catalog.stop)
            opened.callback(self._next_turns.close)
            self._catalog.start()
            self._catalog.ready.result()
            self._opened = opened.pop_all()
        # A thread that is still inside MLX when the interpreter ends would abort the process.
        atexit.register(self._opened.close)
        self._opened.callback(atexit.unregister, self._opened.close)

    def chat(
        self, messages: _Messages, *, response_format: _Format[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Reply[Parsed]:
        """Reply to a conversation, or to one user message. Raises `RequestError`.

        The options are those of /v1/chat/completions, and `system` for a system prompt. If `response_format` is a type,
        such as a dataclass or a pydantic class, the reply has its value as `parsed`. `tools` may be plain functions.
        """
        return Stream[Parsed](self._chat(messages, response_format, options)).reply()

    def complete(self, prompt: _Prompt, **options: Unpack[CompleteOptions]) -> Reply:
        """Continue a text, or a list of token ids. The options are those of /v1/completions."""
        return Stream(self._completion(prompt, options)).reply()

    def stream_chat(
        self, messages: _Messages, *, response_format: _Format[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Stream[Parsed]:
        return Stream(self._chat(messages, response_format, options))

    def stream_complete(self, prompt: _Prompt, **options: Unpack[CompleteOptions]) -> Stream:
        return Stream(self._completion(prompt, options))

    async def achat(
        self, messages: _Messages, *, response_format: _Format[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Reply[Parsed]:
        """Do as `chat` does, under asyncio. Cancelling the task stops the work."""
        return await AsyncStream[Parsed](self._chat(messages, response_format, options)).reply()

    async def acomplete(self, prompt: _Prompt, **options: Unpack[CompleteOptions]) -> Reply:
        return await AsyncStream(self._completion(prompt, options)).reply()

    def astream_chat(
        self, messages: _Messages, *, response_format: _Format[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream[Parsed]:
        return AsyncStream(self._chat(messages, response_format, options))

    def astream_complete(self, prompt: _Prompt, **options: Unpack[CompleteOptions]) -> AsyncStream:
        return AsyncStream(self._completion(prompt, options))

    def embed(self, texts: str | Sequence[str], **options: Unpack[EmbedOptions]) -> list[list[float]]:
        """Return a vector for each text; a string is one text. The options are those of /v1/embeddings."""
        from warmlm.api.openai.embeddings import EmbeddingExchange
        from warmlm.inference.request import EmbedRequest

        inputs = [texts] if isinstance(texts, str) else list(texts)
        fields = _fields("embeddings", options, {"input": inputs}, _CALLER - 1)
        with self._hold(fields, EmbedRequest) as model:
            choices = _run(model, EmbeddingExchange(fields, model).request) if inputs else []
        return [choice.vector.tolist() for choice in choices]

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool | None = None,
        max_chunks_per_doc: int | None = None,
        max_tokens_per_doc: int | None = None,
    ) -> list[float]:
        """Return each document's relevance to the query, in the documents' order. Higher is better.

        A long document gets the score of its best chunk. The options are those of /v1/rerank.
        """
        from warmlm.api.openai.rerank import RerankExchange
        from warmlm.inference.request import ScoreRequest

        listed = [documents] if isinstance(documents, str) else list(documents)
        if not listed:
            return []
        options = {
            "truncate": truncate,
            "max_chunks_per_doc": max_chunks_per_doc,
            "max_tokens_per_doc": max_tokens_per_doc,
        }
        fields = _fields("rerank", options, {"query": query, "documents": listed}, _CALLER - 1)
        with self._hold(fields, ScoreRequest) as model:
            exchange = RerankExchange(fields, model)
            return exchange.scores(_run(model, exchange.request))

    def serve(self, host: str = "127.0.0.1", port: int = 0, *, api_key: str | None = None) -> str:
        """Serve HTTP from a background thread until the model is closed. Return the URL, without /v1."""
        from warmlm.server import in_background, listening

        self._refuse_if_closed()
        settings = replace(self._settings, host=host, port=port, api_key=api_key)
        with rewording():
            return self._opened.enter_context(in_background(listening(settings, self._catalog)))

    def close(self) -> None:
        """End open requests, flush the cache, and give back the threads and the memory."""
        from warmlm.inference.device import release_memory

        self._opened.close()
        if os.getpid() == self._process:  # in a forked child, MLX would wait for threads that are not there
            release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat(self, messages: _Messages, response_format: object, options: Mapping[str, Any]) -> Prepare:
        from warmlm.api.openai.chat import ChatExchange

        options = dict(options)
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(map(dict, messages))
        system = options.pop("system", None)
        if system is not None:
            listed.insert(0, {"role": "system", "content": system})
        is_type = isinstance(response_format, type) or get_origin(response_format) is not None
        options["response_format"] = schemas.response_format(response_format) if is_type else response_format
        if isinstance(options.get("tools"), list | tuple):
            options["tools"] = [schemas.tool_for(tool) if callable(tool) else tool for tool in options["tools"]]
        if callable(options.get("tool_choice")):
            options["tool_choice"] = {"function": {"name": schemas.name_of(options["tool_choice"])}}
        fields = _fields("chat", options, {"messages": listed}, _CALLER)
        return self._preparer(ChatExchange, fields, partial(schemas.parse, response_format) if is_type else None)

    def _completion(self, prompt: _Prompt, options: Mapping[str, object]) -> Prepare:
        from warmlm.api.openai.completions import CompletionExchange

        prompts = [prompt if isinstance(prompt, str) else list(prompt)]
        return self._preparer(CompletionExchange, _fields("completions", options, {"prompt": prompts}, _CALLER))

    def _preparer(
        self, exchange_class: "type[OpenAIExchange]", fields: "Fields", parse: Callable[[str], object] | None = None
    ) -> Prepare:
        from warmlm.api.parse.conversation import single
        from warmlm.inference.request import GenerateRequest

        def prepare(sink: Sink) -> Submitted:
            with self._hold(fields, GenerateRequest) as model:
                exchange = exchange_class(fields, model)
                job = model.submit(single(fields, exchange.request), sink)
                return Submitted(exchange, job, lambda reply: self._next_turns.offer(exchange, reply, model), parse)

        return prepare

    @contextmanager
    def _hold(self, fields: "Fields", asks: "type[Request]") -> "Iterator[LoadedModel]":
        """Hold the model that does what is asked. The option `model` picks an adapter by its name."""
        self._refuse_if_closed()
        with rewording(), self._catalog.hold(fields.string("model"), asks) as model:
            yield model

    def _refuse_if_closed(self) -> None:
        if self._catalog.ended.done() or not self._catalog.ready.done():
            raise RequestError("the model is closed", status=503)


def _bytes(name: str, size: _Size) -> int:
    try:
        return values.size(size) if isinstance(size, str) else size
    except values.BadValue as error:
        raise StartupError(f"{name}: {error}.") from None


def _fields(route: str, options: Mapping[str, object], inputs: JsonObject, caller: int) -> "Fields":
    """Return a request's fields, and warn of options that the route does not have."""
    from warmlm.api.parse.field_table import unknown_fields
    from warmlm.api.parse.fields import Fields

    for name in unknown_fields(route, options):
        warnings.warn(f"warmlm has no option {name!r}, and ignores it", stacklevel=caller)
    listed = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return Fields(listed | inputs)


def _run(model: "LoadedModel", request: "Request") -> list[builder.Choice]:
    """Submit a request, and wait for its results. Ctrl-C cancels it."""
    arrived: queue.SimpleQueue[Event] = queue.SimpleQueue()
    reply = builder.Reply(request.choices)
    job = model.submit(request, arrived.put)
    try:
        reply.add_all(iter(arrived.get, None))
    finally:
        job.cancel()
    return reply.choices
