"""Draws docs/speed.svg from the Ratio column of the first table under "Speed" in docs/performance.md."""

from html import escape
from itertools import takewhile
from pathlib import Path

from markdown_it import MarkdownIt

DOCS = Path(__file__).parent.parent / "docs"
LABEL_WIDTH = 300  # all in pixels
BAR_WIDTH = 320  # of the longest bar
ROW_HEIGHT = 24


def speed_table(markdown: str) -> list[list[str]]:
    """Return the cells of the first table after the heading "Speed", with the header row first."""
    tokens = MarkdownIt().enable("table").parse(markdown)
    heading = next(
        index
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and tokens[index + 1].content == "Speed"
    )
    rows: list[list[str]] = []
    for token in takewhile(lambda each: each.type != "table_close", tokens[heading:]):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline" and rows:
            rows[-1].append(token.content)
    return rows


def draw(ratios: list[tuple[str, float]], peer: str) -> str:
    """Return a bar chart, with a dashed line at the peer's speed."""
    unit = BAR_WIDTH / max(ratio for _, ratio in ratios)
    bottom = ROW_HEIGHT * len(ratios) + 12
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 60}" height="{bottom + 24}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, (label, ratio) in enumerate(ratios):
        top = 10 + index * ROW_HEIGHT
        width = round(ratio * unit)
        parts.append(f'<text x="{LABEL_WIDTH - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width}" height="17" fill="#d9772b"/>')
        parts.append(f'<text x="{LABEL_WIDTH + width + 6}" y="{top + 13}">{ratio}x</text>')
    line = LABEL_WIDTH + round(unit)
    parts.append(f'<path d="M{line} 4V{bottom}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(f'<text x="{line}" y="{bottom + 15}" text-anchor="middle">{escape(peer)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    header, *rows = speed_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    column = header.index("Ratio")
    ratios = [(row[0], float(row[column])) for row in rows if row[column]]
    (DOCS / "speed.svg").write_text(draw(ratios, peer=header[column - 1]), encoding="utf-8")


if __name__ == "__main__":
    main()
