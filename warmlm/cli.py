"""Runs the command line. Only the command that was asked for is imported, so that each starts quickly."""

import argparse
import gc
import importlib
import logging
import os
import sys
import threading

from warmlm.errors import StartupError
from warmlm.version import VERSION

# Each is a module in `warmlm.commands`, with the functions `add_arguments` and `run`.
_COMMANDS = {
    "serve": "serve models over HTTP",
    "launch": "start a coding agent that is set up for this server",
    "cache": "list or clear the disk cache",
    "bench": "measure this machine's speed",
    "bridge": "run models for another program, over stdin and stdout",
    "worker": "run one rank of a model that `warmlm serve --workers` shards across machines",
}
_EPILOG = "The flags of serve also read variables: --cache-dir reads WARMLM_CACHE_DIR."
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    _log_to_stderr()
    gc.set_threshold(50_000)  # at the default, collecting is a sixth of the time that the imports take
    try:
        status: int = arguments.run(arguments)
    except StartupError as error:
        print(f"warmlm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if any(thread.name == "warmlm-inference" for thread in threading.enumerate()):
        # It is stuck, or still loading. Python would wait for the download's threads, and there is nothing to save.
        sys.stdout.flush()
        os._exit(status)
    return status


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parses the arguments. For `launch`, those after `--` belong to the client, and are kept as `passed_on`."""
    end = argv.index("--") if argv[:1] == ["launch"] and "--" in argv else len(argv)
    return _parser(argv[:1]).parse_args(argv[:end], argparse.Namespace(passed_on=argv[end + 1 :]))


def _parser(wanted: list[str] | None = None) -> argparse.ArgumentParser:
    """Lists every command, with the arguments of the wanted ones."""
    parser = argparse.ArgumentParser(prog="warmlm", description="A small, fast LLM server on MLX.")
    parser.add_argument("--version", action="version", version=f"warmlm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, about in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, epilog=_EPILOG, allow_abbrev=False)
        if wanted is None or name in wanted:
            module = importlib.import_module(f"warmlm.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _log_to_stderr() -> None:
    log = logging.getLogger("warmlm")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.DEBUG if os.environ.get("WARMLM_DEBUG") else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it reports that PyTorch is missing
