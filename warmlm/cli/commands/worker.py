"""`warmlm worker` runs one rank of a sharded model."""

import argparse
import signal
from contextlib import suppress

from warmlm.cli.flags import add_flags, read_settings

_FLAGS = "--host --port --api-key --model --trust-remote-code --device --threads --memory-limit --cache-dir --log-level"
_HELP = {
    "port": "port to listen on (9998; 0 picks one)",
    "api_key": "key that the root must have; needed off loopback",
    "model": "this machine's copy of the model, if the root's name for it does not lead there",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS, _HELP, config=False)
    parser.set_defaults(defaults={"port": 9998, "model": ""})


def run(arguments: argparse.Namespace) -> int:
    from warmlm.inference.distributed.worker import Worker

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        Worker(read_settings(arguments)).run()
    return 0
