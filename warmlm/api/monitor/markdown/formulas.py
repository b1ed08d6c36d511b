r"""Finds formulas in Markdown: `$x$`, `\(x\)`, `$$x$$`, `\[x\]` and LaTeX's environments.

A formula becomes a "formula" token, whose `content` is all that was written and whose `meta` has the LaTeX.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# No pattern reads past the next opening mark, so unclosed marks take linear time.
PATTERN = re.compile(
    r"""
      (?<!\\) \\\( (?P<parentheses> (?:[^\\`] | \\[^()])++ ) \\\)
    | (?<!\\) \\\[ (?P<brackets> (?:[^\\`] | \\[^\[\]])++ ) \\\]
    | \$\$ (?P<two_dollars> (?:[^\\`$] | \\.)++ ) \$\$
    | (?<![A-Za-z0-9$\\]) \$ (?P<dollars> (?:[^\\`$\n] | \\.)++ ) \$ (?![A-Za-z0-9_{($])
    """,
    re.VERBOSE | re.DOTALL,
)
_BLOCK_OPENING = re.compile(r"\$\$|\\\[|\\begin\{(?:align|equation|gather|multline)\*?\}")
_OPERATOR = re.compile(r"[\\^_=<>+]")
_WORD_BESIDE_SPACE = re.compile(r"[^\W\d]{2}\s|\s[^\W\d]{2}")
_AMOUNT_THEN_TEXT = re.compile(r"\d[\d.,]*(?:[-–/(]$|[，。、]|\s?[^\x00-\u2e7f])")


def formula_inline(state: StateInline, silent: bool) -> bool:
    match = PATTERN.match(state.src, state.pos, state.posMax)
    if not match or not _is_formula(match):
        return False
    if not silent:
        latex = match[match.lastgroup or 0]
        _fill(state.push("formula", "", 0), match[0], latex, display=match.lastgroup in ("brackets", "two_dollars"))
    state.pos = match.end()
    return True


def _is_formula(match: re.Match[str]) -> bool:
    """Tell a formula from prices, shell variables and prose in escaped brackets."""
    body = match[match.lastgroup or 0]
    has_operator = bool(_OPERATOR.search(body))
    if not body.strip() or (_WORD_BESIDE_SPACE.search(body.strip()) and not has_operator):
        return False
    if match.lastgroup == "brackets":
        return has_operator or body[0].isspace()  # \[1\] is a citation
    if match.lastgroup != "dollars":
        return True
    if body[0].isspace() and body[-1].isspace():
        return has_operator or body.strip()[0].isalpha()
    return body == body.strip() and not _AMOUNT_THEN_TEXT.match(body)


def formula_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Read a formula that has lines of its own, before a line such as `- x` or `=` starts a list or a heading."""
    opening = _BLOCK_OPENING.match(line_text(state, first))
    if not opening or state.is_code_block(first):
        return False
    mark = opening[0]
    closing = {"$$": "$$", "\\[": "\\]"}.get(mark) or mark.replace("begin", "end")
    lines = [line_text(state, first)]
    if mark == "\\[" and closing in lines[0]:
        return False  # it may be a citation, which the inline rule can tell
    unread = lines[0].removeprefix(mark)
    while closing not in unread:
        number = first + len(lines)
        if number >= end or (state.sCount[number] < state.blkIndent and not state.isEmpty(number)):
            return False
        unread = line_text(state, number)
        if "`" in unread or (unread.startswith(mark) and mark != closing):
            return False
        lines.append(unread)
    if unread.partition(closing)[2]:  # the paragraph goes on
        return False
    if not silent:
        source = "\n".join(lines)
        latex = source if mark.startswith("\\begin") else source[len(mark) : -len(closing)]
        state.push("paragraph_open", "p", 1)
        _fill(state.push("formula", "", 0), source, latex, display=True)
        state.push("paragraph_close", "p", -1)
        state.line = first + len(lines)
    return True


def line_text(state: StateBlock, number: int) -> str:
    """Return a line without its indent, and without the marks of the quotes and lists that it is in."""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _fill(token: Token, source: str, latex: str, *, display: bool) -> None:
    token.content = source
    token.meta = {"latex": latex, "display": display}
