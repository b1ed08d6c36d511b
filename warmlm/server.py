"""Wires settings, engine, routes and listener together."""

import asyncio
import errno
import logging
import os
import shlex
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any, TypeVar

from warmlm.api.access import Access, is_loopback
from warmlm.api.app import App
from warmlm.api.metrics import MetricsRoute
from warmlm.api.service import Service
from warmlm.api.status import Status
from warmlm.errors import StartupError
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.listener import Listener
from warmlm.inference.catalog import Catalog
from warmlm.inference.served import ServedModel
from warmlm.settings import Settings

log = logging.getLogger("warmlm")
_T = TypeVar("_T")
_HELLO = '{"messages": [{"role": "user", "content": "Hello"}]}'
_LAST_WORD_SECONDS = 0.5  # for an interrupted reply to say so


@asynccontextmanager
async def listening(settings: Settings, host: Catalog, grace: float = 0) -> AsyncIterator[str]:
    """Answers HTTP for `host`'s model, and gives the URL. At the end, open requests have `grace` seconds."""
    limits = Limits.within(settings.memory_limit)
    service = Service(host, limits, settings.request_timeout)
    app = App(service, Status(host, settings), MetricsRoute(host, settings.memory_limit), Access(settings))
    listener = Listener(app, limits)
    try:
        yield await _bind(listener, settings)
        await listener.wind_up(grace if host.main else 0)
        service.interrupt()
        await listener.wind_up(_LAST_WORD_SECONDS)
    finally:
        await listener.close()
        service.close()


@contextmanager
def in_background(manager: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
    """Holds `manager` open on an event loop in a thread of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="warmlm-http", daemon=True)
    thread.start()
    try:
        value = asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
        try:
            yield value
        finally:
            asyncio.run_coroutine_threadsafe(manager.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    """Serves until `stop` is set. Raises `StartupError`, or what killed the inference thread."""
    host = Catalog(settings)
    stopped: asyncio.Future[Any] = asyncio.create_task(stop.wait())
    try:
        async with listening(settings, host, settings.shutdown_grace) as url:
            log.info("warmlm listening on %s", url)
            if not (settings.unix_socket or settings.api_key or is_loopback(settings.host)):
                log.warning("WARNING: anyone who can reach this machine can use the server; set --api-key")
            host.start()
            host.loaded.add_done_callback(lambda _: _announce(host.main, settings, url))
            ended = asyncio.wrap_future(host.ended)
            await asyncio.wait([stopped, ended], return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                ended.result()
            log.info("stopping; a second signal exits at once")
    finally:
        stopped.cancel()
        await asyncio.to_thread(host.stop)


async def _bind(listener: Listener, settings: Settings) -> str:
    where, flag = (
        (settings.unix_socket, "--unix-socket")
        if settings.unix_socket
        else (f"{settings.host}:{settings.port}", "--port")
    )
    try:
        if settings.unix_socket:
            await listener.listen_unix(settings.unix_socket)
            return f"unix:{settings.unix_socket}"
        return await listener.listen_tcp(settings.host, settings.port)
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"--host {settings.host} is not an address or a name that this machine knows.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"{where} is in use; stop what is using it, or pick another with {flag}.") from None
        raise StartupError(f"can't listen on {where}: {os.strerror(error.errno) if error.errno else error}.") from None


def _announce(served: ServedModel | None, settings: Settings, url: str) -> None:
    if not served:
        return
    target = f"--unix-socket {shlex.quote(str(settings.unix_socket))} http://localhost" if settings.unix_socket else url
    key = ' -H "Authorization: Bearer $WARMLM_API_KEY"' if settings.api_key else ""
    log.info(
        "serving %s (kernels %s, mode %s, context %d)",
        served.name,
        served.kernels,
        served.mode,
        served.prompter.maximum + 1,
    )
    if served.generates and not settings.unix_socket:
        log.info("chat in a browser at %s", url)
    route, body = ("chat/completions", _HELLO) if served.generates else ("embeddings", '{"input": "Hello"}')
    log.info("try: curl %s/v1/%s%s -d '%s'", target, route, key, body)
