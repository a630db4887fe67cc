"""Runs a command's work: prints its progress, handles signals, and explains its failures."""

import contextlib
import shlex
import signal
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from repro.cli.printing import one_line
from repro.cli.verdicts import FailureError, conclude_experiment, failing_clearly

if TYPE_CHECKING:
    from repro.analysis.summary import Summary
    from repro.core.options import Options
    from repro.core.record import Record
    from repro.experiments.driver import Driver, ExecutionOptions
    from repro.experiments.pool import Say
    from repro.experiments.verdicts.result import ExperimentSummary
    from repro.runner.run import Run

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def progress_printer() -> "Say":
    began = time.monotonic()

    def say(text: str) -> None:
        with contextlib.suppress(OSError):  # A closed pipe must not end the work.
            click.echo(f"[{time.monotonic() - began:6.1f}s] {one_line(text)}")

    return say


def on_signals(act: Callable[[], object]) -> None:
    for number in SIGNALS:
        if number != signal.SIGHUP or not _UNDER_NOHUP:
            signal.signal(number, lambda *_: act())


def interrupt_on_signals() -> None:
    """Makes the first signal raise KeyboardInterrupt. Later ones must not cut the cleanup short."""

    def interrupt() -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    on_signals(interrupt)


def split(given: dict[str, Any]) -> "tuple[Options, ExecutionOptions]":
    """Separates a command's parameters into those of one boot and those of the experiment."""
    from repro.core.options import Options
    from repro.experiments.driver import ExecutionOptions

    execution = ExecutionOptions(
        *(given.pop(name, None) for name in ("max_time", "ray", "gpus_per_boot"))
    )
    return Options(**{name: value for name, value in given.items() if value is not None}), execution


@contextlib.contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """Turns an unexpected exception into exit status 2, and says how to resume."""
    try:
        with failing_clearly():
            yield
    except click.ClickException:
        raise
    except Exception as error:
        traceback.print_exc()  # Python would exit 1, which here means a fault.
        raise FailureError(f"repro itself failed. The same command resumes {folder}.") from error


def _load(folder: Path) -> "tuple[Record, Summary]":
    from repro.reporting import load  # A run with no --baseline need not wait for this import.

    return load(folder)


def record_run(
    command: str, work: "Callable[[Run], Coroutine[Any, Any, None]]", options: "Options"
) -> Path:
    """Records one run while showing its live view, and returns its folder."""
    from repro.cli.view import View
    from repro.core.record import RecordError
    from repro.experiments.verdicts import baseline
    from repro.runner.run import CutShortError, Run

    view = View()
    with failing_clearly():
        options.validate()
        earlier = baseline.collect([Path(folder) for folder in options.baseline], _load)
        run = Run(command, options, view.feed)
        if earlier:
            baseline.keep(earlier, run.folder)
        try:
            with view.showing(run):
                run.execute(work)
        except CutShortError:
            from repro.reporting import build

            with contextlib.suppress(RecordError, OSError):
                click.echo(one_line(build(run.folder).sentence))
            raise
    return run.folder


def experimenting(
    command: str,
    options: "Options",
    own: dict[str, Any],
    execution: "ExecutionOptions",
    work: "Callable[[Driver], None]",
    say: "Say",
) -> "tuple[Path, ExperimentSummary, bool]":
    """Runs an experiment. Returns its folder, its summary, and whether it was not interrupted."""
    from repro.experiments.driver import opened, running
    from repro.experiments.verdicts.page import publish

    whole = True
    with failing_clearly(), opened(command, options, own) as experiment:
        try:
            with (
                resumable(experiment.folder),
                running(experiment, options, execution, say) as driver,
            ):
                # This must follow Ray's start, which sets handlers of its own.
                interrupt_on_signals()
                work(driver)
        except KeyboardInterrupt:
            say("Interrupted.")
            whole = False
        result = experiment.conclude()
        publish(experiment.folder, result, experiment.journal)
    return experiment.folder, result, whole


def run_experiment(
    command: str,
    options: "Options",
    own: dict[str, Any],
    execution: "ExecutionOptions",
    work: "Callable[[Driver], None]",
) -> NoReturn:
    """Runs an experiment, prints its verdict, and exits."""
    from repro.experiments.verdicts.page import boots_of, shrink_command
    from repro.experiments.verdicts.result import HOW_TO_RESUME

    folder, result, _ = experimenting(command, options, own, execution, work, progress_printer())
    again, advice = f"--out {shlex.quote(str(folder))}", ""
    if result.boots_needed:
        advice = f"To extend it, repeat the command with {again} --max-boots {result.boots_needed}."
    elif result.sentence.endswith(HOW_TO_RESUME):
        advice = f"To go on, repeat the command with {again}."
    elif command == "ab" and (shrink := shrink_command(folder, boots_of(folder, result))):
        advice = f"Next: For a small script and a bug report: `{shrink}`."
    conclude_experiment(folder, result, advice)
