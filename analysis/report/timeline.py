"""Draws a run's charts as SVG.

No text from the record is drawn, so the charts need neither masking nor escaping.
"""

from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from repro.analysis.faults.listing import Fault
from repro.analysis.report.charts import COLOURS, INK, RED, colour, inline, styled_figure
from repro.analysis.report.series import Band, Line, Point, Series
from repro.core.events import (
    EndpointDown,
    EndpointUp,
    Event,
    FatalLine,
    KernelEvent,
    PhaseBegan,
    ProcessEnded,
    Ready,
    Restarted,
    ServerExited,
    Stopping,
    Throttle,
)
from repro.core.record import Record, RunInfo
from repro.workloads.catalogue import NAMES

MOST_MARKS, MOST_OCCURRENCES, MOST_PHASES = 40, 2000, 400
BAND = (50, 5, 95, 99)
PAGE_CHARS = 150  # This many characters of a label span the timeline.
EVENT_ROWS: dict[str, tuple[type[Event], ...]] = {
    "run": (Ready, Stopping, EndpointUp),
    "server": (FatalLine, ServerExited, ProcessEnded, EndpointDown, Restarted),
    "kernel, GPU": (KernelEvent, Throttle),
}
WHOLE = StrMethodFormatter("{x:,.10g}")


@dataclass(frozen=True)
class Panel:
    title: str
    lines: list[list[Point]]
    band: bool = False  # Its lines are the percentiles of `BAND`.
    top: float | None = None


def _panels(series: Series) -> list[Panel]:
    def read(source: str, name: str, scale: float = 1) -> list[list[Point]]:
        lines = list(series.readings[source, name].values())[: 2 * len(COLOURS)]
        return [[(t, scale * value) for t, value in line.points] for line in lines]

    def first(lines: dict[str, Line]) -> list[list[Point]]:
        return [line.points for line in lines.values() if line.points][:1]

    def band(title: str, readings: Band) -> Panel:
        return Panel(title, readings.percentiles(*BAND), band=True)

    ours = read("traffic", "in_flight")
    panels = [
        Panel("Tokens generated per second", first(series.speed)),
        Panel("Requests in flight", ours),
        Panel(
            "Requests running, by the server's metrics", [] if ours else read("metrics", "running")
        ),
        band("Context at the end of a request, tokens", series.context),
        Panel("Draft tokens accepted, %", first(series.acceptance), top=105),
        band("TTFT, ms", series.first_token),
        band("TPOT (time per output token), ms", series.token_gap),
        Panel("KV cache in use, %", read("metrics", "kv_usage", 100)),
        Panel("GPU utilisation, %", read("gpu", "utilisation"), top=105),
        Panel("GPU memory, MiB", read("gpu", "memory_mib")),
        Panel("Server memory, MiB", read("process", "memory_mib")),
    ]
    return [panel for panel in panels if any(panel.lines)]


def _draw_band(axes: Axes, lines: list[list[Point]]) -> None:
    times = [t for t, _ in lines[0]]
    median, low, high, highest = ([value for _, value in line] for line in lines)
    axes.fill_between(times, low, high, color=COLOURS[0], alpha=0.3, lw=0)
    axes.fill_between(times, high, highest, color=COLOURS[0], alpha=0.12, lw=0)
    axes.plot(times, median, "-" if len(times) > 1 else ".", color=COLOURS[0], lw=1.3)


