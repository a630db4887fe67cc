"""The charts' common style, and how one gets into a page."""

import io
import re

from matplotlib.figure import Figure

INK, RED = "#8a8f98", "#e5484d"  # Both read on a light page and on a dark one.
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


def inline(figure: Figure) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    # Inline SVG needs no prologue, metadata or namespaces, which are all addresses.
    body = svg.getvalue()[svg.getvalue().index("<svg") :]
    return re.sub(r'<metadata>.*?</metadata>| xmlns(?::\w+)?="[^"]*"', "", body, flags=re.S)
