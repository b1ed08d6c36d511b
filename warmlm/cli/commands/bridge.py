"""`warmlm bridge` runs models for another program, over stdin and stdout."""

import argparse
import signal

from warmlm.cli.flags import add_flags, read_settings

_FLAGS = (
    "--quantize --quantize-effort --kv-bits --trust-remote-code --device --threads --parallel --memory-limit "
    "--cache-memory --cache-dir --log-level"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS, config=False)


def run(arguments: argparse.Namespace) -> int:
    from warmlm.api.bridge import Bridge

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it flushes the cache
    Bridge(read_settings(arguments)).run()
    return 0
