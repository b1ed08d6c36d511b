"""The command line. Each command imports what it needs, so that --help is instant."""

import argparse
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

from warmlm.errors import StartupError
from warmlm.flags import add_flags, read_settings
from warmlm.settings import DEFAULT_MODEL, Settings
from warmlm.version import VERSION

_OPEN_FILES = 4096  # room for every connection that the listener allows
_WORKER_HELP = {
    "port": "port to listen on (9998; 0 picks one)",
    "api_key": "key that the root must have; needed off loopback",
    "model": "this machine's copy of the model, if the root's name for it does not lead there",
}


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    _log_to_stderr()
    gc.set_threshold(50_000)  # at the default, collecting is a sixth of the time that the imports take
    try:
        arguments.command(read_settings(arguments))
        status = 0
    except StartupError as error:
        print(f"warmlm: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    if any(thread.name == "warmlm-inference" for thread in threading.enumerate()) and status != 1:
        # It is stuck, or still loading. Python would wait for the download's threads, and there is nothing to save.
        sys.stdout.flush()
        os._exit(status)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmlm", description="A small, fast LLM server on MLX.")
    parser.add_argument("--version", action="version", version=f"warmlm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    variables = "Each flag also reads a variable: --cache-dir reads WARMLM_CACHE_DIR."
    for name, command, flags, about in (
        ("serve", _serve, None, "serve a model over HTTP"),
        ("bench", _bench, "model --device --threads", "measure this machine's speed"),
    ):
        sub = commands.add_parser(name, help=about, description=about, epilog=variables, allow_abbrev=False)
        sub.add_argument("positional", nargs="?", metavar="MODEL", help=f"a Hub id or a folder ({DEFAULT_MODEL})")
        add_flags(sub, flags)
        sub.set_defaults(command=command)
    about = "run models for another program, over stdin and stdout"
    sub = commands.add_parser("bridge", help=about, description=about, epilog=variables, allow_abbrev=False)
    add_flags(
        sub, "--quantize --trust-remote-code --device --threads --parallel --memory-limit --cache-memory --cache-dir"
    )
    sub.set_defaults(command=_bridge)
    about = "take a share of a model that `warmlm serve --workers` runs on another machine"
    sub = commands.add_parser("worker", help=about, description=about, epilog=variables, allow_abbrev=False)
    add_flags(
        sub,
        "--host --port --api-key --model --trust-remote-code --device --threads --memory-limit --cache-dir",
        _WORKER_HELP,
    )
    sub.set_defaults(command=_worker, defaults={"port": 9998, "model": ""})
    actions = commands.add_parser("cache", help="list or clear the disk cache").add_subparsers(required=True)
    for name, command, about in (
        ("list", _cache_list, "show what is stored"),
        ("clear", _cache_clear, "delete it all"),
    ):
        sub = actions.add_parser(name, help=about, description=about, allow_abbrev=False)
        add_flags(sub, "--cache-dir")
        sub.set_defaults(command=command)
    return parser


def _log_to_stderr() -> None:
    log = logging.getLogger("warmlm")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.DEBUG if os.environ.get("WARMLM_DEBUG") else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it reports that PyTorch is missing


def _serve(settings: Settings) -> None:
    import asyncio

    from warmlm.server import serve

    async def until_signal() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: os._exit(130) if stop.is_set() else stop.set()
            )
        await serve(settings, stop)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))
    asyncio.run(until_signal())


def _bridge(settings: Settings) -> None:
    from warmlm.api.bridge import Bridge

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it flushes the cache
    Bridge(settings).run()


def _worker(settings: Settings) -> None:
    from warmlm.inference.distributed.worker import Worker

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        Worker(settings).run()


def _bench(settings: Settings) -> None:
    from warmlm.bench import bench

    for line in bench(settings):
        print(line, flush=True)


def _cache_list(settings: Settings) -> None:
    from warmlm.cache.folder import summarise

    root = settings.cache_root
    summaries = summarise(root)
    if summaries:
        print(f"{'SIZE':>10}  {'TOKENS':>9}  {'LAST USED':16}  MODEL")
    for each in summaries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used))
        model = "".join(character for character in each.model if character.isprintable())
        print(f"{_megabytes(each.nbytes):>10}  {each.tokens:>9}  {used}  {model} ({each.folder.relative_to(root)})")
    print(f"{_megabytes(sum(each.nbytes for each in summaries))} in {root}")


def _cache_clear(settings: Settings) -> None:
    from warmlm.cache.folder import clear

    root = settings.cache_root
    try:
        print(f"removed {_megabytes(clear(root))} from {root}")
    except OSError as error:
        raise StartupError(f"can't clear {root}: {error.strerror}.") from None


def _megabytes(count: int) -> str:
    return f"{count / 2**20:.1f} MB"
