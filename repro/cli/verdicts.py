"""How every command ends: the verdict on the terminal and in the exit status."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from analysis.experiment.result import Combined
    from analysis.summary import Summary

STATUS = {"clean": 0, "fault": 1, "inconclusive": 3}
COLOURS = {"clean": "green", "fault": "red", "inconclusive": "yellow"}
SHOWN_FAULTS = 5


class FailureError(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def failing_clearly() -> Iterator[None]:
    from analysis.record import RecordError
    from analysis.wording import printable
    from repro.harness.options import SetupError

    try:
        yield
    except (SetupError, RecordError) as error:
        raise FailureError(printable(str(error))) from error


def one_line(text: str) -> str:
    from analysis.wording import printable

    return " ".join(printable(text).split())


def table(lines: list[tuple[str, ...]]) -> None:
    """In Markdown, padded to read as well on a terminal."""
    lines = [tuple(map(one_line, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo()
    for line in (lines[0], tuple("-" * width for width in widths), *lines[1:]):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        click.echo(f"| {' | '.join(cells)} |")


def _announce(verdict: str, sentence: str, details: Iterable[str]) -> None:
    click.secho(f"\n{one_line(sentence)}", fg=COLOURS[verdict], bold=True)
    for line in details:
        click.echo(f"  {one_line(line)}")


def _leave(folder: Path, status: int) -> NoReturn:
    from analysis.record import REPORT

    with contextlib.suppress(OSError):
        click.echo(f"Report: {(folder / REPORT).resolve()}")
    sys.exit(status)


def conclude(folder: Path) -> NoReturn:
    from analysis.report import build

    with failing_clearly():
        summary = build(folder)
    unusable = not summary.ready and not summary.faults
    with contextlib.suppress(OSError):  # The terminal may be gone; the status still counts.
        if unusable:
            click.echo(f"Error: {one_line(summary.sentence.partition(': ')[2])}", err=True)
            for note in summary.notes:
                click.echo(f"  {one_line(note.text)}", err=True)
        else:
            _announce(summary.verdict, summary.sentence, _details(summary))
    _leave(folder, FailureError.exit_code if unusable else STATUS[summary.verdict])


def conclude_combined(folder: Path, result: "Combined", advice: str = "") -> NoReturn:
    with contextlib.suppress(OSError):
        _tabulate(result)
        found = [correlation.sentence for correlation in result.correlations]
        cautions = [f"Caution: {line}" for line in result.cautions]
        lines = filter(None, [*result.details, *found, *cautions, advice])
        _announce(result.verdict, result.sentence, lines)
    _leave(folder, STATUS[result.verdict])


def _tabulate(result: "Combined") -> None:
    from analysis.experiment import figure_words
    from analysis.experiment.metrics import RULES, Metric

    names = [arm.name for arm in result.arms]

    def row(metric: Metric) -> tuple[str, ...]:
        rule, cells = RULES[metric.name], dict.fromkeys(names, "")
        for spread in metric.arms:
            middle, low, high = (
                figure_words.value(metric.name, value)
                for value in (spread.middle, min(spread.values), max(spread.values))
            )
            cells[spread.arm] = middle + f" ({low} to {high})" * (low != high)
        title = rule.label + f", {rule.unit}" * (rule.unit != "%")
        return figure_words.scope(metric.scope), title, *cells.values(), "differs" * metric.differs

    shown = [metric for metric in result.metrics if len(metric.arms) > 1 or not result.target]
    if shown and (not result.target or any(metric.scope.isdecimal() for metric in shown)):
        table([("", "Median and range", *names, ""), *map(row, shown)])


def _details(summary: "Summary") -> Iterator[str]:
    from analysis.wording import accuracy, ruled_out

    for fault in summary.faults[:SHOWN_FAULTS]:
        times = f" ({fault.count:,} times)" if fault.count > 1 else ""
        yield f"{fault.kind}{times}: {fault.summary}"
        if fault.aftermath.words:
            yield fault.aftermath.words
        yield f"Signature: {fault.signature}"
        yield from (c.sentence for c in summary.correlations if c.fault == fault.signature)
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
    if not summary.faults:
        passed = [check.name for check in summary.checks if check.verdict == "pass"]
        yield f"Checks passed: {', '.join(passed) or 'none'}."
        unknown: dict[str, list[str]] = {}
        for check in summary.checks:
            if check.verdict == "unknown":
                unknown.setdefault(check.reason, []).append(check.name)
        for reason, names in unknown.items():
            yield f"Not checked: {', '.join(names)}, as {reason}."
    if kls := [
        f"{c.name.partition('/')[2]} {c.figures['kl']:.2g}"
        for c in summary.checks
        if "kl" in c.figures
    ]:
        yield f"Mean KL from the reference: {', '.join(kls)}."
    for note in summary.notes[:SHOWN_FAULTS]:
        yield f"Noted: {note.meaning or note.text}"
