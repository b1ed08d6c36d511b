"""Reads GitHub's tables, and keeps each row's cells as they were written.

markdown-it-py's own rule follows GitHub in three harmful ways: it splits a cell at a pipe inside code, drops the cells
that the header has no column for, and pads short rows, which takes quadratic memory.
"""

import re

from markdown_it.rules_block import StateBlock

from warmlm.api.monitor.markdown import formulas
from warmlm.api.monitor.markdown.formulas import line_text

_DELIMITER_ROW = re.compile(r"(?!- )\|?(?:\s*+:?-++:?\s*+(?:\||$))++")
_PIPE = re.compile(r"(?<!\\)\|")
_PIPE_OR_SPAN = re.compile(rf"``(?:[^`]|`(?!`))++``|`[^`]++`|{formulas.PATTERN.pattern}|{_PIPE.pattern}", re.VERBOSE)
_ESCAPED_PIPE_OR_FORMULA = re.compile(rf"{formulas.PATTERN.pattern}|\\\|", re.VERBOSE)


def table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    if not (_is_row(state, first, end) and _is_row(state, first + 1, end)):
        return False
    delimiters = line_text(state, first + 1)
    if not _DELIMITER_ROW.fullmatch(delimiters):
        return False
    if silent:
        return True
    alignments = [_alignment(cell) for cell in _split(delimiters, _PIPE)]
    state.push("table_open", "table", 1)
    state.push("thead_open", "thead", 1)
    _push_row(state, first, "th", alignments)
    state.push("thead_close", "thead", -1)
    state.push("tbody_open", "tbody", 1)
    number = first + 2
    other_blocks = state.md.block.ruler.getRules("blockquote")  # the rules that may interrupt a quote
    while _is_row(state, number, end) and not any(rule(state, number, end, True) for rule in other_blocks):
        _push_row(state, number, "td", alignments)
        number += 1
    state.push("tbody_close", "tbody", -1)
    state.push("table_close", "table", -1)
    state.line = number
    return True


def _is_row(state: StateBlock, number: int, end: int) -> bool:
    is_inside = number < end and state.sCount[number] >= state.blkIndent
    return is_inside and not state.is_code_block(number) and "|" in line_text(state, number)


def _alignment(delimiter: str) -> str | None:
    if not delimiter.endswith(":"):
        return None
    return "center" if delimiter.startswith(":") else "right"


def _push_row(state: StateBlock, number: int, tag: str, alignments: list[str | None]) -> None:
    row = line_text(state, number)
    cells = _split(row, _PIPE)
    if len(cells) > len(alignments):  # Otherwise two cells' lone backticks would pair up as a code span.
        cells = _split(row, _PIPE_OR_SPAN)
    state.push("tr_open", "tr", 1)
    for column, cell in enumerate(cells):
        opening = state.push(f"{tag}_open", tag, 1)
        alignment = alignments[column] if column < len(alignments) else None
        if alignment:
            opening.attrs = {"class": alignment}
        # In a formula, \| is LaTeX's double bar.
        content = _ESCAPED_PIPE_OR_FORMULA.sub(lambda match: "|" if match[0] == "\\|" else match[0], cell)
        state.push("inline", "", 0).content = content
        state.push(f"{tag}_close", tag, -1)
    state.push("tr_close", "tr", -1)


def _split(row: str, pattern: re.Pattern[str]) -> list[str]:
    """Split a row at those of the pattern's matches that are a pipe. The pipes at the row's ends are optional."""
    pipes = [match.start() for match in pattern.finditer(row) if match[0] == "|"]
    cells = [row[start + 1 : stop] for start, stop in zip([-1, *pipes], [*pipes, len(row)], strict=True)]
    return [cell.strip() for cell in cells[not cells[0] : len(cells) - (not cells[-1])]]
