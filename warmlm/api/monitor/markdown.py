"""Turns a reply's Markdown into a tree of elements for the web page.

markdown-it-py parses it and Pygments highlights the code. The result is JSON and not HTML, so the page builds
elements one by one, and no model's text is ever parsed as markup.
"""

from functools import lru_cache
from itertools import groupby
from typing import TypeAlias, TypedDict

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

MAX_CHARACTERS = 256 * 1024
_MAX_HIGHLIGHTED = 16 * 1024  # characters in a code block; some lexers take quadratic time
_MAX_DEPTH = 64  # of elements; markdown-it-py bounds blocks, but not emphasis inside emphasis
_LINK_SCHEMES = ("http://", "https://", "mailto:")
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

_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": 40}).enable(["table", "strikethrough"])


class Element(TypedDict):
    tag: str
    attributes: dict[str, str]
    children: list["Node"]


Node: TypeAlias = Element | str


def render(text: str) -> list[Node]:
    """Return the elements for CommonMark with GitHub's tables and strikethrough. Raw HTML stays text."""
    return _nest(_PARSER.parse(text))


def _nest(tokens: list[Token]) -> list[Node]:
    """Turn a flat run of opening and closing tokens into a tree."""
    top: list[Node] = []
    open_lists = [top]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting == 0:
            open_lists[-1] += _leaf(token)
        elif token.nesting < 0:
            open_lists.pop()
        elif len(open_lists) > _MAX_DEPTH:
            open_lists.append(open_lists[-1])
        else:
            element = _element(token.tag, [], _attributes(token))
            open_lists[-1].append(element)
            open_lists.append(element["children"])
    return top


def _attributes(token: Token) -> dict[str, str]:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    if "style" in token.attrs:  # a table cell's alignment; the page's security policy allows no inline style
        return {"class": str(token.attrs["style"]).removeprefix("text-align:")}
    if "start" in token.attrs:
        return {"start": str(token.attrs["start"])}
    return {}


def _link(address: str) -> dict[str, str]:
    if not address.lower().startswith(_LINK_SCHEMES):
        return {"title": address}
    return {"href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"}


def _leaf(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nest(token.children or [])
        case "fence" | "code_block":
            language = next(iter(token.info.split()), "")
            return [_element("pre", list(_highlight(token.content, language)), {"data-language": language})]
        case "code_inline":
            return [_element("code", [token.content])]
        case "image":  # a link, since fetching it would tell its host what the model chose to put in the address
            address = str(token.attrs["src"])
            return [_element("a", [token.content or address], _link(address))]
        case "softbreak" | "hardbreak":  # CommonMark allows either for a soft break, and a poem needs its lines
            return [_element("br", [])]
        case "hr":
            return [_element("hr", [])]
    return [token.content] if token.content else []


@lru_cache(maxsize=64)  # a reply is rendered many times as it grows, and only its last block changes
def _highlight(code: str, language: str) -> tuple[Node, ...]:
    if not language or len(code) > _MAX_HIGHLIGHTED:
        return (code,)
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return (code,)
    nodes: list[Node] = []
    for name, run in groupby(lexer.get_tokens(code), key=lambda pair: _class_of(pair[0])):
        text = "".join(piece for _, piece in run)
        nodes.append(_element("span", [text], {"class": name}) if name else text)
    # A few lexers drop an unfinished last line. The code matters more than its colours.
    return tuple(nodes) if "".join(map(_text_of, nodes)) == code else (code,)


def _class_of(kind: kinds._TokenType) -> str | None:
    return next((name for parent, name in _CLASSES if kinds.is_token_subtype(kind, parent)), None)


def _text_of(node: Node) -> str:
    return node if isinstance(node, str) else "".join(map(_text_of, node["children"]))


def _element(tag: str, children: list[Node], attributes: dict[str, str] | None = None) -> Element:
    return {"tag": tag, "attributes": attributes or {}, "children": children}
