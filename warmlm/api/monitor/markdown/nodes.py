"""The tree of elements that the page is sent.

It is JSON and not HTML, so the page builds elements one by one, and no model's text is ever parsed as markup.
"""

from typing import TypeAlias, TypedDict


class Element(TypedDict):
    tag: str
    attributes: dict[str, str]
    children: list["Node"]


Node: TypeAlias = Element | str


def element(tag: str, children: list[Node], attributes: dict[str, str] | None = None) -> Element:
    return {"tag": tag, "attributes": attributes or {}, "children": children}


def text_of(node: Node) -> str:
    return node if isinstance(node, str) else "".join(map(text_of, node["children"]))
