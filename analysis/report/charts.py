"""The style of every chart, and the small ones that stand in a table."""

import contextlib
import io
import re
from collections.abc import Iterator

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from repro.analysis.results import MetricComparison

INK, RED = "#8a8f98", "#e5484d"  # Both are legible on a light page and on a dark one.
COLOURS = ("#3b82f6", "#d97706", "#10a37f", "#a855f7", "#db2777", "#0891b2")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "repro",
    "font.size": 9,
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titlepad": 3,
}


@contextlib.contextmanager
def styled_figure(height: float) -> Iterator[Figure]:
    """Yields a figure as wide as the page. The style only applies inside the block."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(9.5, height), layout="constrained")


def inline(figure: Figure) -> Markup:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    # Inline SVG needs no prologue, metadata or namespaces, and those would put URLs in the page.
    body = svg.getvalue()[svg.getvalue().index("<svg") :]
    return Markup(re.sub(r'<metadata>.*?</metadata>| xmlns(?::\w+)?="[^"]*"', "", body, flags=re.S))


WIDTH, ROW = 150, 9  # The size of a metric's range chart, in pixels.


def colour(arm: int) -> str:
    return COLOURS[arm % len(COLOURS)]


def ranges(metric: MetricComparison, names: list[str]) -> Markup:
    """Draws a row for each arm and a dot for each boot, on a scale that starts at zero."""
    top = max(value for spread in metric.arms for value in spread.values) or 1
    marks = []
    for spread in metric.arms:
        row = names.index(spread.arm)
        y, xs = ROW * row + 5, [4 + (WIDTH - 8) * value / top for value in spread.values]
        marks.append(
            f'<g fill="{colour(row)}" stroke="{colour(row)}"><path d="M4 {y}H{WIDTH - 4}" '
            f'opacity=".15"/><path d="M{min(xs):.1f} {y}H{max(xs):.1f}"/>'
            + "".join(f'<circle cx="{x:.1f}" cy="{y}" r="2" opacity=".7"/>' for x in xs)
            + "</g>"
        )
    size = f'viewBox="0 0 {WIDTH} {ROW * len(names) + 1}"'
    return Markup(f'<svg class="range" {size} aria-hidden="true">{"".join(marks)}</svg>')
