"""Traffic, GPU and events on one time axis, as SVG. No text from the record is drawn in it."""

from collections import defaultdict
from itertools import pairwise

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.evidence import KERNEL_KINDS
from analysis.record import Ended, Record
from analysis.report.drawing import COLOURS, RED, STYLE, inline
from analysis.summary import Summary

Points = list[tuple[float, float]]
MAX_POINTS = 600
# Title, then the sample's source and value.
PANELS = (
    ("Requests in flight", "traffic", "in_flight"),
    ("Requests running, by the server's metrics", "metrics", "running"),
    ("GPU utilisation, %", "gpu", "utilisation"),
    ("GPU memory, MiB", "gpu", "memory_mib"),
    ("Server memory, MiB", "process", "memory_mib"),
)
EVENT_ROWS = {
    "run": ("ready", "phase", "stopping", "up"),
    "server": ("fatal", "exit", "left", "down", "restart"),
    "kernel, GPU": (*KERNEL_KINDS, "throttle"),
}


def _thinned(points: Points) -> Points:
    """The peak of each stretch, so that a spike survives."""
    step = -(-len(points) // MAX_POINTS) or 1
    return [max(points[at : at + step], key=lambda p: p[1]) for at in range(0, len(points), step)]


def _rate(points: Points) -> Points:
    return [(t, max(0, b - a) / (t - s)) for (s, a), (t, b) in pairwise(points) if t - s > 0.05]


def _series(record: Record) -> list[tuple[str, list[Points]]]:
    """The panels that have data, each with a line for each device."""
    found: dict[tuple[str, str], dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    counters = [("traffic", "generated"), ("metrics", "generated_tokens")]
    wanted = [panel[1:] for panel in PANELS] + counters
    for sample in record.samples():
        for source, name in wanted:
            if source == sample.source and name in sample.values:
                point = (sample.t - record.info.origin, sample.values[name])
                found[source, name][sample.device].append(point)
    if found["traffic", "in_flight"]:
        found["metrics", "running"].clear()
    tokens = next((found[key][""] for key in counters if found[key]), [])
    panels = [("Tokens generated a second", [_rate(tokens)])]
    panels += [(title, list(found[source, name].values())) for title, source, name in PANELS]
    return [(title, lines) for title, lines in panels if any(lines)]


def _contexts(record: Record) -> Points:
    return [
        (item.t - record.info.origin, item.reply.prompt_tokens + item.reply.generated)
        for item in record.requests()
        if isinstance(item, Ended) and item.reply.prompt_tokens
    ]


def _draw_events(axes: Axes, events: list[tuple[float, str]]) -> None:
    for row, kinds in enumerate(EVENT_ROWS.values()):
        points = _thinned([(t, row) for t, kind in events if kind in kinds])
        axes.plot([t for t, _ in points], [row] * len(points), "d", ms=5, color=COLOURS[row])
    axes.set_yticks(range(len(EVENT_ROWS)), list(EVENT_ROWS))
    axes.set(
        title="Events", xlabel="Seconds since the run began", ylim=(-0.6, len(EVENT_ROWS) - 0.4)
    )


def timeline(record: Record, summary: Summary) -> str:
    panels = [(title, lines, "-") for title, lines in _series(record)]
    events = [(event.t - record.info.origin, event.kind) for event in record.events()]
    if contexts := _contexts(record):
        panels.insert(1, ("Context at the end of each request, tokens", [contexts], "."))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9.5, 1.05 * len(panels) + 1.4), layout="constrained")
        column = figure.subplots(len(panels) + 1, sharex=True, squeeze=False)[:, 0]
        for axes, (title, lines, style) in zip(column, panels, strict=False):
            for number, points in enumerate(map(_thinned, lines)):
                colour = COLOURS[number % len(COLOURS)]
                axes.plot(*zip(*points, strict=True), style, color=colour, lw=1.3, ms=4)
            axes.set(title=title, ylim=(0, 1.1 * max(1, *(v for line in lines for _, v in line))))
        _draw_events(column[-1], events)
        for axes in column:
            for fault in summary.faults[:MAX_POINTS]:
                axes.axvline(fault.seconds, color=RED, lw=1, ls="--")
        # Only what was judged: a large model's boot can be far longer than its run.
        marks = {kind: t for t, kind in events}
        if "ready" in marks:
            end = marks["stopping"] + 0.05 if marks.get("stopping", 0) > marks["ready"] else None
            first = next(t for t, kind in events if kind == "ready")
            column[-1].set_xlim(max(0, first - 0.5), end)
        return inline(figure)
