"""Runs a chat at the terminal: sends each message, and carries out each slash command. The commands are Ollama's."""

import json
import os
import re
from collections.abc import Callable

from warmlm.cli.chat.editor import QUOTES, Editor
from warmlm.cli.chat.options import PARAMETERS, reply_format, think_value
from warmlm.cli.chat.session import Session
from warmlm.cli.connection import ServerError
from warmlm.cli.description import PARTS, print_part
from warmlm.cli.terminal import note, warn
from warmlm.config.values import BadValue
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject

_HELP = {
    "": f"""\
/set ...      change the system prompt, a parameter or the output; /set lists them
/show ...     describe the model; /show lists the parts
/load MODEL   start a new conversation with another model
/save NAME    keep the system prompt, the parameters and the conversation as a new model
/list         list the models
/clear        forget the conversation
/bye          leave, as Ctrl-D does
/? shortcuts  list the keys

{QUOTES} begins and ends a message of several lines. To show an image to a vision model, give its path.""",
    "set": f"""\
/set system TEXT           set the system prompt; {QUOTES} takes several lines
/set parameter NAME VALUE  set a sampling parameter; /set parameter lists them
/set format json|SCHEMA    reply in JSON, or to a JSON schema or its file; /set noformat undoes it
/set think [LEVEL]         think before replying (low, medium, high, max); /set nothink undoes it
/set verbose               show speeds and cache hits after each reply; /set quiet undoes it
/set nohistory             stop writing what you type to the history file; /set history undoes it""",
    "show": f"/show {'|'.join(PARTS)}",
    "shortcuts": """\
Up, Down        earlier messages
Ctrl-R          search them
Ctrl-A, Ctrl-E  go to the start or the end of the line
Alt-B, Alt-F    go back or forward a word
Ctrl-W          delete the word before the cursor
Ctrl-U, Ctrl-K  delete to the start or the end of the line
Ctrl-L          clear the screen
Ctrl-C          stop a reply, or drop the line
Ctrl-D          leave""",
}
_COMMAND_WORD = re.compile(r"/([\w?][^/]*)?")


