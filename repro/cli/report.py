"""`repro report`, and how every run ends: the verdict on the terminal and in the exit status."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from collections.abc import Iterator

    from analysis.summary import Summary

STATUS = {"clean": 0, "fault": 1, "inconclusive": 3}
COLOURS = {"clean": "green", "fault": "red", "inconclusive": "yellow"}
SHOWN_FAULTS = 5


class FailureError(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
def report(run: Path) -> None:
    """Judge a run folder again, and rebuild its summary and report."""
    conclude(run if run.is_dir() else run.parent)


def conclude(folder: Path) -> NoReturn:
    from analysis.record import REPORT, RecordError
    from analysis.report import build
    from analysis.wording import printable

    try:
        summary = build(folder)
    except RecordError as error:
        raise FailureError(printable(str(error))) from error
    unusable = not summary.ready and not summary.faults
    with contextlib.suppress(OSError):  # The terminal may be gone; the status still counts.
        if unusable:
            click.echo(f"Error: {printable(summary.sentence.partition(': ')[2])}", err=True)
            for note in summary.notes:
                click.echo(f"  {printable(note.text)}", err=True)
        else:
            click.secho(f"\n{printable(summary.sentence)}", fg=COLOURS[summary.verdict], bold=True)
            for line in _details(summary):
                click.echo(f"  {' '.join(printable(line).split())}")
        click.echo(f"Report: {(folder / REPORT).resolve()}")
    sys.exit(FailureError.exit_code if unusable else STATUS[summary.verdict])


def _details(summary: "Summary") -> "Iterator[str]":
    from analysis.wording import accuracy, ruled_out

    for fault in summary.faults[:SHOWN_FAULTS]:
        times = f" ({fault.count:,} times)" if fault.count > 1 else ""
        yield f"{fault.kind}{times}: {fault.summary}"
        if fault.aftermath.words:
            yield fault.aftermath.words
        yield f"Signature: {fault.signature}"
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
