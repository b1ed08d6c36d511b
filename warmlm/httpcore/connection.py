"""A connection reads one client's requests, answers them in order, and notices when the client leaves."""

import asyncio
import logging
from contextlib import aclosing, suppress
from typing import Protocol, cast

from warmlm.httpcore import writer
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Request, Response
from warmlm.httpcore.parser import Continue, Parser

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 128 * 1024  # of pipelined requests, while one is being answered
_SMALL_BYTES = 64 * 1024  # a request of this size is served whatever the others hold
_WRITE_BYTES = 64 * 1024
# A client that closes only its sending side looks like one that left. It has this long to get its answer.
_HALF_CLOSE_SECONDS = 0.02


class Application(Protocol):
    def admits(self, head: Request) -> bool:
        """Return False if `respond` would refuse the request whatever its body, which then is not read."""

    async def respond(self, request: Request) -> Response: ...

    def refuse(self, error: HttpError, request: Request | None) -> Response:
        """Return the response for an error. `request` is None when not even its head could be read."""


class Connection(asyncio.Protocol):
    def __init__(self, application: Application, limits: Limits, peers: set["Connection"]) -> None:
        self._application = application
        self._limits = limits
        self._peers = peers
        self._parser = Parser(limits)
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._received = 0
        self._held = 0  # bytes that the current request keeps in memory
        self._admitted = False  # it has one of the limited places
        self._closing = False  # further input is discarded
        self._last = False  # the current request is the last one
        self.idle_since: float | None = None
        self.answered = False  # all has been sent, and it only lingers

    def wind_up(self) -> None:
        """Close the connection after the request that is under way, or now if there is none."""
        self._last = True
        if self.idle_since is not None and not self._transport.get_write_buffer_size():
            self.task.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Refused connections linger. If they counted, clients that retry could keep an idle server full.
        self._admitted = sum(peer._admitted for peer in self._peers) < self._limits.connections
        self._peers.add(self)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self._transport.abort())

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        self._received += len(data)
        self._held += len(data)
        self.idle_since = None
        self._parser.feed(data)
        self._readable.set()
        if self._parser.buffered > _READ_AHEAD_BYTES:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        asyncio.get_running_loop().call_later(_HALF_CLOSE_SECONDS, self.task.cancel)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._parser.close()
        self.task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _run(self) -> None:
        with suppress(TimeoutError, OSError):
            try:
                if not self._admitted:
                    message = f"there are more than {self._limits.connections} open connections"
                    raise HttpError(503, message, {"Retry-After": "1"})
                while await self._serve_one():
                    await asyncio.sleep(0)  # a pipeline must not starve other connections
            except HttpError as error:
                await self._send(self._application.refuse(error, self._parser.head), self._parser.head, last=True)
            await self._linger()

    async def _serve_one(self) -> bool:
        """Answer one request. Return True if the connection can take another."""
        self._held = self._parser.buffered
        request = await self._read()
        if request is None:
            return False
        response = await self._answer(request)
        return await self._send(response, request)

    async def _read(self) -> Request | None:
        """Return the next request, or None once the connection has been idle for too long."""
        now = asyncio.get_running_loop().time
        phase = "idle"
        phase_began = now()
        received_before = self._received
        while not isinstance(event := self._parser.next_event(), Request):
            head = self._parser.head
            if head and not self._application.admits(head):
                self._last = True
                return head
            self._refuse_if_bodies_are_too_large()
            if isinstance(event, Continue):
                await self._write(writer.CONTINUE)
                continue
            if phase != self._parser.phase:
                phase = self._parser.phase
                phase_began = now()
            deadline = phase_began + self._seconds_allowed(phase, self._received - received_before)
            self.idle_since = phase_began if phase == "idle" else None
            self._readable.clear()
            self._transport.resume_reading()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._readable.wait()
            except TimeoutError:
                if phase == "idle":
                    return None
                raise HttpError(408, f"the request's {phase} arrived too slowly") from None
        self._transport.resume_reading()  # or we would not see the client leave
        return event

    def _refuse_if_bodies_are_too_large(self) -> None:
        limit = self._limits.all_bodies_bytes
        if self._held > _SMALL_BYTES and sum(peer._held for peer in self._peers) > limit:
            self._held = 0
            raise HttpError(503, f"open requests hold more than {limit} bytes; try again shortly", {"Retry-After": "1"})

    def _seconds_allowed(self, phase: str, received: int) -> float:
        if phase == "idle":
            return self._limits.idle_seconds
        if phase == "head":
            return self._limits.head_seconds
        return self._limits.body_seconds + received / self._limits.body_rate

    async def _answer(self, request: Request) -> Response:
        try:
            return await self._application.respond(request)
        except HttpError as error:
            return self._application.refuse(error, request)
        except Exception:
            log.exception("a handler failed")
            return self._application.refuse(HttpError(500, "internal error; see the server's log"), request)

    async def _send(self, response: Response, request: Request | None, last: bool = False) -> bool:
        """Write the response. Return True if the connection can take another request."""
        body = response.body
        chunked = not isinstance(body, bytes) and request is not None and request.version >= (1, 1)
        delimited = chunked or isinstance(body, bytes)
        keep_alive = request is not None and request.keep_alive and delimited and not (last or self._last)
        head = writer.head(response, chunked=chunked, keep_alive=keep_alive)
        try:
            if request is not None and request.method == "HEAD":
                await self._write(head)
            elif isinstance(body, bytes):
                await self._write(head + body)
            else:
                async with aclosing(body):
                    await self._write(head)
                    async for data in body:
                        await self._write(writer.chunk(data) if chunked else data)
                await self._write(writer.LAST_CHUNK if chunked else b"")
        except (TimeoutError, OSError):
            raise
        except Exception:
            log.exception("a stream failed")  # closing without the last chunk tells the client
            return False
        finally:
            if response.on_close:
                response.on_close()
        return keep_alive and not self._last

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            if self._transport.is_closing():
                raise ConnectionResetError
            self._transport.write(data[start : start + _WRITE_BYTES])
            await self._drain()

    async def _drain(self) -> None:
        if not self._writable.is_set():
            async with asyncio.timeout(self._limits.write_seconds):
                await self._writable.wait()

    async def _linger(self) -> None:
        """Closing with unread input would reset the connection, and the client could lose our answer."""
        self._closing = True
        self._held = 0
        self._parser.close()
        self._transport.resume_reading()
        self._transport.set_write_buffer_limits(0)
        await self._drain()
        self._transport.write_eof()
        self.answered = True
        await asyncio.sleep(self._limits.linger_seconds)
