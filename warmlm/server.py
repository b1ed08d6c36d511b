"""Wires the models, the routes and the listener together.

The listener turns bytes into HTTP requests, the app's dialects turn those into requests for a model, and the catalog
finds that model, which runs on the inference thread.
"""

import asyncio
import errno
import logging
import os
import shlex
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from warmlm.api.access import is_loopback
from warmlm.api.app import App, build_app
from warmlm.errors import StartupError
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.listener import Listener
from warmlm.inference.catalog import Catalog
from warmlm.inference.info import ModelInfo
from warmlm.settings import Settings
from warmlm.threads import run_in_thread

log = logging.getLogger("warmlm")
_T = TypeVar("_T")
# A route and a body, by a model's first capability.
_EXAMPLES = {
    "chat": ("chat/completions", '{"messages": [{"role": "user", "content": "Hello"}]}'),
    "embeddings": ("embeddings", '{"input": "Hello"}'),
    "rerank": ("rerank", '{"query": "Hello", "documents": ["Hi", "Goodbye"]}'),
}
_NEED_A_RESTART = ("host", "port", "unix_socket", "memory_limit", "device", "sock", "workers")
_LAST_WORD_SECONDS = 0.5  # for an interrupted reply to say so


async def serve(settings: Settings, stop: asyncio.Event, reloads: "asyncio.Queue[Settings]") -> None:
    """Serve until `stop` is set, and follow the settings that come in `reloads`. Raise `StartupError`."""
    catalog = Catalog(settings)
    stopped = asyncio.create_task(_wait_for(stop))
    try:
        # The port opens first, so that a client can wait on /health while the model loads.
        async with listening(settings, catalog, reloads) as url:
            log.info("warmlm listening on %s", url)
            if not (settings.unix_socket or settings.api_key or is_loopback(settings.host)):
                log.warning("WARNING: anyone who can reach this machine can use the server; set --api-key")
            catalog.start(owns_process=True)
            catalog.ready.add_done_callback(lambda _: _announce(catalog, settings, url))
            ended = asyncio.wrap_future(catalog.ended)
            await asyncio.wait([stopped, ended], return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                ended.result()
            log.info("stopping; a second signal exits at once")
    finally:
        stopped.cancel()
        await asyncio.to_thread(catalog.stop)


@asynccontextmanager
async def listening(
    settings: Settings, catalog: Catalog, reloads: "asyncio.Queue[Settings] | None" = None
) -> AsyncIterator[str]:
    """Answer HTTP for the catalog's models, and give the URL.

    Only `warmlm serve` has `reloads`, and gives open requests time to finish at its end.
    """
    limits = Limits.within(settings.memory_limit)
    app = build_app(catalog, settings, limits)
    listener = Listener(app, limits)
    following = asyncio.create_task(_follow(reloads or asyncio.Queue(), catalog, app))
    try:
        yield await _bind(listener, settings)
        has_started = catalog.ready.done() and not catalog.ready.exception()
        await listener.wind_up(app.settings.shutdown_grace if reloads and has_started else 0)
        app.interrupt()
        await listener.wind_up(_LAST_WORD_SECONDS)
    finally:
        following.cancel()
        await listener.close()
        app.close()


@contextmanager
def in_background(manager: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
    """Hold `manager` open on an event loop in a thread of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="warmlm-http", daemon=True)
    thread.start()
    process = os.getpid()
    try:
        yield asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
    finally:
        if os.getpid() == process:  # a forked child has no such thread
            try:
                asyncio.run_coroutine_threadsafe(manager.__aexit__(None, None, None), loop).result()
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.close()


async def _follow(reloads: "asyncio.Queue[Settings]", catalog: Catalog, app: App) -> None:
    """Apply each new set of settings, whole or not at all."""
    while True:
        settings = await reloads.get()
        fixed = {name: getattr(app.settings, name) for name in _NEED_A_RESTART}
        for name in (name for name, value in fixed.items() if getattr(settings, name) != value):
            log.warning("a change of %s needs a restart; the rest is applied", name)
        settings = replace(settings, **fixed)
        try:
            await asyncio.wrap_future(catalog.ready)
            await asyncio.wrap_future(run_in_thread(partial(catalog.reconfigure, settings)))
        except Exception as error:
            log.error("the old settings stay: %s", error)
            continue
        app.reconfigure(settings)
        log.setLevel(settings.log_level.upper())
        log.info("read the settings again; serving %s", _names(catalog))


def _names(catalog: Catalog) -> str:
    return ", ".join(name for handle in catalog.handles for name in handle.spec.names) or "no model yet"


async def _wait_for(event: asyncio.Event) -> None:
    await event.wait()


async def _bind(listener: Listener, settings: Settings) -> str:
    try:
        if settings.unix_socket:
            await listener.listen_unix(settings.unix_socket)
            return f"unix:{settings.unix_socket}"
        return await listener.listen_tcp(settings.host, settings.port)
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"--host {settings.host} is not an address or a name that this machine knows.") from None
    except OSError as error:
        where = settings.unix_socket or f"{settings.host}:{settings.port}"
        flag = "--unix-socket" if settings.unix_socket else "--port"
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"{where} is in use; stop what is using it, or pick another with {flag}.") from None
        raise StartupError(f"can't listen on {where}: {os.strerror(error.errno) if error.errno else error}.") from None


def _announce(catalog: Catalog, settings: Settings, url: str) -> None:
    if catalog.ready.exception():
        return
    info = catalog.default.info if catalog.default else None
    if catalog.several:
        log.info("serving on demand: %s", _names(catalog))
    elif info:
        about = f"kernels {info.kernels}, runner {info.runner}, mode {info.mode}, context {info.context}"
        log.info("serving %s (%s)", info.name, about)
    chats = catalog.several or (info is not None and "chat" in info.capabilities)
    if chats and not settings.unix_socket:
        log.info("chat in a browser at %s", url)
    log.info("try: %s", _example(info, settings, url))


def _example(info: ModelInfo | None, settings: Settings, url: str) -> str:
    """Return a curl command that this server answers."""
    target = f"--unix-socket {shlex.quote(str(settings.unix_socket))} http://localhost" if settings.unix_socket else url
    key = ' -H "Authorization: Bearer $WARMLM_API_KEY"' if settings.api_key else ""
    if not (info and info.capabilities):
        return f"curl {target}/v1/models{key}"
    route, body = _EXAMPLES[info.capabilities[0]]
    return f"curl {target}/v1/{route}{key} -d '{body}'"
