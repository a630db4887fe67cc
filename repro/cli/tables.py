"""The tables that a command prints before its verdict."""

import textwrap

import click

from repro.analysis.durations import bare_ms
from repro.analysis.latency import Speed
from repro.analysis.results import RULES, MetricComparison, describe_scope, format_metric
from repro.analysis.summary import Summary
from repro.cli.printing import table

DETAIL_CHARS, COMMAND_CHARS = 110, 1500


def features(summary: Summary, in_full: bool) -> None:
    """Beside a soak's verdict, only a feature that went wrong gets a row, and no request."""
    rows, wrong = summary.features, ("ignored", "broken")
    if not any(row.status != "untested" for row in rows):
        return
    listed = [row for row in rows if in_full or row.status in wrong]
    cells = [(row.name, row.status, textwrap.shorten(row.detail, DETAIL_CHARS)) for row in listed]
    for status in ("works", "refused", "untested"):
        if not in_full and (names := [row.name for row in rows if row.status == status]):
            names_text = textwrap.shorten(", ".join(names), DETAIL_CHARS, placeholder=" and more")
            cells.append((f"{len(names)} of {len(rows)}", status, names_text))
    table([("Feature", "Status", ""), *cells])
    for row in (row for row in listed if in_full and row.status in wrong and row.route):
        pasted = (
            row.command if len(row.command) <= COMMAND_CHARS else "Its request is in the report."
        )
        click.echo(f"\n# {row.name}\n{pasted}")


def latency(summary: Summary) -> None:
    if not (found := summary.latency):
        return

    def row(name: str, speed: Speed) -> tuple[str, ...]:
        cells = (
            " / ".join(map(bare_ms, (each.p50, each.p95, each.p99))) if each else ""
            for each in (speed.ttft, speed.tpot, speed.e2e)
        )
        return name, f"{speed.requests:,}", f"{speed.throughput:,.0f}", *cells

    speeds = [
        ("all", found.overall),
        ("first half", found.overall.early),
        ("second half", found.overall.late),
        *((group.name, group) for group in found.by_workload),
        *((f"{group.name} at once", group) for group in found.by_concurrency),
    ]
    head = "p50 / p95 / p99", "Requests", "Tokens/s", "TTFT, ms", "TPOT, ms", "End to end, ms"
    table([head, *(row(name, speed) for name, speed in speeds if speed)])


def metrics(found: list[MetricComparison], arms: list[str]) -> None:
    def row(metric: MetricComparison) -> tuple[str, ...]:
        rule, cells = RULES[metric.name], dict.fromkeys(arms, "")
        for spread in metric.arms:
            middle, low, high = (
                format_metric(metric.name, value)
                for value in (spread.middle, min(spread.values), max(spread.values))
            )
            cells[spread.arm] = middle if low == high else f"{middle} ({low} to {high})"
        title = rule.label if rule.unit == "%" else f"{rule.label}, {rule.unit}"
        scope, verdict = describe_scope(metric.scope), "differs" * metric.differs
        return scope, title, *cells.values(), metric.detectable_words, verdict

    if shown := [metric for metric in found if len(metric.arms) > 1 or len(arms) == 1]:
        head = "", "Median and range", *arms, "Smallest change detectable", ""
        table([head, *map(row, shown)])
