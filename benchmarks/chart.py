"""Draws docs/speed.svg from the ratios in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, ROW = 250, 100, 24


def main() -> None:
    rows = re.findall(
        r"^\| (.+?) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|", (DOCS / "performance.md").read_text(), re.MULTILINE
    )
    bottom = ROW * len(rows) + 12
    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for index, (label, ratio) in enumerate(rows):
        top, width = 10 + index * ROW, round(float(ratio) * UNIT)
        parts.append(f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{top}" width="{width}" height="17" fill="#d9772b"/>')
        parts.append(f'<text x="{LEFT + width + 6}" y="{top + 13}">{ratio}x</text>')
    parts.append(f'<path d="M{LEFT + UNIT} 4V{bottom}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 15}" text-anchor="middle">llama-server</text>')
    style = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{bottom + 24}" {style}>'
    (DOCS / "speed.svg").write_text("\n".join([head, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
