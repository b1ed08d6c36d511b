"""Holds a conversation with one model, and prints each reply as it comes. Reasoning and notes go to stderr."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field

from warmlm.cli.chat.images import take_images
from warmlm.cli.connection import Connection, ServerError
from warmlm.cli.terminal import print_table, warn, write
from warmlm.json_types import JsonObject

# Takes a model's name as it was typed, and gives a server and that server's name for the model.
Connect = Callable[[str], AbstractContextManager[tuple[Connection, str]]]


@dataclass
class Choices:
    """What the flags and `/set` have chosen. None leaves the choice to the model."""

    system: str | None = None
    parameters: JsonObject = field(default_factory=dict)
    format: object = None
    think: object = None
    keep_alive: object = None
    verbose: bool = False
    hide_thinking: bool = False


class Session:
    def __init__(self, name: str, connect: Connect, choices: Choices) -> None:
        self.choices = choices
        self.turns: list[JsonObject] = []
        self._name = name
        self._connect = connect
        self._resources = ExitStack()
        self._server: tuple[Connection, str] | None = None
        self._last_cut: object = None

    def server(self) -> tuple[Connection, str]:
        """Return the server and its name for the model. If no running server offers it, this loads the model."""
        if self._server is None:
            self._server = self._resources.enter_context(self._connect(self._name))
        return self._server

    def close(self) -> None:
        self._server = None
        self._resources.close()

    def switch_to(self, name: str) -> None:
        """Start a new conversation with another model. If that can't be loaded, the present conversation stays."""
        self.close()  # first, since the memory may not hold both models
        with ExitStack() as resources:
            connection, model = resources.enter_context(self._connect(name))
            connection.load(model)
            self._resources = resources.pop_all()
        self._name = name
        self._server = (connection, model)
        self.turns.clear()
        if self.choices.think and not self.can("thinking"):
            self.choices.think = None

    def describe(self) -> JsonObject:
        connection, model = self.server()
        return connection.describe(model)

    def can(self, capability: str) -> bool:
        return capability in self.describe()["capabilities"]

    def message_of(self, text: str) -> JsonObject:
        """Make the user's message of a text, with the images that it names."""
        text, images = take_images(text, lambda: self.can("vision"))
        return {"role": "user", "content": text, **({"images": images} if images else {})}

    def ask(self, question: JsonObject) -> None:
        """Add a turn. A refused turn is left out, and an interrupted turn keeps its partial reply."""
        connection, model = self.server()
        reply = {"role": "assistant", "content": "", "thinking": ""}
        try:
            with closing(connection.post("/api/chat", self._request(model, question))) as lines:
                for line in lines:
                    self._print(line["message"], reply)
                    if line["done"]:
                        self._report(line)
                        return
            raise ServerError("the server went away in the middle of the reply")
        except ServerError:
            if reply["content"] or reply["thinking"]:
                print(file=sys.stderr)  # The error gets a line of its own.
            raise
        finally:
            if reply["content"]:
                self.turns += [question, reply]

    def _request(self, model: str, question: JsonObject) -> JsonObject:
        choices = self.choices
        system = [] if choices.system is None else [{"role": "system", "content": choices.system}]
        return {
            "model": model,
            "messages": [*system, *self.turns, question],
            "options": choices.parameters,
            "format": choices.format,
            "think": choices.think,
            "keep_alive": choices.keep_alive,
        }

    def _print(self, piece: JsonObject, reply: dict[str, str]) -> None:
        """Print a piece of the reply, and add it to the whole."""
        thinking = piece.get("thinking", "")
        if not self.choices.hide_thinking:
            is_end_of_thinking = piece["content"] and reply["thinking"] and not reply["content"]
            write("\n\n" if is_end_of_thinking else thinking, sys.stderr)
        write(piece["content"], sys.stdout)
        reply["thinking"] += thinking
        reply["content"] += piece["content"]

    def _report(self, last_line: JsonObject) -> None:
        print(flush=True)
        cut = last_line.get("truncated")
        if cut and cut != self._last_cut:
            warn("the start of the conversation no longer fits, and was left out.")
        self._last_cut = cut
        if last_line["done_reason"] == "length":
            warn("the reply was cut off by --max-tokens (num_predict) or the end of the context.")
        if self.choices.verbose:
            print(file=sys.stderr)
            print_table(statistics(last_line), sys.stderr)


def statistics(last_line: JsonObject) -> list[tuple[str, str]]:
    """Describe a reply's speed. Prefill counts only the tokens that were computed, so a cache hit doesn't raise it."""
    prompt_tokens = last_line["prompt_eval_count"]
    cached_tokens = last_line["prompt_eval_cached_count"]
    load_seconds = last_line["load_duration"] / 1e9
    return [
        ("prompt", f"{prompt_tokens} tokens, {cached_tokens} from the cache ({cached_tokens / prompt_tokens:.0%})"),
        ("prefill", _speed(prompt_tokens - cached_tokens, last_line["prompt_eval_duration"])),
        ("reply", _speed(last_line["eval_count"], last_line["eval_duration"])),
        ("total", f"{last_line['total_duration'] / 1e9:.2f} s, {load_seconds:.2f} s of it loading the model"),
    ]


def _speed(tokens: int, nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    is_measured = nanoseconds > 1  # The server gives 1 for a reply too short to time.
    return f"{tokens} tokens in {seconds:.2f} s" + (f", {tokens / seconds:.1f} tokens/s" if is_measured else "")
