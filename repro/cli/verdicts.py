"""Ends a command: prints its verdict, writes the JUnit file, and sets the exit status."""

import contextlib
import os
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from repro.analysis.summary import Summary
    from repro.experiments.verdicts.result import ExperimentSummary

STATUS = {"clean": 0, "fault": 1, "inconclusive": 3}
COLOURS = {"clean": "green", "fault": "red", "inconclusive": "yellow"}
SHOWN_FAULTS, DETAIL_CHARS, COMMAND_CHARS = 5, 110, 1500


class FailureError(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def failing_clearly() -> Iterator[None]:
    """Turns an error in the setup or in a folder into a message and exit status 2."""
    from repro.analysis.wording import printable
    from repro.core.options import SetupError
    from repro.core.record import RecordError

    try:
        yield
    except (SetupError, RecordError) as error:
        raise FailureError(printable(str(error))) from error


def one_line(text: str) -> str:
    from repro.analysis.wording import printable

    return " ".join(printable(text).split())


def table(lines: list[tuple[str, ...]]) -> None:
    """Prints a Markdown table, padded so that it also reads well on a terminal."""
    lines = [tuple(map(one_line, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo()
    for line in (lines[0], tuple("-" * width for width in widths), *lines[1:]):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        click.echo(f"| {' | '.join(cells)} |")


def announce(verdict: str, sentence: str, details: Iterable[str]) -> None:
    click.secho(f"\n{one_line(sentence)}", fg=COLOURS[verdict], bold=True)
    for line in details:
        click.echo(f"  {one_line(line)}")


def note_junit(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Checks `--junit` at once, so that a long run does not end in a file it cannot write."""
    if path is not None:
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise click.BadParameter(f"nothing can be written in {nearest}.")
    context.meta["junit"] = path


def _write_junit(
    result: "Summary | ExperimentSummary", verdict: str, lines: list[str], hosts: list[str]
) -> None:
    from repro.cli import junit
    from repro.core.record import write_whole

    context = click.get_current_context()
    if path := context.meta.get("junit"):
        with contextlib.suppress(OSError):  # The write meets the same error, and explains it.
            path.parent.mkdir(parents=True, exist_ok=True)
        with failing_clearly():
            write_whole(path, junit.render(str(context.info_name), result, verdict, lines, hosts))


def leave(folder: Path, status: int) -> NoReturn:
    from repro.core.record import REPORT

    with contextlib.suppress(OSError):
        click.echo(f"Report: {(folder / REPORT).resolve()}")
    sys.exit(status)


def conclude(folder: Path, verdict: str | None = None) -> NoReturn:
    """Judges a run, prints the result, and exits. `verdict` overrides the run's own."""
    from repro.analysis.privacy import hosts_of
    from repro.analysis.report import advice
    from repro.core.record import Record
    from repro.reporting import SHRINK_FILES, build
    from repro.shrink.state import CANDIDATE, ISSUE, SCRIPT

    with failing_clearly():
        summary, info = build(folder), Record(folder).info
    unusable = not (summary.ready or summary.faults or summary.cut_off)
    verdict = verdict or summary.verdict
    lines = [*filter(None, [summary.workaround]), summary.sentence, *_details(summary)]
    steps = advice.what_next(summary, info, SHRINK_FILES, shlex.quote(str(folder)))
    advised = [f"Next: {step}" for step in steps] if summary.faults or summary.replay else []
    with contextlib.suppress(OSError):  # The terminal may be gone; the status still counts.
        if unusable:
            click.echo(f"Error: {one_line(summary.sentence.partition(': ')[2])}", err=True)
            for note in summary.notes:
                click.echo(f"  {one_line(note.text)}", err=True)
        else:
            _list_features(summary, in_full=info.options.workload == ("features",))
            announce(verdict, lines[0], [*lines[1:], *advised])
        for title, name in (("Reproducer", SCRIPT), ("Unverified", CANDIDATE), ("Issue", ISSUE)):
            if summary.shrink and (folder / name).is_file():
                click.echo(f"{title}: {(folder / name).resolve()}")
    _write_junit(summary, verdict, lines, hosts_of(info))
    leave(folder, FailureError.exit_code if unusable else STATUS[verdict])


def _list_features(summary: "Summary", in_full: bool) -> None:
    """Beside a soak's verdict, only a feature that went wrong gets a row and its request."""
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
    for row in (row for row in listed if row.status in wrong and row.route):
        pasted = (
            row.command if len(row.command) <= COMMAND_CHARS else "Its request is in the report."
        )
        click.echo(f"\n# {row.name}\n{pasted}")


def conclude_experiment(folder: Path, result: "ExperimentSummary", advice: str = "") -> NoReturn:
    from repro.experiments.verdicts.page import hosts_in, public_experiment

    result, _ = public_experiment(result, None)
    found = [correlation.sentence for correlation in result.correlations]
    cautions = [f"Caution: {line}" for line in result.cautions]
    lines = [*filter(None, [*result.details, *found, *cautions, advice])]
    with contextlib.suppress(OSError):
        _tabulate(result)
        announce(result.verdict, result.sentence, lines)
    _write_junit(result, result.verdict, [result.sentence, *lines], hosts_in(folder, result))
    leave(folder, STATUS[result.verdict])


def _tabulate(result: "ExperimentSummary") -> None:
    from repro.analysis.results import RULES, MetricComparison, describe_scope, format_metric

    names = [arm.name for arm in result.arms]

    def row(metric: MetricComparison) -> tuple[str, ...]:
        rule, cells = RULES[metric.name], dict.fromkeys(names, "")
        for spread in metric.arms:
            middle, low, high = (
                format_metric(metric.name, value)
                for value in (spread.middle, min(spread.values), max(spread.values))
            )
            cells[spread.arm] = middle if low == high else f"{middle} ({low} to {high})"
        title = rule.label if rule.unit == "%" else f"{rule.label}, {rule.unit}"
        return (
            describe_scope(metric.scope),
            title,
            *cells.values(),
            "differs" if metric.differs else "",
        )

    shown = [metric for metric in result.metrics if len(metric.arms) > 1 or not result.target]
    if shown and (not result.target or any(metric.scope.isdecimal() for metric in shown)):
        table([("", "Median and range", *names, ""), *map(row, shown)])


def _details(summary: "Summary") -> Iterator[str]:
    from repro.analysis.wording import accuracy, ruled_out

    if summary.needs:
        yield from summary.needs.lines
    if summary.shrink and summary.shrink.sentence:
        yield summary.shrink.sentence
    for fault in summary.faults[:SHOWN_FAULTS]:
        times = f" ({fault.count:,} times)" if fault.count > 1 else ""
        yield f"{fault.kind}{times}: {fault.summary}"
        if fault.impact.words:
            yield fault.impact.words
        yield f"Signature: {fault.signature}"
        found = (c for c in summary.correlations if c.fault == fault.signature)
        yield from (c.sentence for c in found if c.named or not (summary.shrink or summary.replay))
    if summary.baseline:
        yield from summary.baseline.details
    for fault in summary.ignored[:SHOWN_FAULTS]:
        yield f"Ignored: {fault.signature} ({fault.count:,} in all)."
    if scored := accuracy(summary.exposure):
        yield scored
    if bound := ruled_out(summary.exposure):
        yield bound
    if refused := summary.exposure.refused:
        yield f"The server refused {refused:,} of {summary.requests:,} requests."
    if all(fault.kind == "conformance" for fault in summary.faults):
        passed = [check.name for check in summary.checks if check.verdict == "pass"]
        yield f"Checks passed: {', '.join(passed) or 'none'}."
        unknown: dict[str, list[str]] = {}
        for check in summary.checks:
            if check.verdict == "unknown":
                unknown.setdefault(check.reason, []).append(check.name)
        for feature, reason in summary.not_working.items():
            yield f"Did not work: {feature}, as {reason}."
        for reason, names in unknown.items():
            yield f"Not checked: {', '.join(names)}, as {reason}."
    if kls := [
        f"{c.name.partition('/')[2]} {c.figures['kl']:.2g}"
        for c in summary.checks
        if "kl" in c.figures
    ]:
        yield f"Mean KL between two runs of a prompt: {', '.join(kls)}."
    for note in summary.notes[:SHOWN_FAULTS]:
        yield f"Noted: {note.meaning or note.text}"
