"""Colours a code block, with Pygments."""

import time
from functools import lru_cache
from itertools import groupby, takewhile

from pygments import token as kinds
from pygments.lexers import get_all_lexers, get_lexer_by_name

from warmlm.api.monitor.markdown.nodes import Node, element, text_of

_MAX_CHARACTERS = 16 * 1024
_MAX_LINE = 500  # characters; many lexers take time that grows with the square of a line's length
_MAX_SECONDS = 0.5  # of CPU time, for a block; many unclosed comments take quadratic time too
# Asked for any other name, Pygments would search all installed packages for a plugin.
_LANGUAGES = frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)
# The style sheet's class for each kind of token. The first match wins.
_CLASSES = (
    (kinds.Comment, "comment"),
    (kinds.Keyword, "keyword"),
    (kinds.Operator.Word, "keyword"),
    (kinds.String, "string"),
    (kinds.Number, "number"),
    (kinds.Name.Function, "name"),
    (kinds.Name.Class, "name"),
    (kinds.Name.Builtin, "name"),
    (kinds.Name.Decorator, "name"),
    (kinds.Name.Tag, "name"),
    (kinds.Generic.Inserted, "string"),
    (kinds.Generic.Deleted, "deleted"),
)


def highlight(code: str, language: str) -> list[Node]:
    is_small = len(code) <= _MAX_CHARACTERS and max(map(len, code.split("\n"))) <= _MAX_LINE
    return list(_lex(code, language.lower())) if is_small and language.lower() in _LANGUAGES else [code]


@lru_cache(maxsize=16)  # a reply is rendered many times as it grows, and only its last block changes
def _lex(code: str, language: str) -> tuple[Node, ...]:
    lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    deadline = time.thread_time() + _MAX_SECONDS
    tokens = takewhile(lambda _: time.thread_time() < deadline, lexer.get_tokens(code))
    nodes: list[Node] = []
    for name, run in groupby(tokens, key=lambda pair: _class_of(pair[0])):
        text = "".join(piece for _, piece in run)
        nodes.append(element("span", [text], {"class": name}) if name else text)
    # Time may have run out, and a few lexers drop an unfinished last line.
    # The code matters more than its colours.
    return tuple(nodes) if "".join(map(text_of, nodes)) == code else (code,)


def _class_of(kind: kinds._TokenType) -> str | None:
    return next((name for parent, name in _CLASSES if kinds.is_token_subtype(kind, parent)), None)
