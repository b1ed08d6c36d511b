"""What every dialect's handler does the same way: validate off the I/O thread, submit, and follow the events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Protocol, TypeVar

from warmlm.api.fields import Fields
from warmlm.errors import RequestError, StartupError
from warmlm.httpcore import messages as http
from warmlm.httpcore.json_body import json_response, read_object
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.sse import event_stream
from warmlm.inference.host import Host, Served
from warmlm.inference.request import Event, Failure, Request, Usage

HEARTBEAT_SECONDS = 5.0

_T = TypeVar("_T")


class Exchange(Protocol):
    """One validated request in some dialect, which formats the reply."""

    request: Request
    stream: bool
    refusal: RequestError | None  # for a dialect that wants an error as an event of its stream

    def opening(self) -> Iterable[bytes]: ...

    def translate(self, event: Event) -> Iterable[bytes]: ...

    def heartbeat(self) -> bytes:
        """A real event of the dialect that says nothing. Some clients ignore SSE comments, and some fail on them."""

    def whole(self, events: list[Event]) -> dict[str, Any]:
        """The reply that is not streamed. The events end with `Usage`."""


class Service:
    def __init__(self, host: Host, limits: Limits, timeout: float | None) -> None:
        self._host, self._limits, self._timeout = host, limits, timeout
        self._workers = ThreadPoolExecutor(4, "warmlm-request")

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def plain(self, answer: Callable[[Fields, Served], dict[str, Any]]) -> http.Handler:
        """A handler for a request that needs the tokenizer, and not the model."""

        async def handle(request: http.Request) -> http.Response:
            return (await self._read(request, lambda fields, served: json_response(answer(fields, served))))[0]

        return handle

    def generating(self, read: Callable[[Fields, Served], Exchange]) -> http.Handler:
        async def handle(request: http.Request) -> http.Response:
            exchange, served = await self._read(request, read)
            loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event]()
            events: list[Event] = []

            def sink(event: Event) -> None:
                if not exchange.stream and not isinstance(event, Usage | Failure):
                    events.append(event)  # nobody need wake for it
                    return
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(queue.put_nowait, event)

            if exchange.refusal:
                queue.put_nowait(Failure(exchange.refusal))
                return event_stream(_stream(exchange, queue), lambda: None)
            job = served.engine.submit(exchange.request, sink)
            late = Failure(RequestError(f"the request took more than --request-timeout, {self._timeout} s", status=504))
            timer = loop.call_later(self._timeout, queue.put_nowait, late) if self._timeout else None
            with ExitStack() as running:
                running.callback(job.cancel)
                running.callback(timer.cancel if timer else lambda: None)
                first = None
                if not exchange.stream or served.mode == "socket":
                    # An outside engine has no stream to lose, and by waiting we can give its faults their status.
                    with suppress(TimeoutError):
                        first = await asyncio.wait_for(queue.get(), HEARTBEAT_SECONDS if exchange.stream else None)
                if isinstance(first, Failure):
                    raise first.error
                if exchange.stream or not first:
                    return event_stream(_stream(exchange, queue, first), running.pop_all().close)
            events.append(first)
            return await loop.run_in_executor(self._workers, lambda: json_response(exchange.whole(events)))

        return handle

    async def _read(self, request: http.Request, read: Callable[[Fields, Served], _T]) -> tuple[_T, Served]:
        """A request that comes while the model loads waits for it."""
        try:
            served = self._host.served or await asyncio.wrap_future(self._host.loaded)
        except StartupError:
            raise RequestError("the model failed to load", status=503) from None
        result = await asyncio.get_running_loop().run_in_executor(
            self._workers, lambda: read(Fields(read_object(request.body, self._limits.json_depth)), served)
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
