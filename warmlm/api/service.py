"""Does what every dialect's routes do alike: validate off the event loop, submit the request, follow its events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import TypeVar

from warmlm.api.exchange import Exchange, Query
from warmlm.api.inbox import Inbox
from warmlm.api.lazy_json import iter_json
from warmlm.api.next_turn import IdleWorker, NextTurn
from warmlm.api.parse.fields import Fields
from warmlm.api.recall import CallMemory
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore import messages as http
from warmlm.httpcore.json_body import read_object
from warmlm.httpcore.limits import Limits
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Event, Failure, Usage
from warmlm.inference.handle import ModelHandle
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest, Request
from warmlm.json_types import Json
from warmlm.settings import Settings

HEARTBEAT_SECONDS = 5.0
_LARGE_BODY_BYTES = 2**19
_REPLY_CHUNK_BYTES = 2**20  # A longer reply is sent in chunks, as it is encoded.
_EVENTS_PER_WRITE = 64
_JSON_HEADERS = {"Content-Type": "application/json"}
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Result = TypeVar("_Result")
Reader = Callable[[Fields, LoadedModel], _Result]


class Service:
    """Makes HTTP handlers out of a dialect's readers."""

    def __init__(self, catalog: Catalog, settings: Settings, limits: Limits) -> None:
        self.catalog = catalog
        self.settings = settings
        self.calls = CallMemory()
        self._limits = limits
        self._workers = ThreadPoolExecutor(4, "warmlm-request")
        # Parsed, a body may take many times its size. In single file, large ones also leave the other workers free.
        self._large_worker = ThreadPoolExecutor(1, "warmlm-large-request")
        self._idle_worker = IdleWorker()
        self._open: set[Inbox] = set()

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
        self._idle_worker.close()

    def plain(self, answer: Reader[Json], asks: type[Request] | None = GenerateRequest) -> http.Handler:
        """Make a handler for a request that needs a model's tokenizer, and no forward pass."""

        async def handle(request: http.Request) -> http.Response:
            async with self.model_for(request, asks) as model:
                reply = await self.prepare(request, lambda fields: answer(fields, model))
            return await self.json_reply(lambda: reply)

        return handle

    def computing(self, read: Reader[Query], asks: type[Request]) -> http.Handler:
        """Make a handler for a request to an embedding model or a reranker."""

        async def handle(request: http.Request) -> http.Response:
            async with self.model_for(request, asks) as model:
                query = await self.prepare(request, lambda fields: read(fields, model))
                events = await self.collect(query.request, model)
            return await self.json_reply(lambda: query.whole(events))

        return handle

    def generating(self, read: Reader[Exchange]) -> http.Handler:
        """Make a handler for a request to generate text."""

        async def handle(request: http.Request) -> http.Response:
            async with self.model_for(request, GenerateRequest) as model:
                exchange = await self.prepare(request, lambda fields: read(fields, model))
                return await self.reply(exchange, model)

        return handle

    @asynccontextmanager
    async def model_for(self, request: http.Request, asks: type[Request] | None) -> AsyncIterator[LoadedModel]:
        """Find the model that a request names, and hold it. The parsed body is too large to keep while it loads."""

        def find(fields: Fields) -> tuple[ModelHandle, str | None]:
            name = fields.string("model")
            return self.catalog.find(name, asks), name

        await self.ready()
        async with self.lease(*await self.prepare(request, find)) as model:
            yield model

    @asynccontextmanager
    async def lease(self, handle: ModelHandle, name: str | None) -> AsyncIterator[LoadedModel]:
        """Wait for a model to load, and keep it loaded. A client that leaves meanwhile gives its place up."""
        with handle.lease(name) as lease:
            if not lease.model.done():
                with suppress(StartupError):  # `result` words it for a client
                    await asyncio.wrap_future(lease.model)
            yield lease.result()

    async def ready(self) -> None:
        """Wait until the server has started, so that its models are known."""
        if self.catalog.ready.done() and not self.catalog.ready.exception():
            return
        try:
            await asyncio.wrap_future(self.catalog.ready)
        except StartupError:
            raise RequestError("the model failed to load", status=503) from None

    async def prepare(self, request: http.Request, read: Callable[[Fields], _Result]) -> _Result:
        """Parse a request's body and read it, off the event loop."""
        lane = self._large_worker if len(request.body) > _LARGE_BODY_BYTES else self._workers
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(lane, lambda: read(Fields(read_object(request.body, self._limits))))

    async def in_worker(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def collect(self, request: Request, served: LoadedModel) -> list[Event]:
        """Run a request to its end, and return all of its events."""
        inbox = Inbox(self._limits.all_bodies_bytes, streams=False)
        with self._submit(request, served, inbox):
            await inbox.wait()
        events = inbox.take()
        if isinstance(events[-1], Failure):
            raise events[-1].error
        return events

    async def reply(self, exchange: Exchange, served: LoadedModel) -> http.Response:
        """Run an exchange's request, and answer with a stream or in one piece."""
        next_turn = None
        if exchange.conversation and not served.outside:
            next_turn = NextTurn(exchange.conversation, served, exchange.request.cache_salt)
        if exchange.stream:
            return await self._open_stream(exchange, served, next_turn)
        events = await self.collect(exchange.request, served)
        self._follow(next_turn, events)
        return await self.json_reply(lambda: exchange.whole(events))

    async def json_reply(self, build: Callable[[], Json]) -> http.Response:
        """Build a reply and encode it, both off the event loop."""

        def start() -> tuple[bytes, Iterator[bytes]]:
            pieces = iter_json(build())
            return _next_chunk(pieces), pieces

        first, rest = await self.in_worker(start)
        if len(first) < _REPLY_CHUNK_BYTES:
            return http.Response(200, first, _JSON_HEADERS)
        return http.Response(200, self._chunks(first, rest), _JSON_HEADERS)

    async def _chunks(self, chunk: bytes, rest: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        while chunk:
            yield chunk
            chunk = await self.in_worker(lambda: _next_chunk(rest))

    async def _open_stream(self, exchange: Exchange, served: LoadedModel, next_turn: NextTurn | None) -> http.Response:
        inbox = Inbox(self._limits.all_bodies_bytes, streams=True)
        headers = {"Content-Type": exchange.stream_type, **_STREAM_HEADERS}
        if exchange.refusal:
            inbox.put(Failure(exchange.refusal))
            return http.Response(200, self._stream(exchange, inbox, None), headers)
        with self._submit(exchange.request, served, inbox) as running:
            # An outside engine has no stream to lose, and by waiting we can give its faults their status.
            if served.outside:
                first = await inbox.wait(HEARTBEAT_SECONDS)
                if isinstance(first, Failure):
                    raise first.error
            return http.Response(200, self._stream(exchange, inbox, next_turn), headers, running.pop_all().close)

    async def _stream(
        self, exchange: Exchange, inbox: Inbox, next_turn: NextTurn | None
    ) -> AsyncGenerator[bytes, None]:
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
                self._follow(next_turn, events)
                data = await self._translate(exchange, events)
            else:
                data = exchange.heartbeat()
            if data:
                yield data
                heartbeat_due = now() + HEARTBEAT_SECONDS
            if inbox.has_events:
                await asyncio.sleep(0)  # A backlog must not starve the other connections.

    async def _translate(self, exchange: Exchange, events: list[Event]) -> bytes:
        def frames() -> bytes:
            return b"".join(frame for event in events for frame in exchange.translate(event))

        # One event may hold the log-probabilities of a whole prompt, which take seconds to encode.
        if exchange.request.top_logprobs is not None:
            return await self.in_worker(frames)
        return frames()

    def _submit(self, request: Request, served: LoadedModel, inbox: Inbox) -> ExitStack:
        """Start a request. Closing the result cancels whatever is left of it."""
        running = ExitStack()
        job = served.submit(request, inbox.put)
        running.callback(job.cancel)
        self._open.add(inbox)
        running.callback(self._open.discard, inbox)
        timeout = self.settings.request_timeout
        if timeout:
            late = RequestError(f"the request took more than --request-timeout, {timeout} s", status=504)
            timer = asyncio.get_running_loop().call_later(timeout, inbox.put, Failure(late))
            running.callback(timer.cancel)
        return running

    def _follow(self, next_turn: NextTurn | None, events: list[Event]) -> None:
        """Note a reply's events. After the last, have the next turn prefilled."""
        if next_turn:
            next_turn.follow(events)
            if next_turn.is_users and isinstance(events[-1], Usage):
                self._idle_worker.offer(next_turn.prefill)


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    """Join pieces until they fill a chunk or run out."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _REPLY_CHUNK_BYTES:
            break
    return bytes(chunk)
