"""Runs the command line. Only the command that was asked for is imported, so that each starts quickly."""

import argparse
import gc
import importlib
import logging
import os
import sys
import threading

from warmlm.cli.flags import read_log_level
from warmlm.cli.terminal import warn
from warmlm.errors import StartupError
from warmlm.version import VERSION

# Each is a module in `warmlm.cli.commands`, with the functions `add_arguments` and `run`.
_COMMANDS = {
    "serve": "serve models over HTTP",
    "run": "chat with a model in the terminal, or answer one prompt",
    "launch": "start a coding agent that is set up for this server",
    "search": "find models on the Hub that run here",
    "pull": "download a model",
    "list": "list the downloads and the quantised copies",
    "ps": "list the models that the running server has loaded",
    "show": "describe a model",
    "stop": "have the running server unload a model",
    "rm": "remove downloads and quantised copies",
    "cache": "list or clear the disk cache",
    "bench": "measure this machine's speed",
    "bridge": "run models for another program, over stdin and stdout",
    "worker": "run one rank of a model that `warmlm serve --workers` shards across machines",
}
_EPILOG = "The flags of serve also read variables: --cache-dir reads WARMLM_CACHE_DIR."
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(50_000)  # at the default, collecting is a sixth of the time that the imports take
    try:
        _log_to_stderr(read_log_level(arguments))
        status: int = arguments.run(arguments)
    except StartupError as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        status = _INTERRUPTED
    is_working = any(thread.name in ("warmlm-inference", "warmlm-loading") for thread in threading.enumerate())
    if is_working and argv is None:  # a caller that gives the arguments owns the process
        # A model is stuck or still loading, so there is nothing to save. A normal exit would wait for its download.
        sys.stdout.flush()
        os._exit(status)
    return status


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse the arguments. For `launch`, those after `--` belong to the client, and are kept as `passed_on`."""
    end = argv.index("--") if argv[:1] == ["launch"] and "--" in argv else len(argv)
    parser = _parser(argv[:1])
    arguments, left_over = parser.parse_known_args(argv[:end])
    if left_over and argv[0] == "cache":  # argparse can't intermix the arguments of a command with actions
        parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    if left_over:  # a flag may stand between two positional arguments
        arguments = arguments.parser.parse_intermixed_args(argv[1:end])
    arguments.passed_on = argv[end + 1 :]
    return arguments


def _parser(wanted: list[str] | None = None) -> argparse.ArgumentParser:
    """List every command, with the arguments of the wanted ones."""
    parser = argparse.ArgumentParser(prog="warmlm", description="A small, fast LLM server on MLX.")
    parser.add_argument("--version", action="version", version=f"warmlm {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, about in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, epilog=_EPILOG, allow_abbrev=False)
        if wanted is None or name in wanted:
            module = importlib.import_module(f"warmlm.cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, parser=command)
    return parser


class _Formatter(logging.Formatter):
    """Puts the time before each line, except the server's announcements, which scripts read and people copy."""

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return line if record.module == "server" else f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {line}"


def _log_to_stderr(level: str) -> None:
    log = logging.getLogger("warmlm")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level.upper())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # Otherwise it warns that PyTorch is missing.
