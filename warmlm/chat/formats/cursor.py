"""Reads text that may not all have arrived yet."""

import re

_BLANK = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the format describes, whatever may follow it."""


class Incomplete(Exception):
    """The answer depends on text that has not arrived."""


class Cursor:
    """Marks a place in a reply.

    No method's result depends on where unfinished text happens to end: it raises `Incomplete` instead. So a reader
    built on these methods gives the same result for every split of a reply into tokens.
    """

    def __init__(self, text: str, *, final: bool) -> None:
        self.text = text
        self.final = final  # whether the reply ends where `text` does
        self.position = 0

    def need_more(self) -> None:
        """Raises `Incomplete`, unless the reply has ended."""
        if not self.final:
            raise Incomplete

    def next_character(self) -> str:
        """Returns the next character that is not blank, or nothing at the end of the reply. It does not move."""
        place = self._after_blank(self.position)
        return self.text[place : place + 1]

    def at_end(self) -> bool:
        return not self.next_character()

    def skip_blank(self) -> None:
        self.position = self._after_blank(self.position)

    def accept(self, literal: str) -> bool:
        """Moves past `literal` if it comes next. Blank space does not count, in the text or in the literal."""
        place = self.position
        for character in "".join(literal.split()):
            if not self.text.startswith(character, place):
                place = self._after_blank(place)
                if not self.text.startswith(character, place):
                    return False
            place += 1
        self.position = place
        return True

    def accept_exactly(self, literal: str) -> bool:
        """Moves past `literal` if it comes next, blank space and all."""
        ahead = self.text[self.position : self.position + len(literal)]
        if ahead == literal:
            self.position += len(literal)
            return True
        if literal.startswith(ahead):
            self.need_more()
        return False

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise Mismatch

    def sees(self, *literals: str) -> bool:
        """Says whether one of the literals comes next. It does not move, and it never sees an empty one."""
        start = self.position
        found = any(self.accept(literal) for literal in literals if literal.strip())
        self.position = start
        return found

    def take(self, run: re.Pattern[str]) -> str:
        """Moves past a run of characters, which must not be empty, and returns it."""
        self.skip_blank()
        found = run.match(self.text, self.position)
        if not found:
            raise Mismatch
        if found.end() == len(self.text):
            self.need_more()
        self.position = found.end()
        return found[0]

    def find(self, literal: str) -> int:
        """Returns where `literal` next begins, or -1 if the reply ends without it. It does not move."""
        place = self.text.find(literal, self.position)
        if place < 0:
            self.need_more()
        return place

    def take_until(self, literal: str) -> str:
        """Moves past the next `literal`, and returns the text before it."""
        place = self.find(literal)
        if place < 0:
            raise Mismatch
        taken = self.text[self.position : place]
        self.position = place + len(literal)
        return taken

    def _after_blank(self, place: int) -> int:
        found = _BLANK.match(self.text, place)
        assert found is not None
        if found.end() == len(self.text):
            self.need_more()
        return found.end()
