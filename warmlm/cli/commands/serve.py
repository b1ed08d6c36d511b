"""`warmlm serve` answers HTTP until it is told to stop. SIGHUP makes it read the config file again."""

import argparse
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

from warmlm.cli.flags import add_flags, read_settings
from warmlm.errors import StartupError
from warmlm.settings import DEFAULT_MODEL, Settings

log = logging.getLogger("warmlm")

_OPEN_FILES = 4096  # room for every connection that the listener allows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional", nargs="*", metavar="MODEL", help=f"Hub ids, folders or files ({DEFAULT_MODEL})")
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    settings = read_settings(arguments)
    log.setLevel(settings.log_level.upper())
    arguments.defaults = {"memory_limit": settings.memory_limit}  # the default depends on what is free at the start
    _allow_more_open_files()
    try:
        asyncio.run(_serve_until_signal(settings, arguments))
    except StartupError as error:
        from warmlm.models.fit import TooLarge

        if isinstance(error, TooLarge):  # no other command has this remedy
            raise StartupError(f"{error} With --workers, several machines can share a model.") from None
        raise
    return 0


async def _serve_until_signal(settings: Settings, arguments: argparse.Namespace) -> None:
    import asyncio

    from warmlm.server import serve

    stop = asyncio.Event()
    reloads: asyncio.Queue[Settings] = asyncio.Queue()
    had_terminal = sys.stderr.isatty()

    def on_signal() -> None:
        if stop.is_set():
            os._exit(130)
        stop.set()

    def on_hangup() -> None:
        if had_terminal and not sys.stderr.isatty():  # its window has been closed
            stop.set()
            return
        try:
            reloads.put_nowait(read_settings(arguments))
        except StartupError as error:
            log.error("the old settings stay: %s", error)

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, on_hangup)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await serve(settings, stop, reloads)


def _allow_more_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
