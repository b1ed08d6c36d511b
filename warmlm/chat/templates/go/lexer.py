"""Splits a Go template into tokens. It drops comments, and the blank space that `{{-` and `-}}` trim."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

_BLANK = " \t\r\n"
_OPEN = re.compile(rf"\{{\{{(?P<trim>-[{_BLANK}])?(?P<comment>/\*)?")
_CLOSE = re.compile(rf"[{_BLANK}]-\}}\}}[{_BLANK}]*|\}}\}}")
_FIELDS = r"(?:\.(?!\d)\w+)"
_PATTERNS = {
    "close": _CLOSE.pattern,
    "blank": f"[{_BLANK}]",
    "number": r"[+-]?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?![\w.])",
    "string": r'"(?:\\.|[^"\\\n])*+"|`[^`]*`',
    "character": r"'(?:\\.|[^'\\\n])*+'",
    "variable": rf"\$\w*{_FIELDS}*",
    "field": rf"{_FIELDS}+|\.(?![\w.])",
    "right_parenthesis": rf"\){_FIELDS}*",
    "word": r"(?!\d)\w+",
    "symbol": r":=|[=,|(]",
}
_IN_ACTION = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))
_ESCAPE = re.compile(rb"""\\(?:([abfnrtv\\'"]|x[0-9a-fA-F]{2}|[0-3][0-7]{2})|(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}))?""")


class TemplateError(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Token:
    kind: str  # "text", "open", "eof", or a key of _PATTERNS
    text: str
    line: int


def tokenize(source: str) -> Iterator[Token]:
    line = 1
    counted = 0
    for kind, text, position in _scan(source):
        line += source.count("\n", counted, position)
        counted = position
        if kind == "error":
            raise TemplateError(line, text)
        yield Token(kind, text, line)


def unquote(literal: str) -> str:
    """Returns the text of a string or character literal. Raises ValueError for a bad escape."""
    if literal.startswith("`"):
        return literal[1:-1].replace("\r", "")
    # `\xc3\xa9` gives the bytes of one character, so escapes are replaced in UTF-8.
    return _ESCAPE.sub(_unescape, literal[1:-1].encode()).decode()


def _unescape(match: re.Match[bytes]) -> bytes:
    byte, character = match.groups()
    if not (byte or character):
        raise ValueError("it has an unknown escape")
    return codecs.decode(match[0], "unicode_escape").encode("latin-1" if byte else "utf-8")


def _scan(source: str) -> Iterator[tuple[str, str, int]]:
    """Yields each token's kind, text and position."""
    position = 0
    while opening := _OPEN.search(source, position):
        text = source[position : opening.start()]
        yield "text", text.rstrip(_BLANK) if opening["trim"] else text, position
        position = opening.end()
        if opening["comment"]:
            end = source.find("*/", position)
            closing = _CLOSE.match(source, end + len("*/")) if end >= 0 else None
            if not closing:
                yield "error", "a comment must end with */}} or */ -}}", position
                return
            position = closing.end()
            continue
        yield "open", "{{", opening.start()
        kind = ""
        while kind != "close":
            match = _IN_ACTION.match(source, position)
            if not match:
                rest = source[position : position + 20]
                yield "error", f"can't read {rest!r}" if rest else "a {{ has no }}", position
                return
            kind = str(match.lastgroup)
            if kind != "blank":
                yield kind, "}}" if kind == "close" else match[0], position
            position = match.end()
    yield "text", source[position:], position
    yield "eof", "", len(source)
