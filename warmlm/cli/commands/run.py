"""`warmlm run` chats with a model in the terminal, or answers one prompt from the arguments and a pipe."""

import argparse
import io
import os
import sys
from contextlib import closing

from warmlm.cli.chat.editor import Editor
from warmlm.cli.chat.history import History
from warmlm.cli.chat.interactive import InteractiveChat
from warmlm.cli.chat.options import THINK_VALUES, reply_format
from warmlm.cli.chat.session import Choices, Session
from warmlm.cli.commands import list as list_command
from warmlm.cli.connection import Connection, add_server_flags, server_for
from warmlm.cli.description import find_description
from warmlm.cli.flags import read_settings
from warmlm.cli.terminal import printable
from warmlm.errors import StartupError
from warmlm.settings import Settings

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_LONGEST_INPUT = 4_000_000  # characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="MODEL", help="a Hub id, a path, or a name on the running server")
    add("prompt", nargs="*", metavar="PROMPT", help="answer this, after any piped text, and exit")
    add("--max-tokens", type=int, metavar="N", help="the most tokens of a reply")
    add("--format", type=reply_format, metavar="json|SCHEMA", help="reply in JSON, or to a JSON schema or its file")
    add("--verbose", action="store_true", help="print speeds and cache hits after each reply, on stderr")
    add("--think", action="store_const", const=True, help=f"think first; also --think={'|'.join(THINK_VALUES)}")
    for word, value in THINK_VALUES.items():  # Each is a flag, since a --think with a value would take the prompt.
        add(f"--think={word}", dest="think", action="store_const", const=value, help=argparse.SUPPRESS)
    add("--hidethinking", action="store_true", help="don't print the model's reasoning")
    add("--keepalive", metavar="DURATION", help="keep the model loaded this long after a reply, such as 10m")
    add("--no-history", action="store_true", help="don't read or write the history file (also WARMLM_NO_HISTORY=1)")
    add_server_flags(parser, more="--system --temperature --top-p --top-k --min-p --seed")


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    choices = _choices(arguments, settings)
    session = Session(arguments.name, lambda name: server_for(*_for_model(arguments, name)), choices)
    with closing(session):
        try:
            if sys.stdin.isatty() and not arguments.prompt:
                _chat(session, arguments, settings)
            else:
                _answer(session, " ".join(arguments.prompt))
        except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _choices(arguments: argparse.Namespace, settings: Settings) -> Choices:
    # The config file's [server] values are not sent, since they would override a model's own.
    stated = {name: getattr(settings, name) for name in ("system", *_SAMPLING) if name not in settings.from_file}
    parameters = {name: stated.get(name) for name in _SAMPLING} | {"num_predict": arguments.max_tokens}
    return Choices(
        system=stated.get("system"),
        parameters={name: value for name, value in parameters.items() if value is not None},
        format=arguments.format,
        think=arguments.think,
        keep_alive=arguments.keepalive,
        verbose=arguments.verbose,
        hide_thinking=arguments.hidethinking,
    )


def _for_model(arguments: argparse.Namespace, name: str) -> tuple[argparse.Namespace, Settings]:
    """Return the arguments and settings for a model. One that `/load` names gets none of the first one's files."""
    changes = {} if name == arguments.name else {"name": name, "revision": None, "chat_template": None}
    changed = argparse.Namespace(**vars(arguments) | changes)
    return changed, read_settings(changed)


def _chat(session: Session, arguments: argparse.Namespace, settings: Settings) -> None:
    def list_models() -> None:
        list_command.run(arguments)
        connection = Connection.to(settings)
        names = ", ".join(model["id"] for model in connection.models())
        if names:
            print(f"\nThe server at {connection.address} offers {printable(names)}.")

    is_history_off = arguments.no_history or os.environ.get("WARMLM_NO_HISTORY", "") not in ("", "0", "false", "no")
    editor = Editor(History(is_on=not is_history_off))
    InteractiveChat(session, editor, lambda name: find_description(*_for_model(arguments, name)), list_models).run()


def _answer(session: Session, prompt: str) -> None:
    piped = "" if sys.stdin.isatty() else _read_pipe()
    if not (piped or prompt):
        raise StartupError("there is no prompt; give one after the model's name, or pipe one in.")
    message = session.message_of(prompt)  # Piped text may be anyone's, so it never attaches a file.
    message["content"] = "\n\n".join(part for part in (piped, message["content"]) if part)
    session.ask(message)


def _read_pipe() -> str:
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(_LONGEST_INPUT + 1)
    except UnicodeDecodeError:
        raise StartupError("the piped text is not UTF-8; save it as UTF-8.") from None
    if len(text) > _LONGEST_INPUT:
        raise StartupError(f"the piped text is too long (the limit is {_LONGEST_INPUT} characters).")
    return text.rstrip("\n")
