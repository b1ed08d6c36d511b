"""`warmlm serve` answers HTTP until it gets a signal."""

import argparse
import os
import resource
import signal
from contextlib import suppress

from warmlm.cli.flags import add_flags, read_settings
from warmlm.settings import DEFAULT_MODEL, Settings

_OPEN_FILES = 4096  # room for every connection that the listener allows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional", nargs="*", metavar="MODEL", help=f"Hub ids, folders or files ({DEFAULT_MODEL})")
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    import asyncio

    settings = read_settings(arguments)
    _allow_more_open_files()
    asyncio.run(_serve_until_signal(settings))
    return 0


async def _serve_until_signal(settings: Settings) -> None:
    import asyncio

    from warmlm.server import serve

    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            os._exit(130)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await serve(settings, stop)


def _allow_more_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
