"""Sets markdown-it-py up for a model's reply: CommonMark, without the rules that would hide some of the text."""

import re

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from warmlm.api.monitor.markdown.formulas import formula_block, formula_inline, line_text
from warmlm.api.monitor.markdown.tables import table

_MAX_NESTING = 24  # markdown-it-py drops what lies deeper; a list takes two levels
_LINK_SCHEMES = ("http://", "https://", "mailto:")

_ESCAPABLE = "*_`$#~|"  # a backslash before any other character is shown
_WORD_REACH = 64  # characters on each side of a backslash that are searched for signs of a path
_PATH_OR_PATTERN = re.compile(rf"(?:\b[A-Za-z]:|%|^\W?\.\.?)\\|\\[^{_ESCAPABLE}]|\\\*\.\w")
_NOT_EMPHASIS = re.compile(
    r"""
      (?<=[A-Za-z0-9)\]]) (?: \*(?=[A-Za-z0-9(]) | \*\*(?=\d) )  # 2*3*4 and x**2
    | (?<=\b[a-z0-9]) \*\*(?=[a-z]\b)                            # x**n
    | (?<=/) \*(?=[./]) | (?<=/) \*\*(?=/) | \*\*/\*(?=\.)       # src/*.py and **/*.py
    | (?<!\w) __[a-z][a-z0-9_]{0,40}?__(?!\w)                    # __init__
    """,
    re.VERBOSE,
)
# A reply such as "42." or "-" is an answer, and not a list with one empty item.
_BARE_MARK = re.compile(r"\d+[.)]|[-+*]|#+")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """A link that can't be followed stays as it was written, and so does `table[i](x)`."""
        return url.lower().startswith(_LINK_SCHEMES)


def make_parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
    # A reference's definition would vanish, and each use would repeat its address. "&lt;" is shown as "<b>" is.
    parser.disable(["reference", "entity"]).enable(["table", "strikethrough"])
    parser.block.ruler.at("table", table, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "formula", formula_block, {"alt": ["paragraph"]})
    parser.block.ruler.after("fence", "plain_paragraph", _plain_paragraph)
    parser.inline.ruler.before("escape", "formula", formula_inline)
    parser.inline.ruler.at("escape", _backslash)
    parser.inline.ruler.before("emphasis", "not_emphasis", _not_emphasis)
    return parser


def _plain_paragraph(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    is_too_deep = state.level >= _MAX_NESTING - 2
    is_bare_mark = _BARE_MARK.fullmatch(line_text(state, first)) and not _is_indented(state, first + 1, end)
    return bool(is_too_deep or is_bare_mark) and rules_block.paragraph(state, first, end, silent)


def _is_indented(state: StateBlock, number: int, end: int) -> bool:
    return number < end and not state.isEmpty(number) and state.sCount[number] > state.sCount[number - 1]


def _backslash(state: StateInline, silent: bool) -> bool:
    """Keep the next character from being markup. The backslash is dropped only where it is surely an escape."""
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if len(pair) < 2 or pair[0] != "\\" or pair[1].isspace():
        return False
    is_escape = pair[1] in _ESCAPABLE and not _PATH_OR_PATTERN.search(_word_at(state.src, state.pos))
    return _take_text(state, silent, length=2, shown=pair[1] if is_escape else pair)


def _word_at(text: str, place: int) -> str:
    before = text[max(0, place - _WORD_REACH) : place + 1].split()[-1]
    return before + text[place + 1 : place + _WORD_REACH].split()[0]


def _not_emphasis(state: StateInline, silent: bool) -> bool:
    match = _NOT_EMPHASIS.match(state.src, state.pos, state.posMax)
    return match is not None and _take_text(state, silent, length=len(match[0]), shown=match[0])


def _take_text(state: StateInline, silent: bool, *, length: int, shown: str) -> bool:
    if not silent:
        state.append_pending(shown)
    state.pos += length
    return True
