"""Draws docs/speed.svg and docs/quality.svg from the tables in docs/performance.md."""

import math
from html import escape
from itertools import takewhile
from pathlib import Path

from markdown_it import MarkdownIt

DOCS = Path(__file__).parent.parent / "docs"
ORANGE = "#d9772b"
BLUE = "#3b6ea8"

# All in pixels.
LABEL_WIDTH = 220
BAR_WIDTH = 400  # of the longest bar
BAR_HEIGHT = 13
ROW_HEIGHT = 34
PLOT_WIDTH = 520
PLOT_HEIGHT = 320
MARGIN = 60

Row = dict[str, str]


def table_under(heading: str, markdown: str) -> list[Row]:
    """Return the rows of the first table after a heading, with their cells by the names of the columns."""
    tokens = MarkdownIt().enable("table").parse(markdown)
    start = next(
        index
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and tokens[index + 1].content == heading
    )
    lines: list[list[str]] = []
    for token in takewhile(lambda each: each.type != "table_close", tokens[start:]):
        if token.type == "tr_open":
            lines.append([])
        elif token.type == "inline" and lines:
            lines[-1].append(token.content.replace("`", ""))
    header, *rows = lines
    return [dict(zip(header, row, strict=True)) for row in rows]


def svg(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def speed_chart(rows: list[Row]) -> str:
    """Return two bars for each model, with a dashed line at the quicker peer's speed."""
    colours = {"Prefill ratio": ORANGE, "Decode ratio": BLUE}
    unit = BAR_WIDTH / max(float(row[column]) for row in rows for column in colours)
    parts = [text(LABEL_WIDTH, 16, "Prefill", colour=ORANGE), text(LABEL_WIDTH + 50, 16, "Decode", colour=BLUE)]
    for index, row in enumerate(rows):
        top = 26 + index * ROW_HEIGHT
        parts.append(text(LABEL_WIDTH - 8, top + BAR_HEIGHT + 4, row["Model"], "end"))
        for column, colour in colours.items():
            width = round(float(row[column]) * unit)
            parts.append(f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width}" height="{BAR_HEIGHT}" fill="{colour}"/>')
            parts.append(text(LABEL_WIDTH + width + 6, top + 11, f"{row[column]}x"))
            top += BAR_HEIGHT
    bottom = 26 + len(rows) * ROW_HEIGHT
    line = LABEL_WIDTH + round(unit)
    parts.append(f'<path d="M{line} 22V{bottom}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(text(line, bottom + 15, "the quicker peer", "middle"))
    return svg(LABEL_WIDTH + BAR_WIDTH + MARGIN, bottom + 24, parts)


def quality_chart(rows: list[Row]) -> str:
    """Return a point for each kind of weights: its size, and its KL divergence on a logarithmic scale."""
    points = [(row["Weights"], float(row["MB"]), float(row["KL"])) for row in rows if float(row["KL"])]
    smallest = 50 * math.floor(min(size for _, size, _ in points) / 50)
    largest = 50 * math.ceil(max(size for _, size, _ in points) / 50)
    lowest = math.floor(min(math.log10(divergence) for _, _, divergence in points))
    highest = math.ceil(max(math.log10(divergence) for _, _, divergence in points))

    def x_of(size: float) -> float:
        return MARGIN + PLOT_WIDTH * (size - smallest) / (largest - smallest)

    def y_of(divergence: float) -> float:
        return MARGIN + PLOT_HEIGHT * (highest - math.log10(divergence)) / (highest - lowest)

    bottom = MARGIN + PLOT_HEIGHT
    parts = [
        text(MARGIN, 36, "KL divergence from the 16-bit model; lower is better"),
        text(MARGIN + PLOT_WIDTH - 70, 36, "warmlm", "end", ORANGE),
        text(MARGIN + PLOT_WIDTH, 36, "llama.cpp", "end", BLUE),
    ]
    for power in range(lowest, highest + 1):
        y = y_of(10**power)
        parts.append(f'<path d="M{MARGIN} {y:.0f}h{PLOT_WIDTH}" stroke="#ddd"/>')
        parts.append(text(MARGIN - 8, y + 4, f"{10**power:g}", "end"))
    parts += [text(x_of(size), bottom + 18, f"{size} MB", "middle") for size in range(smallest, largest + 1, 50)]
    for label, size, divergence in points:
        x = x_of(size)
        y = y_of(divergence)
        is_ours = label.startswith("--")
        colour = ORANGE if is_ours else BLUE
        parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
        parts.append(text(x - 7, y + 12, label, "end", colour) if is_ours else text(x + 7, y - 4, label, colour=colour))
    return svg(PLOT_WIDTH + 2 * MARGIN, bottom + 32, parts)


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    (DOCS / "speed.svg").write_text(speed_chart(table_under("Speed", page)), encoding="utf-8")
    (DOCS / "quality.svg").write_text(quality_chart(table_under("Quality against size", page)), encoding="utf-8")


if __name__ == "__main__":
    main()