class InteractiveChat:
    def __init__(
        self, session: Session, editor: Editor, describe: Callable[[str], JsonObject], list_models: Callable[[], None]
    ) -> None:
        """`describe` describes any model without loading it, or raises `StartupError`."""
        self._session = session
        self._choices = session.choices
        self._editor = editor
        self._describe = describe
        self._commands: dict[str, Callable[[str], None]] = {
            "/set": self._set,
            "/show": self._show,
            "/load": self._load,
            "/save": self._save,
            "/list": lambda _: list_models(),
            "/clear": self._clear,
            "/help": _help,
            "/?": _help,
            "/bye": _leave,
            "/exit": _leave,
        }

    def run(self) -> None:
        description = self._session.describe()
        _require_chat(description)
        connection, model = self._session.server()
        connection.load(model)
        _mention_saved_messages(description)
        note("Type a message, or /? for help.")
        while True:
            try:
                self._take(self._editor.read_line().lstrip())
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print()
            except StartupError as error:
                warn(str(error))
            except BadValue as error:
                warn(f"{error}.")

    def _take(self, line: str) -> None:
        word, rest = _first_word(line)
        if word in self._commands:
            self._commands[word](rest)
        elif _looks_like_a_command(word):
            raise StartupError(f"unknown command {word}; /? lists the commands. In {QUOTES}, it is sent as text.")
        elif text := self._editor.complete(line):
            self._session.ask(self._session.message_of(text))

    def _set(self, text: str) -> None:
        choices = self._choices
        setting, value = _first_word(text)
        if setting == "system" and value:
            choices.system = self._editor.complete(value) or None
            note("The system prompt is set." if choices.system else "The system prompt is the model's own.")
            return
        value = value.strip()
        match setting, value:
            case "parameter", _:
                self._set_parameter(*_first_word(value))
            case (("" | "system" | "format"), ""):
                _help("set")
            case "format", _:
                choices.format = reply_format(value)
                note("Replies are JSON.")
            case "noformat", "":
                choices.format = None
                note("Replies are free text.")
            case "think", _:
                self._set_think(think_value(value or "true"))
            case "nothink", "":
                self._set_think(False)
            case (("verbose" | "quiet"), ""):
                choices.verbose = setting == "verbose"
                note(f"Speeds are {'shown' if choices.verbose else 'not shown'}.")
            case (("history" | "nohistory"), ""):
                history = self._editor.history
                history.is_on = setting == "history"
                note(f"What you type is {'kept' if history.is_on else 'no longer kept'} in {history.path}.")
            case (("wordwrap" | "nowordwrap"), ""):
                note("warmlm adds no line breaks to a reply; the terminal wraps it.")
            case _:
                raise StartupError(f"unknown command /set {text.strip()}; /set lists the settings.")

    def _set_parameter(self, name: str, value: str) -> None:
        if name == "num_ctx":
            raise StartupError("the context is sized when a model loads; /show info gives it, --max-seq-len sets it.")
        if name not in PARAMETERS or not value:
            raise StartupError(f"/set parameter takes a name and a value. The names are {', '.join(PARAMETERS)}.")
        parsed = PARAMETERS[name](value)
        self._choices.parameters[name] = parsed
        note(f"{name} is {json.dumps(parsed, ensure_ascii=False)}.")

    def _set_think(self, think: object) -> None:
        if think and not self._session.can("thinking"):
            raise StartupError("this model does not support thinking.")
        self._choices.think = think
        note(f"Thinking is {'on' if think else 'off'}.")

    def _show(self, text: str) -> None:
        part = text.strip()
        if not part:
            _help("show")
        elif part in PARTS:
            print_part(part, self._session.describe(), self._choices.system, self._choices.parameters)
        else:
            raise StartupError(f"unknown command /show {part}; the parts are {', '.join(PARTS)}.")

    def _load(self, text: str) -> None:
        name = text.strip()
        if not name:
            raise StartupError("/load needs a model's name; /list shows them.")
        description = self._describe(name)  # first, so that a mistyped name doesn't unload the present model
        _require_chat(description)
        self._session.switch_to(name)
        note(f"This is a new conversation with {name}.")
        _mention_saved_messages(description)

    def _save(self, text: str) -> None:
        if len(text.split()) != 1:
            raise StartupError("/save needs one name, without spaces.")
        name = text.strip()
        turns = self._session.turns
        connection, model = self._session.server()
        request: JsonObject = {"model": name, "from": model, "parameters": self._choices.parameters}
        if self._choices.system:
            request["system"] = self._choices.system
        if turns:  # They replace the model's own messages, with which this conversation began.
            earlier = self._session.describe().get("messages") or []
            request["messages"] = [{"role": each["role"], "content": each["content"]} for each in (*earlier, *turns)]
        try:
            list(connection.post("/api/create", request))
        except ServerError as error:
            raise StartupError(f"{name} was not saved: {error}") from None
        note(f"Saved. `warmlm run {name}` goes on from here.")
        if any("images" in turn for turn in turns):
            warn("only the conversation's text was saved, and not its images.")

    def _clear(self, _: str) -> None:
        self._session.turns.clear()
        note("The conversation is forgotten.")


def _require_chat(description: JsonObject) -> None:
    if "completion" not in description["capabilities"]:
        raise StartupError("that model is for embedding or reranking, and can't chat.")


def _mention_saved_messages(description: JsonObject) -> None:
    if description.get("messages"):
        note(f"This model goes on from {len(description['messages'])} saved messages; /show modelfile has them.")


def _help(topic: str) -> None:
    note(_HELP.get(topic.strip().removeprefix("/"), _HELP[""]))


def _leave(_: str) -> None:
    raise EOFError


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = [*text.split(maxsplit=1), "", ""]
    return word, rest


def _looks_like_a_command(word: str) -> bool:
    """Tell /sve from the start of a message, such as /etc/hosts, /tmp or /*."""
    return bool(_COMMAND_WORD.fullmatch(word)) and (word == "/" or not os.path.lexists(word.rstrip(".,:;?!")))
