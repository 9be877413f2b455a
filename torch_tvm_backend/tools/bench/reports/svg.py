"""The few SVG shapes that the charts are made of."""

import html
import math
from collections.abc import Mapping, Sequence

from torch_tvm_backend.tools.bench.reports.tables import printable

WIDTH = 800
PAPER = "#ffffff"
INK = "#1f2328"
MUTED = "#656d76"
GRID = "#e3e6ea"


def escape(text: str) -> str:
    return html.escape(printable(text))


def shorten(text: str, length: int) -> str:
    """Cut from the middle: names that are alike tend to differ at an end."""
    half = (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def ticks(largest: float) -> list[float]:
    """Round values from zero to at least `largest`."""
    magnitude = 10 ** math.floor(math.log10(largest / 6))
    step = next(magnitude * factor for factor in (1, 2, 2.5, 5, 10) if magnitude * factor * 6 >= largest)
    return [index * step for index in range(math.ceil(largest / step) + 1)]


class Drawing:
    def __init__(self, title: str) -> None:
        self._title = title
        self._shapes: list[str] = []
        self.text(12, 18, title, size=14, bold=True)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        anchor: str = "start",
        size: int = 12,
        colour: str = INK,
        bold: bool = False,
        tooltip: str = "",
    ) -> None:
        """`y` is the middle of the line."""
        weight = ' font-weight="bold"' if bold else ""
        title = f"<title>{escape(tooltip)}</title>" if tooltip else ""
        self._shapes.append(
            f'<text x="{x:.1f}" y="{y + 0.35 * size:.1f}" text-anchor="{anchor}" font-size="{size}" fill="{colour}"'
            f"{weight}>{escape(text)}{title}</text>"
        )

    def bar(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self._shapes.append(f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>')

    def dot(self, x: float, y: float, colour: str) -> None:
        self._shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>')

    def line(self, points: Sequence[tuple[float, float]], colour: str, width: int = 1) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self._shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>')

    def legend(self, colours: Mapping[str, str]) -> float:
        """Draw it under the title, and return where the chart can start."""
        x, y = 12.0, 42.0
        for name, colour in colours.items():
            label = shorten(name, 100)
            width = 34 + 7 * len(label)
            if x + width > WIDTH:
                x, y = 12, y + 18
            self.bar(x, y - 5, 10, 10, colour)
            self.text(x + 15, y, label)
            x += width
        return y + 16

    def finish(self, height: float) -> str:
        # The white ground keeps the chart legible on a dark page.
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" width="{WIDTH}"'
                f' font-family="system-ui, sans-serif" role="img" aria-label="{escape(self._title)}">',
                f'<rect width="100%" height="100%" fill="{PAPER}"/>',
                *self._shapes,
                "</svg>\n",
            ]
        )
