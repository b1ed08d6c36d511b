"""The request pipeline, which every route of a model goes through.

1. Find the model that the request names, and wait for it to load.
2. Have the dialect validate the request, on a worker thread.
3. Submit it to the inference thread, whose events come back through an `Inbox`.
4. Fold the events into a `Reply`, and have the dialect translate that: whole, or as a stream.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.exchange import Exchange, TextExchange
from warmlm.api.pipeline.inbox import Inbox
from warmlm.api.pipeline.lazy_json import iter_json
from warmlm.api.pipeline.next_turn import NextTurns
from warmlm.api.pipeline.recall import RecordStore, remember_call
from warmlm.api.pipeline.reply import Reply
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore import messages as http
from warmlm.httpcore.json_body import read_object
from warmlm.httpcore.limits import Limits
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Event, Failure, Usage
from warmlm.inference.handle import Lease, ModelHandle
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest, Request
from warmlm.json_types import Json, JsonObject
from warmlm.models.fit import stored_bytes
from warmlm.settings import Settings

HEARTBEAT_SECONDS = 5.0
_LARGE_BODY_BYTES = 2**19
_REPLY_CHUNK_BYTES = 2**20  # A longer reply is sent in chunks, as it is encoded.
_EVENTS_PER_WRITE = 64
_JSON_HEADERS = {"Content-Type": "application/json"}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Result = TypeVar("_Result")
# Validates a request. A route that needs no forward pass, such as /tokenize, returns its answer at once.
Reader = Callable[[Fields, LoadedModel], Exchange | JsonObject]


@dataclass(frozen=True)
class Target:
    """The model that a request is for."""

    handle: ModelHandle
    name: str | None  # as the request gave it, which may pick an adapter
    keep_alive: float | None = None  # the idle seconds after which the model is to be unloaded


class Service:
    """Runs the pipeline, and holds what the routes share."""

    def __init__(self, catalog: Catalog, settings: Settings, limits: Limits) -> None:
        self.catalog = catalog
        self.settings = settings
        self.store = RecordStore(stored_bytes(settings.memory_limit))
        self._limits = limits
        self._workers = ThreadPoolExecutor(4, "warmlm-request")
        # A parsed body may take many times its size, so large ones go one at a time. They leave the other workers free.
        self._large_worker = ThreadPoolExecutor(1, "warmlm-large-request")
        self._next_turns = NextTurns()
        self._open: set[Inbox] = set()

    def handler(self, read: Reader, asks: type[Request] | None = GenerateRequest) -> http.Handler:
        """Make a route's handler. It needs a model that serves `asks`, or any model for None."""

        def find(fields: Fields) -> Target:
            name = fields.string("model")
            return Target(self.catalog.find(name, asks), name)

        async def handle(request: http.Request) -> http.Response:
            return await self.answer(request, await self.read_body(request, find), read)

        return handle

    async def answer(self, request: http.Request, target: Target, read: Reader) -> http.Response:
        """Run a request on its model. The lease keeps the model loaded until the request has been submitted."""
        with target.handle.lease(target.name) as lease:
            if not lease.model.done():
                await self._wait_for_load(lease)
            model = lease.result()
            if target.keep_alive is not None:
                target.handle.set_keep_alive(target.keep_alive)
            # The body is parsed again here, since it takes too much memory to keep parsed while a model loads.
            exchange = await self.read_body(request, lambda fields: read(fields, model))
            if not isinstance(exchange, Exchange):
                return await self.json_reply(lambda: exchange)
            if isinstance(exchange, TextExchange) and exchange.stream:
                return await self._open_stream(exchange, model)
            reply = await self._collect(exchange, model)
        return await self.json_reply(lambda: exchange.whole(reply))

    async def read_body(self, request: http.Request, read: Callable[[Fields], _Result]) -> _Result:
        """Parse a request's body and read it on a worker thread, once the server has started."""
        await self.ready()
        abandoned = threading.Event()
        workers = self._large_worker if len(request.body) > _LARGE_BODY_BYTES else self._workers

        def work() -> _Result:
            return read(Fields(read_object(request.body, self._limits), abandoned=abandoned))

        try:
            return await asyncio.get_running_loop().run_in_executor(workers, work)
        except asyncio.CancelledError:  # The client has left, or the server is stopping.
            abandoned.set()
            raise

    async def _wait_for_load(self, lease: Lease) -> None:
        try:
            with suppress(StartupError):  # `lease.result` rewords it for a client.
                await asyncio.wait_for(asyncio.wrap_future(lease.model), self.settings.request_timeout)
        except TimeoutError:
            raise self._too_late() from None

    def _too_late(self) -> RequestError:
        message = f"the request took more than --request-timeout, {self.settings.request_timeout} s"
        return RequestError(message, status=504)

    async def _collect(self, exchange: Exchange, model: LoadedModel) -> Reply:
        """Run a request to its end."""
        reply = self._new_reply(exchange)
        if not reply.choices:  # Ollama's clients send no input, to have an embedding model loaded.
            return reply
        inbox = Inbox(self._limits.all_bodies_bytes, streams=False)
        with self._submit(exchange.request, model, inbox):
            await inbox.wait()
        events = inbox.take()
        if len(events) > _EVENTS_PER_WRITE or isinstance(exchange, TextExchange):
            await self.in_worker(lambda: reply.add_all(events))
        else:  # For a few vectors or scores, the change of thread would take longer than the work.
            reply.add_all(events)
        self._next_turns.offer(exchange, reply, model)
        return reply

    async def _open_stream(self, exchange: TextExchange, model: LoadedModel) -> http.Response:
        inbox = Inbox(self._limits.all_bodies_bytes, streams=True)
        headers = {"Content-Type": exchange.stream_type, **_STREAM_HEADERS}
        if exchange.refusal:
            inbox.put(Failure(exchange.refusal))
            return http.Response(200, self._stream(exchange, model, inbox), headers)
        with self._submit(exchange.request, model, inbox) as running:
            # An outside engine answers in one piece, so waiting costs nothing, and lets its error have a status.
            if model.outside:
                first = await inbox.wait(HEARTBEAT_SECONDS)
                if isinstance(first, Failure):
                    raise first.error
            return http.Response(200, self._stream(exchange, model, inbox), headers, running.pop_all().close)

    def _submit(self, request: Request, model: LoadedModel, inbox: Inbox) -> ExitStack:
        """Start a request. Closing the result cancels whatever is left of it."""
        running = ExitStack()
        job = model.submit(request, inbox.put)
        running.callback(job.cancel)
        self._open.add(inbox)
        running.callback(self._open.discard, inbox)
        timeout = self.settings.request_timeout
        if timeout:
            timer = asyncio.get_running_loop().call_later(timeout, inbox.put, Failure(self._too_late()))
            running.callback(timer.cancel)
        return running

    async def _stream(self, exchange: TextExchange, model: LoadedModel, inbox: Inbox) -> AsyncGenerator[bytes, None]:
        reply = self._new_reply(exchange)
        opening = b"".join(exchange.opening())
        if opening:
            yield opening
        now = asyncio.get_running_loop().time
        heartbeat_due = now() + HEARTBEAT_SECONDS
        ended = False
        while not ended:
            if await inbox.wait(heartbeat_due - now()):
                events = inbox.take(_EVENTS_PER_WRITE)
                ended = isinstance(events[-1], Usage | Failure)
                translate = partial(_frames, exchange, reply, events)
                # One event may hold the log-probabilities of a whole prompt, which take seconds to encode.
                data = translate() if exchange.request.top_logprobs is None else await self.in_worker(translate)
                if isinstance(events[-1], Usage):
                    self._next_turns.offer(exchange, reply, model)
            else:
                data = exchange.heartbeat(reply)
            if data:
                yield data
                heartbeat_due = now() + HEARTBEAT_SECONDS
            if inbox.has_events:
                await asyncio.sleep(0)  # A backlog must not starve the other connections.

    def _new_reply(self, exchange: Exchange) -> Reply:
        if not isinstance(exchange, TextExchange):
            return Reply(exchange.request.choices)
        name_call = partial(remember_call, self.store, exchange.call_prefix)
        return Reply(exchange.request.choices, name_call, streamed=exchange.stream)

    async def json_reply(self, build: Callable[[], Json]) -> http.Response:
        """Build a body and encode it, both on a worker thread."""

        def encode() -> Iterator[bytes]:
            yield from iter_json(build())

        pieces = encode()
        first = await self.in_worker(partial(_next_chunk, pieces))
        if len(first) < _REPLY_CHUNK_BYTES:
            return http.Response(200, first, _JSON_HEADERS)
        return http.Response(200, self._chunks(first, pieces), _JSON_HEADERS)

    async def _chunks(self, chunk: bytes, rest: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        while chunk:
            yield chunk
            chunk = await self.in_worker(partial(_next_chunk, rest))

    async def in_worker(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def ready(self) -> None:
        """Wait until the server has started, so that its models are known."""
        if self.catalog.ready.done() and not self.catalog.ready.exception():
            return
        try:
            await asyncio.wrap_future(self.catalog.ready)
        except StartupError:
            raise RequestError("the model failed to load", status=503) from None

    def interrupt(self) -> None:
        """End the replies that are under way, each with its dialect's error."""
        stopping = RequestError("the server is stopping", status=503)
        for inbox in self._open:
            inbox.put(Failure(stopping))
        for handle in self.catalog.handles:
            handle.fail_waiting(stopping)

    def close(self) -> None:
        for workers in (self._workers, self._large_worker):
            workers.shutdown(cancel_futures=True)
        self._next_turns.close()


def _frames(exchange: TextExchange, reply: Reply, events: list[Event]) -> bytes:
    frames: list[bytes] = []
    for event in events:
        for update in reply.add(event):
            frames += exchange.frames(update, reply)
    return b"".join(frames)


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    """Join pieces until they fill a chunk or run out."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _REPLY_CHUNK_BYTES:
            break
    return bytes(chunk)
