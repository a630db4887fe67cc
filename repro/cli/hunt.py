"""`repro hunt`, and what `replay` and `report` do with a hunt's folder."""

import contextlib
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from repro.cli import options as shared
from repro.cli.options import GroupedCommand
from repro.cli.printing import one_line, table
from repro.cli.run_command import (
    on_signals,
    progress_printer,
    resumable,
    split,
)
from repro.cli.verdicts import STATUS, announce, failing_clearly, leave

if TYPE_CHECKING:
    from repro.core.options import Options
    from repro.experiments.driver import ExecutionOptions
    from repro.hunt.summary import HuntSummary
    from repro.hunt.workers import Workers

SYMPTOM_CHARS, LIVE_ROWS = 90, 12


@click.command(cls=GroupedCommand, params=shared.for_hunt())
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def hunt(
    vary: tuple[str, ...], corpus: tuple[Path, ...], workers: int | None, **given: Any
) -> None:
    """Search a server for distinct bugs, and write a reproducer and an issue for each.

    It mutates traffic, varies the server's flags, and confirms each fault on fresh boots. Given
    again with the same --out, it resumes.
    """
    from repro.hunt.coordinator import Coordinator
    from repro.hunt.folder import opened
    from repro.hunt.summary import publish

    (options, execution), say = split(given), progress_printer()
    if execution.ray and (workers or options.attached):
        raise click.UsageError("--ray starts a server on each worker. Drop --workers and --url.")
    if (workers or 1) > 1 and options.url:
        raise click.UsageError("--workers needs a server for each. Use {port} in place of --url.")
    if execution.gpus_per_boot is not None and not execution.ray:
        raise click.UsageError("--gpus-per-boot needs --ray.")
    with (
        failing_clearly(),
        opened(options, vary, corpus) as opening,
        resumable(folder := opening.folder),
        _live_view() as show,
    ):
        say(f"Hunting. The report is kept current in {folder / 'report.html'}.")
        pool = _workers(options, execution, workers)
        coordinator = Coordinator(
            opening, pool, say, lambda: show(publish(folder, opening.journal, opening.corpus))
        )
        try:
            on_signals(coordinator.interrupt)  # Ray's start has set handlers of its own.
            coordinator.run()
        finally:
            coordinator.close()
    conclude_hunt(folder)


def _workers(options: "Options", execution: "ExecutionOptions", count: int | None) -> "Workers":
    from repro.hunt.workers import LocalWorkers, RayWorkers

    if execution.ray:
        return RayWorkers(execution.ray, execution.gpus_per_boot, one_a_node=bool(options.url))
    return LocalWorkers(count or 1)


def _rows(summary: "HuntSummary") -> list[tuple[str, ...]]:
    found = [(each, each.flags) for each in summary.findings]
    found += [
        (each, "Not tried yet." if each.waiting else "Unconfirmed.") for each in summary.unconfirmed
    ]
    return [
        (each.name, textwrap.shorten(one_line(each.summary), SYMPTOM_CHARS), state)
        for each, state in found
    ]


def _coverage(summary: "HuntSummary") -> str:
    from repro.hunt.summary import SIGNAL_WORDS

    counts = (
        f"{count:,} {SIGNAL_WORDS[kind]}" for kind, count in summary.coverage.items() if count
    )
    return f"Covered: {', '.join(counts) or 'nothing yet'}."


@contextlib.contextmanager
def _live_view() -> "Iterator[Callable[[HuntSummary], None]]":
    """On a terminal, the findings so far stay below the lines of progress."""
    if not sys.stdout.isatty():
        yield lambda _: None
        return
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    def show(summary: "HuntSummary") -> None:
        rows = (f"  {name}: {symptom}" for name, symptom, _ in _rows(summary)[:LIVE_ROWS])
        lines = (Text(one_line(row), no_wrap=True, overflow="ellipsis") for row in rows)
        heading = Text(f"\n{summary.sentence}", style="bold")
        live.update(Group(heading, *lines, Text(_coverage(summary))), refresh=True)

    with Live(auto_refresh=False, transient=True) as live:
        yield show


def conclude_hunt(folder: Path) -> NoReturn:
    from repro.hunt import corpus, journal
    from repro.hunt.summary import publish

    with failing_clearly():
        summary = publish(folder, journal.read(folder), corpus.read(folder))
    details = [_coverage(summary)]
    details += (f"The server did not start with `{arm}`." for arm in summary.dropped)
    if summary.not_checked:
        details.append(f"Never checked: {', '.join(summary.not_checked)}.")
    if any(each.waiting for each in summary.unconfirmed):
        again = f"--out {shlex.quote(str(folder))}"
        details.append(f"To try the rest, repeat the command with {again} and a longer --duration.")
    if summary.findings:
        details.append(f"Each bug's reproducer.py and issue.md are under {folder / 'findings'}.")
    with contextlib.suppress(OSError):  # The terminal may be gone; the status still counts.
        if rows := _rows(summary):
            table([("Finding", "Symptom", ""), *rows])
        announce(summary.verdict, summary.sentence, details)
    leave(folder, STATUS[summary.verdict])


def replay_hunt(
    folder: Path, vary: tuple[str, ...], boots: int | None, given: dict[str, Any]
) -> NoReturn:
    """Says of each of a hunt's findings whether another server still has it."""
    from repro.cli import recorded
    from repro.core.record import SUMMARY, RecordError, write_json
    from repro.experiments import folders
    from repro.hunt import journal as journals
    from repro.hunt import recheck
    from repro.runner.run import new_folder
    from repro.shrink.target import StoppedError

    say, found = progress_printer(), list[recheck.Recheck]()
    with failing_clearly():
        journal = journals.read(folder)
        if not (chosen := recorded.findings_of(journal, given.pop("fault"))):
            raise RecordError(f"{folder} has no confirmed finding to try again.")
        options = recorded.options_for_hunt(journal, given)
        out = Path(options.out) if options.out else new_folder("replay")
        with folders.locked(out), contextlib.suppress(StoppedError):
            folders.require_only(out, [])
            rechecker = recheck.Rechecker(
                folder, journal, options, vary, boots, lambda rerun: on_signals(rerun.interrupt)
            )
            for each in map(rechecker.with_duplicates, chosen):
                found.append(each)
                say(f"{each.name}: {each.state}.")
        found += (
            recheck.Recheck(each.name, each.fault.signature, "unknown", "It was not reached.")
            for each in chosen[len(found) :]
        )
        write_json(out / SUMMARY, summary := recheck.summarise(found))
    rows = [(each.name, each.state, textwrap.shorten(each.detail, SYMPTOM_CHARS)) for each in found]
    table([("Finding", "State", ""), *rows])
    announce(summary.verdict, summary.sentence, [f"Summary: {(out / SUMMARY).resolve()}"])
    sys.exit(STATUS[summary.verdict])
