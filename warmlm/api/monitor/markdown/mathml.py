"""Turns a LaTeX formula into MathML, with math-core. A formula that might not show whole is left as text."""

import re
from html.entities import html5
from xml.etree import ElementTree

from math_core import LatexError, LatexToMathML

from warmlm.api.monitor.markdown.nodes import Element, Node, element

MAX_CHARACTERS = 4096
# The converter is native code that recurses, with up to 2 kB of stack for each of these. An overflow would be fatal.
_NESTING_MARKS = "{\\^_"
_MAX_NESTING_MARKS = 600
_MAX_DEPTH = 48  # of elements

# Commands that hide text, move it over other text, or expand without bound.
_REFUSED = re.compile(r"\\(?:[egx]?def|(?:future)?let|[a-z]*command|[hv]?phantom|mathchoice|m?kern|[hm]skip)(?![a-z])")
# What models write, and the equivalent that the converter knows.
_REWRITES = (
    (re.compile(r"\\?%"), r"{\\%}"),  # a model means "per cent", and LaTeX would take the rest for a comment
    (re.compile(r"\\\\\[[\d.]{1,6}(?:pt|em|ex|mm)\]"), r"\\\\"),
    (re.compile(r"\\(begin|end)\{split\}"), r"\\\1{aligned}"),
)

# MathML's elements, and three of HTML's for styled text. None of them runs code, fetches or links.
_TAGS = frozenset(
    {"math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mfrac", "msqrt", "mroot", "mpadded", "mstyle"}
    | {"msub", "msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"}
    | {"mtable", "mtr", "mtd", "b", "i", "code"}
)
_ATTRIBUTES = frozenset(
    {"display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "accent", "accentunder"}
    | {"form", "stretchy", "symmetric", "largeop", "movablelimits", "lspace", "rspace", "minsize", "maxsize", "width"}
)
# Alignment, rules and thin negative spaces. Colours are dropped, since text in the page's colour would be hidden.
_STYLE = re.compile(r"(?:(?:text-align|justify-items|(?:padding|border)-\w+):[\w .%]+|margin-left:-0\.[0-2]\d*em)")
_NAMED_CHARACTER = re.compile(r"&([A-Z]\w+;)")  # such as &ApplyFunction;, which XML does not know

_CONVERTER = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)


def to_mathml(latex: str, *, display: bool) -> Element | None:
    """Return a `math` element, or None if the formula is to be shown as it was written."""
    if len(latex) > MAX_CHARACTERS or _REFUSED.search(latex):
        return None
    latex = _for_converter(latex)
    if sum(map(latex.count, _NESTING_MARKS)) > _MAX_NESTING_MARKS:
        return None
    try:
        markup = _CONVERTER.convert_with_local_state(latex, displaystyle=display)
        root = ElementTree.fromstring(_NAMED_CHARACTER.sub(lambda match: html5[match[1]], markup))
        return _sanitized(root, depth=0)
    except (LatexError, ElementTree.ParseError, ValueError):
        return None


def _for_converter(latex: str) -> str:
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    # Outside an environment the converter would run the lines together, and refuse a tag.
    needs_environment = ("\\\\" in latex and "\\begin" not in latex) or "\\tag" in latex
    if needs_environment and not re.match(r"\s*\\begin\{(?:align|equation|gather|multline)\*?\}", latex):
        name = "gather*" if "\\tag" in latex else "gathered"
        return f"\\begin{{{name}}}{latex}\\end{{{name}}}"
    return latex


def _sanitized(source: ElementTree.Element, depth: int) -> Element:
    tag = source.tag
    attributes = {name: value for name, value in source.items() if name in _ATTRIBUTES}
    if tag == "menclose":  # Chromium can't draw it, so the style sheet draws its box or its stroke in all browsers
        tag, attributes = "mrow", {"class": source.get("notation", "")}
    if tag not in _TAGS or depth > _MAX_DEPTH:
        raise ValueError(f"<{tag}> is not allowed here")
    styles = [style for style in source.get("style", "").split(";") if _STYLE.fullmatch(style.strip())]
    if styles:
        attributes["style"] = ";".join(styles)
    children: list[Node | None] = [source.text]
    for child in source:
        children += [_sanitized(child, depth + 1), child.tail]
    return element(tag, [child for child in children if child], attributes)
