"""Reads what the user types, with readline's editing and history."""

from contextlib import suppress

from warmlm.cli.chat.history import History
from warmlm.errors import StartupError

QUOTES = '"""'


class Editor:
    def __init__(self, history: History) -> None:
        self.history = history
        with suppress(ImportError):  # Python may have been built without it.
            import readline  # Importing it is what gives `input` its editing.

            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste of several lines is one message.
            for entry in history.read() if history.is_on else ():
                readline.add_history(entry)

    def read_line(self, prompt: str = ">>> ") -> str:
        try:
            line = input(prompt)
            line.encode()  # In the C locale, `input` lets bad bytes through as surrogates.
        except UnicodeError:
            raise StartupError("that line is not UTF-8; check the terminal's encoding.") from None
        self.history.add(line)
        return line

    def complete(self, text: str) -> str:
        """If a text opens with triple quotes, read on until they close, and return what is between them."""
        if not text.startswith(QUOTES):
            return text.strip()
        text = text.removeprefix(QUOTES)
        while not text.rstrip().endswith(QUOTES):
            text += "\n" + self.read_line("... ")
        return text.rstrip().removesuffix(QUOTES).strip("\n")
