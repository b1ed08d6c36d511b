"""The tree of elements that the page is given for a reply's Markdown."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmlm.api.monitor.markdown import render

TAGS = {"p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "span", "blockquote", "ul", "ol", "li"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}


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
        ("x**2 + y**2", "p(xstrong(2 + y)2)"),  # as CommonMark has it
        ("<script>alert(1)</script>", "p(<script>alert(1)</script>)"),
        ("![a cat](https://example.com/cat.png)", "p(a(a cat))"),
        ("```python\nif x: pass", "pre(span(if) x: span(pass))"),
        ("```no-such-language\nif x", "pre(if x)"),
        ("```console\n$ ls\nunfinished", "pre($ ls\nunfinished)"),
    ],
)
def test_markdown_becomes_these_elements(text, expected):
    assert outline(render(text)) == expected


def test_deep_nesting_is_flattened_and_keeps_its_text():
    assert "deep" in outline(render("*" * 4000 + "deep" + "*" * 4000))


PIECES = ["[a](", "![a](", "javascript:x", "data:text/html,x", "/v1", "https://a.b", ")", "<", ">", "img ", "\n", "```"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*PIECES, "html", "*", "|", "-", " ", "[a]: ", "[a]", "1. ", '"']), max_size=14))
def test_no_text_gives_an_element_that_runs_or_fetches_anything(pieces):
    for element in elements(render("".join(pieces))):
        assert element["tag"] in TAGS
        assert element["attributes"].keys() <= {"href", "title", "target", "rel", "class", "start", "data-language"}
        assert element["attributes"].get("href", "https://").startswith("https://")
