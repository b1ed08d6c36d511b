"""`warmlm run` chats with a model in the terminal, or answers one prompt from the arguments and a pipe."""

import argparse
import io
import os
import sys
from contextlib import closing, suppress

from warmlm.cli.connection import Connection, ServerError, add_server_flags, server_for
from warmlm.cli.flags import read_settings
from warmlm.cli.terminal import without_controls
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.settings import Settings

_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "seed")
_LONGEST_INPUT = 4_000_000  # characters
_QUOTES = '"""'
_HELP = f"""\
/clear  forget the conversation
/bye    leave, as Ctrl-D does
{_QUOTES}     begin and end a message of several lines
Ctrl-C stops a reply."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="MODEL", help="a Hub id, a path, or a name on the running server")
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="answer this, after any piped text, and exit")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the most tokens of a reply")
    add_server_flags(parser, more="--system --temperature --top-p --top-k --min-p --seed")


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    is_interactive = sys.stdin.isatty() and not arguments.prompt
    prompt = "" if is_interactive else _whole_prompt(arguments.prompt)
    with server_for(arguments, settings) as (connection, model):
        chat = _Chat(connection, model, settings, arguments.max_tokens)
        try:
            if is_interactive:
                _converse(chat)
            else:
                chat.ask(prompt)
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _whole_prompt(words: list[str]) -> str:
    piped = ""
    if not sys.stdin.isatty():
        try:
            piped = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(_LONGEST_INPUT + 1)
        except UnicodeDecodeError:
            raise StartupError("the piped text is not UTF-8; save it as UTF-8.") from None
    if len(piped) > _LONGEST_INPUT:
        raise StartupError(f"the piped text is too long (the limit is {_LONGEST_INPUT} characters).")
    parts = [part for part in (piped.rstrip("\n"), " ".join(words)) if part]
    if not parts:
        raise StartupError("there is no prompt; give one after the model's name, or pipe one in.")
    return "\n\n".join(parts)


class _Chat:
    """Holds a conversation, and prints each reply as it comes. Reasoning and notes go to stderr."""

    def __init__(self, connection: Connection, model: str, settings: Settings, max_tokens: int | None) -> None:
        self._connection = connection
        options = {name: getattr(settings, name) for name in _OPTIONS}
        self._request = {"model": model, "options": {**options, "num_predict": max_tokens}}
        self._system = [{"role": "system", "content": settings.system}] if settings.system else []
        self._turns: list[dict[str, str]] = []
        self._cut: object = None

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str) -> None:
        """Add a turn. A refused turn is left out, and an interrupted turn keeps its partial reply."""
        question = {"role": "user", "content": text}
        reply = {"role": "assistant", "content": "", "thinking": ""}
        body = {**self._request, "messages": [*self._system, *self._turns, question]}
        try:
            with closing(self._connection.post("/api/chat", body)) as lines:
                for line in lines:
                    if "error" in line:
                        raise ServerError(line["error"])
                    _show(line["message"], reply)
                    if line["done"]:
                        self._report(line)
                        return
            raise ServerError("the server went away in the middle of the reply")
        finally:
            if reply["content"]:
                self._turns += [question, reply]

    def _report(self, last_line: JsonObject) -> None:
        print(flush=True)
        cut = last_line.get("truncated")
        if cut and cut != self._cut:
            print("warmlm: the start of the conversation no longer fits, and was left out.", file=sys.stderr)
        self._cut = cut
        if last_line["done_reason"] == "length":
            print("warmlm: the reply was cut off by --max-tokens or the end of the context.", file=sys.stderr)


def _show(message: JsonObject, reply: dict[str, str]) -> None:
    """Print a piece of the reply, and add it to the whole."""
    if message["content"] and reply["thinking"] and not reply["content"]:
        print("\n", file=sys.stderr, flush=True)
    for name, stream in (("thinking", sys.stderr), ("content", sys.stdout)):
        text = message.get(name, "")
        reply[name] += text
        print(without_controls(text) if stream.isatty() else text, end="", file=stream, flush=True)


def _converse(chat: _Chat) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)

    print("Type a message, or /help.", file=sys.stderr)
    while True:
        try:
            text = _read_message()
            if text in ("/bye", "/exit"):
                return
            if text == "/clear":
                chat.clear()
            elif text in ("/help", "/?"):
                print(_HELP)
            elif text:
                chat.ask(text)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except ServerError as error:
            print(f"warmlm: {error}", file=sys.stderr)


def _read_message() -> str:
    text = input(">>> ").strip()
    if not text.startswith(_QUOTES):
        return text
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_QUOTES).strip("\n")
