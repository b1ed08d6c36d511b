"""What every dialect's handler does the same way: validate off the I/O thread, submit, and follow the events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Protocol, TypeVar

from warmlm.api.parse.fields import Fields
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore import messages as http
from warmlm.httpcore.json_body import json_response, read_object
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.sse import event_stream
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Event, Failure, Usage
from warmlm.inference.request import Request
from warmlm.inference.served import ServedModel

HEARTBEAT_SECONDS = 5.0
_LARGE_BYTES = 2**19

_T = TypeVar("_T")


class Query(Protocol):
    """One validated request in some dialect, which formats the reply."""

    @property
    def request(self) -> Request: ...

    def whole(self, events: list[Event]) -> dict[str, Any] | bytes:
        """The reply that is not streamed. The events end with `Usage`."""


class Exchange(Query, Protocol):
    """One whose reply may be a stream."""

    stream: bool
    refusal: RequestError | None  # for a dialect that wants an error as an event of its stream

    def opening(self) -> Iterable[bytes]: ...

    def translate(self, event: Event) -> Iterable[bytes]: ...

    def heartbeat(self) -> bytes:
        """A real event of the dialect that says nothing. Some clients ignore SSE comments, and some fail on them."""


class Service:
    def __init__(self, host: Catalog, limits: Limits, timeout: float | None) -> None:
        self._catalog, self._limits, self._timeout = host, limits, timeout
        self._workers = ThreadPoolExecutor(4, "warmlm-request")
        # Parsed, a body may take many times its size. In single file, large ones also leave the others free.
        self._large_worker = ThreadPoolExecutor(1, "warmlm-large-request")
        self._open: set[asyncio.Queue[Event]] = set()

    def interrupt(self) -> None:
        """Ends the replies that are under way, each with its dialect's error."""
        for queue in self._open:
            queue.put_nowait(Failure(RequestError("the server is stopping", status=503)))

    def close(self) -> None:
        for workers in (self._workers, self._large_worker):
            workers.shutdown(cancel_futures=True)

    def plain(self, answer: Callable[[Fields, ServedModel], dict[str, Any]]) -> http.Handler:
        """A handler for a request that needs the tokenizer, and not the model."""

        async def handle(request: http.Request) -> http.Response:
            return (await self._read(request, lambda fields, served: json_response(answer(fields, served))))[0]

        return handle

    def computing(self, read: Callable[[Fields, ServedModel], Query]) -> http.Handler:
        async def handle(request: http.Request) -> http.Response:
            return await self._collect(*await self._read(request, read, embeds=True))

        return handle

    def generating(self, read: Callable[[Fields, ServedModel], Exchange]) -> http.Handler:
        async def handle(request: http.Request) -> http.Response:
            exchange, served = await self._read(request, read)
            if not exchange.stream:
                return await self._collect(exchange, served)
            queue, first = asyncio.Queue[Event](), None
            if exchange.refusal:
                return event_stream(_stream(exchange, queue, Failure(exchange.refusal)), lambda: None)
            with self._submit(exchange.request, served, queue) as running:
                # An outside engine has no stream to lose, and by waiting we can give its faults their status.
                if served.mode == "socket":
                    with suppress(TimeoutError):
                        first = await asyncio.wait_for(queue.get(), HEARTBEAT_SECONDS)
                if isinstance(first, Failure):
                    raise first.error
                return event_stream(_stream(exchange, queue, first), running.pop_all().close)

        return handle

    async def _collect(self, query: Query, served: ServedModel) -> http.Response:
        queue, events = asyncio.Queue[Event](), list[Event]()
        with self._submit(query.request, served, queue, events):
            if isinstance(last := await queue.get(), Failure):
                raise last.error
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, lambda: json_response(query.whole([*events, last])))

    def _submit(
        self, request: Request, served: ServedModel, queue: asyncio.Queue[Event], quiet: list[Event] | None = None
    ) -> ExitStack:
        """Events go to `quiet` if it is given, all but the last: nobody need wake for them. Closing cancels."""
        loop, running = asyncio.get_running_loop(), ExitStack()

        def sink(event: Event) -> None:
            if quiet is not None and not isinstance(event, Usage | Failure):
                quiet.append(event)
                return
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, event)

        running.callback(served.submit(request, sink).cancel)
        self._open.add(queue)
        running.callback(self._open.discard, queue)
        if self._timeout:
            late = RequestError(f"the request took more than --request-timeout, {self._timeout} s", status=504)
            running.callback(loop.call_later(self._timeout, queue.put_nowait, Failure(late)).cancel)
        return running

    async def _read(
        self, request: http.Request, read: Callable[[Fields, ServedModel], _T], *, embeds: bool = False
    ) -> tuple[_T, ServedModel]:
        """A request that comes while the model loads waits for it."""
        try:
            served = self._catalog.main or await asyncio.wrap_future(self._catalog.loaded)
        except StartupError:
            raise RequestError("the model failed to load", status=503) from None
        if embeds:
            served = self._catalog.embedder or served
        lane = self._large_worker if len(request.body) > _LARGE_BYTES else self._workers
        result = await asyncio.get_running_loop().run_in_executor(
            lane, lambda: read(Fields(read_object(request.body, self._limits)), served)
        )
        return result, served


async def _stream(
    exchange: Exchange, queue: asyncio.Queue[Event], first: Event | None = None
) -> AsyncGenerator[bytes, None]:
    yield b"".join(exchange.opening())
    now = asyncio.get_running_loop().time
    due = now() + HEARTBEAT_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(due):
                event, first = first or await queue.get(), None
        except TimeoutError:
            data, last = exchange.heartbeat(), False
        else:
            data, last = b"".join(exchange.translate(event)), isinstance(event, Usage | Failure)
        if data:
            yield data
            due = now() + HEARTBEAT_SECONDS
        if last:
            return
