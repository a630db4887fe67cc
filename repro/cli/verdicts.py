"""Ends a command: prints its verdict, writes the JUnit file, and sets the exit status."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from repro.cli.printing import one_line

if TYPE_CHECKING:
    from repro.analysis.summary import Summary
    from repro.experiments.verdicts.result import ExperimentSummary

STATUS = {"clean": 0, "fault": 1, "inconclusive": 3}
COLOURS = {"clean": "green", "fault": "red", "inconclusive": "yellow"}
SHOWN_FAULTS = 5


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
    from repro.cli import tables
    from repro.core.record import Record
    from repro.experiments.verdicts.baseline import EARLIER, LATEST
    from repro.reporting import SHRINK_FILES, build
    from repro.shrink.state import CANDIDATE, ISSUE, SCRIPT

    with failing_clearly():
        summary, info = build(folder), Record(folder).info
    unusable = not (summary.ready or summary.faults or summary.cut_off)
    verdict = verdict or summary.verdict
    lines = [*filter(None, [summary.workaround]), summary.sentence, *_details(summary)]
    steps = advice.what_next(summary, info, SHRINK_FILES, folder)
    advised = [f"Next: {step}" for step in steps] if summary.faults or summary.replay else []
    with contextlib.suppress(OSError):  # The terminal may be gone; the status still counts.
        if unusable:
            click.echo(f"Error: {one_line(summary.sentence.partition(': ')[2])}", err=True)
            for note in summary.notes:
                click.echo(f"  {one_line(note.text)}", err=True)
        else:
            tables.features(summary, in_full=info.options.workload == ("features",))
            if not summary.shrink:
                tables.latency(summary)
            if summary.baseline:
                tables.metrics(summary.baseline.metrics, [EARLIER, LATEST])
            click.echo(f"\n{one_line(summary.server)}", nl=False)
            announce(verdict, lines[0], [*lines[1:], *advised])
        for title, name in (("Reproducer", SCRIPT), ("Unverified", CANDIDATE), ("Issue", ISSUE)):
            if summary.shrink and (folder / name).is_file():
                click.echo(f"{title}: {(folder / name).resolve()}")
    _write_junit(summary, verdict, lines, hosts_of(info))
    leave(folder, FailureError.exit_code if unusable else STATUS[verdict])


def conclude_experiment(folder: Path, result: "ExperimentSummary", advice: str = "") -> NoReturn:
    from repro.cli import tables
    from repro.experiments.verdicts.page import boots_of, hosts_in, public_experiment

    result, _ = public_experiment(result, None)
    found = [correlation.sentence for correlation in result.correlations]
    cautions = [f"Caution: {line}" for line in result.cautions]
    lines = [*filter(None, [*result.details, *found, *cautions, advice])]
    with contextlib.suppress(OSError):
        tables.metrics(result.metrics, [arm.name for arm in result.arms])
        announce(result.verdict, result.sentence, lines)
    hosts = hosts_in(boots_of(folder, result))
    _write_junit(result, result.verdict, [result.sentence, *lines], hosts)
    leave(folder, STATUS[result.verdict])


def _details(summary: "Summary") -> Iterator[str]:
    from repro.analysis.checks.registry import STANDING
    from repro.analysis.wording import accuracy, failing_request, ruled_out

    is_otherwise_clean = all(fault.kind in STANDING for fault in summary.faults)
    reach = [f"Not reached: {'; '.join(summary.not_reached)}."] * bool(summary.not_reached)
    if not summary.faults:
        yield from reach
    if summary.needs:
        yield from summary.needs.lines
    if summary.shrink and summary.shrink.sentence:
        yield summary.shrink.sentence
    for fault in summary.faults[:SHOWN_FAULTS]:
        times = f" ({fault.count:,} times)" if fault.count > 1 else ""
        yield f"{fault.kind}{times}: {fault.summary}"
        yield from filter(None, [failing_request(fault)])
        if fault.impact.words:
            yield fault.impact.words
        yield f"Signature: {fault.signature}"
        found = (c for c in summary.correlations if c.fault == fault.signature)
        yield from (c.sentence for c in found if c.named or not (summary.shrink or summary.replay))
    if rest := summary.faults[SHOWN_FAULTS:]:
        yield f"The report also has: {'; '.join(fault.signature for fault in rest)}."
    if any(fault.kind == "conformance" for fault in summary.faults):
        yield "`conformance` is the mildest kind of fault. `--ignore conformance` sets it aside."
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
    yield from (
        f"Met: {c.reason}."
        for c in summary.checks
        if c.name.startswith("slo/") and c.verdict == "pass"
    )
    if summary.faults:
        yield from reach
    if not is_otherwise_clean:
        if names := [check.name for check in summary.checks if check.verdict == "unknown"]:
            yield f"Not checked: {', '.join(names)}. The report says why."
    else:
        passed = [check.name for check in summary.checks if check.verdict == "pass"]
        yield f"Checks passed: {', '.join(passed) or 'none'}."
        unknown: dict[str, list[str]] = {}
        for check in summary.checks:
            if check.verdict == "unknown":
                unknown.setdefault(check.reason, []).append(check.name)
        for reason, names in unknown.items():
            yield f"Not checked: {', '.join(names)}, as {reason}."
    for feature, reason in summary.not_working.items():
        yield f"Did not work: {feature}, as {reason}."
    if kls := [
        f"{c.name.partition('/')[2]} {c.figures['kl']:.2g}"
        for c in summary.checks
        if "kl" in c.figures
    ]:
        yield f"Mean KL between two runs of a prompt: {', '.join(kls)}."
    for note in summary.notes[:SHOWN_FAULTS]:
        yield f"Noted: {note.meaning or note.text}"
