"""The tree of elements that the page is given for a reply's Markdown."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmlm.api.monitor.markdown.nodes import text_of
from warmlm.api.monitor.markdown.tree import is_too_large, render

TAGS = {"p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "span", "blockquote", "ul", "ol", "li"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}
ATTRIBUTES = {"href", "title", "target", "rel", "class", "start", "value", "style", "data-language"}


def outline(nodes):
    return "".join(node if isinstance(node, str) else f"{node['tag']}({outline(node['children'])})" for node in nodes)


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node["children"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("|a|b|\n|-|-:|\n|1|2|", "table(thead(tr(th(a)th(b)))tbody(tr(td(1)td(2))))"),
        ("> **a** ~~b~~\n> c", "blockquote(p(strong(a) s(b)br()c))"),
        ("- ```\n  x\n  ```\n- y\n\nprose", "ul(li(pre(x\n))li(y))p(prose)"),
        ("`x**2 + y**2` and x ** 2 + y ** 2", "p(code(x**2 + y**2) and x ** 2 + y ** 2)"),
        ("<script>alert(1)</script>", "p(<script>alert(1)</script>)"),
        ("![a cat](https://example.com/cat.png)", "p(a(a cat))"),
        ("```python\nif x: pass", "pre(span(if) x: span(pass))"),
        ("```no-such-language\nif x", "pre(if x)"),
        ("```console\n$ ls\nunfinished", "pre($ ls\nunfinished)"),
        (
            "**A**pple, *b*, __Big day__, **yes**/**no**",
            "p(strong(A)pple, em(b), strong(Big day), strong(yes)/strong(no))",
        ),
        ("中**文**字", "p(中strong(文)字)"),
        (r"\*a\* snake\_case \$5", "p(*a* snake_case $5)"),
        ("1048576.", "p(1048576.)"),
        ("1.\n   a", "ol(li(a))"),
        ("[1]: https://a.b/c_(d).", "p([1]: a(https://a.b/c_(d)).)"),
        ('[a](https://a.b "Title") [](https://c.d)', "p(a(a) (Title) a(https://c.d))"),
        ("[https://a.b](https://a.b)", "p(a(https://a.b))"),
    ],
)
def test_markdown_becomes_these_elements(text, expected):
    assert outline(render(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        r"C:\Users\me\.ssh, C:\$Recycle.Bin, C:\_a\*, \\server\share, ..\*.txt, \d+\.\d\* and C:" + "\\",
        "2*3*4, a*b*c, (a)*(b)*(c), x**2 + y**2, x**n + y**n",
        "src/*.py, lib/*.js, **/*.c and **/*.h, __init__.py",
        "table[i](x), [notes](notes.md), <std::vector>, &amp; and &#42;",
        "$5 and $10",
        "$5-$10, $5/$6, US$5 or US$6, $ 5 or $ 6, 5$ and 6$",
        "from $5 (or 5$)",
        "价格是$5，那个是$。",
        "$HOME/$USER, ${a}${b}, $(pwd)/$(date), $x = $y",
        r"as in \[1\] \(see above\)",
        r"\( x^2",
        r"\(\unknown{a_1} *b* \)",
        r"$\phantom{a}$ $\def\a{b}$ $\eqref{a}$",
        "$" + "{" * 4000 + "$",
        "$" + r"\sqrt" * 100 + " x$",
        "-",
    ],
    ids=lambda text: text[:30],
)
def test_text_that_only_looks_like_markup_is_shown_as_written(text):
    assert "".join(map(text_of, render(text))) == text


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `x|y` | z |", ["x|y", "z"]),
        (r"| `x\|y` | z\|w |", ["x|y", "z|w"]),
        (r"| $|x|$ | $\|y\|$ |", ["|x|", "‖y‖"]),
        ("| ` | ` |", ["`", "`"]),
        ("| 1 | 2 | 3 |", ["1", "2", "3"]),
        ("|| $5 | $6", ["", "$5", "$6"]),
    ],
)
def test_a_row_keeps_each_of_its_cells(row, cells):
    nodes = render(f"| `a|b` | c |\n|---|---|\n{row}")
    assert [text_of(each) for each in elements(nodes) if each["tag"] in ("th", "td")] == ["a|b", "c", *cells]


def test_an_item_keeps_its_number_and_a_fence_its_first_line():
    [numbered, code] = render("1990. a\n007. b\n```c title=x\n```")
    first, second = (item["attributes"] for item in numbered["children"])
    assert first["value"] == "1990" and second["style"].endswith('list-style-type: "007. "')
    assert code["attributes"]["data-language"] == "c title=x"


@pytest.mark.parametrize(
    ("text", "display", "shown"),
    [
        (r"So \( x^2 \).", False, "x2"),
        ("So $x_1 * y_1 * z$.", False, "x1∗y1∗z"),
        ("So $ x $.", False, "x"),
        ("是$5$。", False, "5"),
        (r"So $5% \text{ of } \sin x$.", False, "5%\xa0of\xa0sin\u2061x"),
        (r"So $$\boxed{1}$$.", True, "1"),
        ("So:\n\\[\na\n- b\n\n=\nc\n\\]\nDone", True, "a−b=c"),
        ("> - $$\n>   a \\\\[2pt] b \\tag{1}\n>   $$", True, "ab(1)"),
        ("\\begin{align*}\na &= b\n\\end{align*}", True, "a=b"),
    ],
)
def test_a_formula_becomes_mathml(text, display, shown):
    [math] = [each for each in elements(render(text)) if each["tag"] == "math"]
    assert (math["attributes"].get("display") == "block", text_of(math)) == (display, shown)


def test_a_formula_can_neither_hide_its_text_nor_cover_other_text():
    tree = json.dumps(render(r"$\textcolor{white}{a} \hspace{-9em} b$")[0]["children"][0]["children"])
    assert '"math"' in tree and "style" not in tree


@pytest.mark.parametrize(
    "text", ["*" * 4000 + "deep" + "*" * 4000, ">" * 99 + "deep", "- " * 99 + "deep", "[" * 99 + "deep"], ids=len
)
def test_deep_nesting_is_flattened_and_keeps_its_text(text):
    assert "deep" in outline(render(text))


@pytest.mark.parametrize(
    "make",
    [
        lambda count: "[a]: http://example.com/" + "a" * count + "\n\n" + "[a] " * count,
        lambda count: "|a" * count + "\n" + "|-" * count + "\n" + "|x\n" * count,
    ],
)
def test_the_tree_grows_no_faster_than_the_text(make):
    small, large = (len(json.dumps(render(make(count)))) for count in (50, 1000))
    assert large < 25 * small


def test_a_text_with_very_many_marks_is_too_large_and_a_long_reply_is_not():
    assert is_too_large("|" * 70_000) and not is_too_large("- **Some** words of a long list\n" * 8000)


MARKS = [
    "\n",
    "\n\n",
    " ",
    "  ",
    "|",
    "|-|\n",
    "`",
    "```",
    "*",
    "_",
    "> ",
    "- ",
    "#",
    "\\",
    "[",
    "]",
    "(",
    ")",
    ": ",
    '"',
    "!",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*MARKS, "$", "$$", "\\(", "\\)", "%", "&", ";", "<", ">", *[None] * 8]), max_size=25))
def test_no_word_is_lost(pieces):
    text = "".join(f"Q{index}Z" if piece is None else piece for index, piece in enumerate(pieces))
    nodes = render(text)
    labels = [each["attributes"].get("data-language", "") for each in elements(nodes)]
    shown = "".join([*map(text_of, nodes), *labels])
    assert all(word in shown for word in re.findall(r"Q\d+Z", text))


PIECES = ["[a](", "![a](", "javascript:x", "data:text/html,x", "/v1", "https://a.b", ")", "<", ">", "img ", "\n", "```"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*PIECES, "html", "*", "|", "-", " ", "[a]: ", "[a]", "1. ", '"']), max_size=14))
def test_no_text_gives_an_element_that_runs_or_fetches_anything(pieces):
    for element in elements(render("".join(pieces))):
        assert element["tag"] in TAGS
        assert element["attributes"].keys() <= ATTRIBUTES
        assert re.fullmatch(r"|margin-inline-start: 3ch", element["attributes"].get("style", ""))
        assert element["attributes"].get("href", "https://").startswith("https://")
