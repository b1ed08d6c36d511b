"""Turns a reply's Markdown into a tree of elements for the web page."""

import re
import time
import unicodedata
from collections.abc import Iterator

from markdown_it.token import Token

from warmlm.api.monitor.markdown.highlight import highlight
from warmlm.api.monitor.markdown.mathml import to_mathml
from warmlm.api.monitor.markdown.nodes import Element, Node, element
from warmlm.api.monitor.markdown.parser import make_parser

MAX_CHARACTERS = 256 * 1024
MAX_MARKS = 64 * 1024
_MARKS = "\n|*_~>-+[$\\"  # each may become an element, which takes a kilobyte or two while it is rendered
_MAX_DEPTH = 64  # of elements; markdown-it-py bounds blocks, but not emphasis inside emphasis
_DECORATION_SECONDS = 1.0  # of CPU time; code and formulas that are reached later are shown as they were written
_ADDRESS = re.compile(r"(https?://(?:[.:?!,;*]*+(?:[\w\-~/#@$&+=%]|\([\w\-.%]*+\)))++)", re.ASCII)  # no final full stop
_WORD = re.compile(r"[^\W\d_]+")
_BLOCKS = frozenset({"p", "li", "ul", "ol", "blockquote", "table", "th", "td", "h1", "h2", "h3", "h4", "h5", "h6"})

_PARSER = make_parser()


def is_too_large(text: str) -> bool:
    return len(text) > MAX_CHARACTERS or sum(map(text.count, _MARKS)) > MAX_MARKS


def render(text: str) -> list[Node]:
    """Return the elements for CommonMark with tables, strikethrough and formulas. Raw HTML stays text."""
    tokens = _PARSER.parse(text)
    nodes = _Builder().nest(tokens)
    if any(map(_is_right_to_left, set(text))):
        _set_directions(nodes)
    return nodes


class _Builder:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + _DECORATION_SECONDS
        self._in_link = False

    def nest(self, tokens: list[Token]) -> list[Node]:
        """Turn a flat run of opening and closing tokens into a tree."""
        top: list[Node] = []
        open_lists = [top]
        for token in tokens:
            if token.hidden:  # the paragraphs of a tight list
                continue
            if token.tag == "a":
                self._in_link = token.nesting > 0
            if token.nesting == 0:
                open_lists[-1] += self._leaf(token)
            elif token.nesting < 0:
                children = open_lists.pop()
                _finish(token.tag, children, open_lists[-1])
            elif len(open_lists) > _MAX_DEPTH and token.tag != "a":
                open_lists.append(open_lists[-1])
            else:
                opened = element(token.tag, [], _attributes(token))
                open_lists[-1].append(opened)
                open_lists.append(opened["children"])
        return top

    def _leaf(self, token: Token) -> list[Node]:
        match token.type:
            case "inline":
                return self.nest(token.children or [])
            case "fence" | "code_block":
                language = next(iter(token.info.split()), "")
                code = highlight(token.content, language) if self._has_time() else [token.content]
                return [element("pre", list(code), {"data-language": token.info.strip()})]
            case "code_inline":
                return [element("code", [token.content])]
            case "formula":
                return [self._formula(token)]
            case "image":  # It is shown as a link, since fetching it could leak the conversation through its URL.
                label = " ".join(filter(None, (token.content, str(token.attrs.get("title", "")))))
                address = str(token.attrs["src"])
                return [element("a", [label or address], _link(address))]
            case "softbreak" | "hardbreak":  # CommonMark allows either for a soft break, and a poem needs its lines
                return [element("br", [])]
            case "hr":
                return [element("hr", [])]
        return [token.content] if self._in_link and token.content else list(_with_links(token.content))

    def _formula(self, token: Token) -> Element:
        display = token.meta["display"]
        math = to_mathml(token.meta["latex"], display=display) if self._has_time() else None
        if not math:
            return element("span", [token.content], {"class": "latex"})
        return element("span", [math], {"class": "formula display" if display else "formula", "title": token.content})

    def _has_time(self) -> bool:
        return time.thread_time() < self._deadline


def _attributes(token: Token) -> dict[str, str]:
    if token.tag == "a":
        caption = {"data-caption": str(token.attrs["title"])} if "title" in token.attrs else {}
        return _link(str(token.attrs["href"])) | caption
    if token.tag == "li" and token.info:
        return _numbering(token.info, token.markup)
    return {name: str(value) for name, value in token.attrs.items()}  # a list's start, or a cell's alignment


def _numbering(number: str, mark: str) -> dict[str, str]:
    """Give an item the number that was written, and room for it. A browser would count on from the list's first."""
    style = f"margin-inline-start: {max(len(number) + 1, 3)}ch"
    if number + mark != f"{int(number)}.":
        style += f'; list-style-type: "{number}{mark} "'
    return {"value": number, "style": style}


def _finish(tag: str, children: list[Node], siblings: list[Node]) -> None:
    """Show the title of a link that has just closed, and its address if it has no label."""
    link = siblings[-1] if siblings else ""
    if tag != "a" or isinstance(link, str):
        return
    if not children:
        children.append(link["attributes"]["title"])
    caption = link["attributes"].pop("data-caption", None)
    if caption:
        siblings.append(f" ({caption})")


def _link(address: str) -> dict[str, str]:
    if not _PARSER.validateLink(address):  # it is empty
        return {"title": address}
    return {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}


def _with_links(text: str) -> Iterator[Node]:
    for index, piece in enumerate(_ADDRESS.split(text)):
        if piece:
            yield element("a", [piece], _link(piece)) if index % 2 else piece


def _set_directions(nodes: list[Node]) -> int:
    """Give each block the direction of most of its words. Return the right-to-left words, less the others.

    A browser's `dir="auto"` goes by the first letter, and many a sentence in Arabic begins with a name such as Python.
    """
    balance = 0
    for node in nodes:
        if isinstance(node, str):
            balance += sum(1 if _is_right_to_left(word[0]) else -1 for word in _WORD.findall(node))
        elif node["tag"] not in ("pre", "code", "span"):
            own = _set_directions(node["children"])
            if own and node["tag"] in _BLOCKS:
                node["attributes"]["dir"] = "rtl" if own > 0 else "ltr"
            balance += own
    return balance


def _is_right_to_left(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL")