def _draw(axes: Axes, panel: Panel) -> None:
    if panel.band:
        _draw_band(axes, panel.lines)
    else:
        for number, points in enumerate(filter(None, panel.lines)):
            style = "." if len(points) == 1 else "-"
            axes.plot(*zip(*points, strict=True), style, color=colour(number), lw=1.3, ms=3.5)
    values = [value for line in panel.lines for _, value in line]
    if panel.band and max(values) > 20 * min(values):
        axes.set(yscale="log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set(ylim=(0, panel.top or 1.1 * max(values) or 1))
    axes.set(title=panel.title)
    axes.yaxis.set_major_formatter(WHOLE)


def _draw_events(axes: Axes, record: Record, faults: list[float]) -> None:
    lines, first, last = [Line() for _ in EVENT_ROWS], None, None
    for event in record.events():
        t = event.t - record.info.origin
        for row, types in enumerate(EVENT_ROWS.values()):
            if isinstance(event, types):
                lines[row].add(t, row)
        if isinstance(event, Ready | Stopping):
            first = t if first is None and isinstance(event, Ready) else first
            last = t + 0.05 if isinstance(event, Stopping) else None
    for row, line in enumerate(lines):
        times = [t for t, _ in line.points]
        axes.plot(times, [row] * len(times), "d", ms=5, color=COLOURS[row])
    axes.plot(faults, [len(lines)] * len(faults), "|", ms=8, mew=1.5, color=RED)
    names = [*EVENT_ROWS, *["faults"] * bool(faults)]
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Events", xlabel="Seconds since the run began", ylim=(-0.6, len(names) - 0.4))
    axes.xaxis.set_major_formatter(WHOLE)
    if first is not None:  # The boot is left out, as a large model's can take longer than its run.
        axes.set_xlim(max(0, first - 0.5), last)


def _phases(record: Record) -> list[tuple[float, float, str]]:
    """Returns the start, the end and the name of each workload's turn."""
    phases: list[tuple[float, float, str]] = []
    began, name = 0.0, ""
    for event in record.events():
        if isinstance(event, Ready | Stopping) or (
            isinstance(event, PhaseBegan) and event.workload
        ):
            now = event.t - record.info.origin
            phases += [(began, now, name)] * bool(name)
            workload = event.workload if isinstance(event, PhaseBegan) else ""
            known = workload if workload in (*NAMES, "mutants", "") else "yours"
            began, name = now, "preflight" if isinstance(event, Ready) else str(known)
    return sorted(phases, key=lambda phase: phase[0] - phase[1])[:MOST_PHASES]


def _draw_phases(axes: Axes, phases: list[tuple[float, float, str]]) -> None:
    """A name that is too wide for its turn stands upright, if there is room for that."""
    names, (left, right) = sorted({name for *_, name in phases}), axes.get_xlim()
    for began, ended, name in phases:
        axes.axvspan(began, ended, color=colour(names.index(name)), alpha=0.25, lw=0)
        if (room := PAGE_CHARS * (ended - began) / (right - left)) > 1.8:
            turn = 90 * (room < len(name) + 1)
            axes.text(
                (began + ended) / 2, 0.5, name, ha="center", va="center", rotation=turn, size=8
            )
    axes.set(title="Workloads", yticks=[], ylim=(0, 1))


def draw(record: Record, series: Series, faults: list[Fault]) -> Markup:
    panels, phases, origin = _panels(series), _phases(record), record.info.origin
    has_phases = record.info.command != "watch" and bool(phases)
    seen = [each.t - origin for fault in faults for each in fault.occurrences][:MOST_OCCURRENCES]
    rows = len(panels) + has_phases + 1
    with styled_figure(0.9 * rows + 0.4) as figure:
        column = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
        for axes, panel in zip(column[int(has_phases) :], panels, strict=False):
            _draw(axes, panel)
        _draw_events(column[-1], record, seen)
        if has_phases:
            _draw_phases(column[0], phases)
        for axes in column:
            for fault in faults[:MOST_MARKS]:
                axes.axvline(fault.seconds, color=RED, lw=1, ls="--")
        return inline(figure)


def _boundaries(info: RunInfo, low: float, high: float) -> dict[int, str]:
    names = {
        "block_size": "cache block",
        "prefill_chunk": "prefill chunk",
        "max_context": "context limit",
    }
    stated = {info.flags.get(flag): name for flag, name in names.items()}
    return {at: name for at, name in stated.items() if isinstance(at, int) and low <= at <= high}


def contexts(info: RunInfo, series: Series, faults: list[Fault]) -> Markup | None:
    """Plots context length against tokens generated, the two commonest triggers of a fault."""
    struck = [
        (fault.location.generated_tokens, fault.location.context_position)
        for fault in faults[:MOST_MARKS]
        if fault.location.context_position
    ]
    if not (points := [point for point in series.context_by_tokens.points if point[1] > 0]):
        return None
    sizes = [size for _, size in (*points, *struck)]
    low, high = min(sizes) / 2, max(sizes) * 2
    with styled_figure(3) as figure:
        axes = figure.subplots()
        axes.set_yscale("log", base=2)
        axes.set_yticks([1 << bits for bits in range(40) if low <= 1 << bits <= high])
        axes.grid(axis="y", color=INK, alpha=0.2)
        axes.plot(*zip(*points, strict=True), ".", color=COLOURS[0], ms=4)
        for at, name in _boundaries(info, low, high).items():
            axes.axhline(at, color=COLOURS[1], lw=1)
            place = axes.get_yaxis_transform()
            axes.text(0.005, at, f"{name}, {at:,}", transform=place, va="bottom", color=COLOURS[1])
        for tokens, position in struck:
            axes.plot(tokens, position, "X", color=RED, ms=10, clip_on=False)
        axes.set(title="Context at the end of a request, tokens", xlabel="Tokens generated so far")
        axes.set(xlim=(0, None), ylim=(low, high))
        axes.xaxis.set_major_formatter(WHOLE)
        axes.yaxis.set_major_formatter(WHOLE)
        return inline(figure)
