"""`repro replay`, `repro shrink` and `repro explain`: from a fault to a bug report."""

import contextlib
import random
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from repro.cli import options as shared
from repro.cli.hunt import replay_hunt
from repro.cli.options import GroupedCommand
from repro.cli.run_command import (
    experimenting,
    on_signals,
    progress_printer,
    record_run,
    resumable,
    run_experiment,
    split,
)
from repro.cli.verdicts import conclude, failing_clearly

if TYPE_CHECKING:
    from repro.analysis.faults.listing import Fault
    from repro.analysis.summary import Summary
    from repro.core.options import Options
    from repro.core.record import Record
    from repro.experiments.pool import Say
    from repro.shrink.shrinker import Shrinker

RUN = click.Path(exists=True, path_type=Path)
BOOTS = 5
SOAK_SHARE, FLAGS_SHARE = 1 / 3, 2 / 3  # These are shares of the time that is left of --max-time.


@click.command(cls=GroupedCommand, params=shared.from_a_record([*shared.REPLAY, shared.VARY]))
@click.argument("run", type=RUN)
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def replay(
    run: Path, boots: int | None, max_time: float | None, vary: tuple[str, ...], **given: Any
) -> None:
    """Send a recorded run or a ticket's request again, and say whether its fault comes back.

    RUN is a run folder, or a file with a curl command, a request body, a list of messages or a HAR.
    Of a hunt's folder, each finding's reproducer is run, to see whether it is fixed.
    The embedded engine is started as it was recorded. Any other server needs --launch or --url.
    """
    from msgspec.structs import replace

    from repro.cli import recorded
    from repro.experiments.driver import ExecutionOptions, run_replays
    from repro.hunt.journal import is_hunt
    from repro.runner.soak import soak

    if is_hunt(run):
        if max_time or given["rounds"] or click.get_current_context().meta.get("junit"):
            raise click.UsageError("--max-time, --rounds and --junit do not apply to a hunt.")
        replay_hunt(run, vary, boots, given)
    if vary:
        raise click.UsageError("--vary is for a hunt's folder. Put other flags after `--`.")
    with failing_clearly():
        is_run = recorded.is_run(run)
        options = (
            recorded.replay_of_run(run, given) if is_run else recorded.replay_of_ticket(run, given)
        )
    if boots is None:
        conclude(record_run("replay", soak, replace(options, duration=max_time)))
    if options.attached:
        raise click.UsageError(
            "--boots needs a fresh boot for each replay, but a server given by --url alone is "
            "never restarted. Give --launch 'CMD {port}', or --rounds for more on this one."
        )
    run_experiment(
        "replay", options, {}, ExecutionOptions(max_time), lambda s: run_replays(s, options, boots)
    )


@click.command(cls=GroupedCommand, params=shared.from_a_record(shared.SHRINK))
@click.argument("run", type=RUN)
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def shrink(run: Path, boots: int | None, max_time: float | None, **given: Any) -> None:
    """Cut a run's fault down to a small script; write reproducer.py and issue.md into RUN.

    Of a --keep-going soak it does every fault, and the others' files go into RUN/findings. Given
    again, it resumes. Exits 1 with a verified reproducer, and 3 without one.
    """
    from repro.cli import recorded
    from repro.core.record import RecordError
    from repro.shrink.shrinker import require_survivable

    with failing_clearly():
        record, summary, fault = recorded.opened(run, patterns := given.pop("fault"))
        if fault is None:
            raise RecordError(f"{record.folder} has no fault, so there is nothing to shrink.")
        options = recorded.options_for(record, given)
        require_survivable(options, fault)
    say, everything = progress_printer(), record.info.options.keep_going and not patterns
    shrinker = _shrink(record, summary, fault, options, say, max_time, boots)
    verified = not shrinker.state.obstacle
    if everything and not shrinker.interruptions:
        verified |= _shrink_others(record, summary, fault, options, say, max_time, boots)
    conclude(record.folder, "fault" if verified else "inconclusive")


@click.command(cls=GroupedCommand, params=shared.for_explain())
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def explain(suspect: tuple[str, ...], boots: int | None, **given: Any) -> None:
    """Soak a server, find the flags that its fault needs, shrink the fault, and write one report.

    Given again with the same --out, it resumes.
    """
    from msgspec.structs import replace

    from repro.analysis.faults.listing import is_lasting
    from repro.experiments import arms

    (options, execution), say = split(given), progress_printer()
    deadline = time.monotonic() + (execution.max_time or float("inf"))

    def share(part: float) -> float | None:
        return execution.max_time and max(1, part * (deadline - time.monotonic()))

    if suspect and options.attached:
        raise click.UsageError("--suspect needs a server that we start. Use --launch.")
    with failing_clearly():
        options.validate()
        for text in suspect:
            arms.setup("given by --suspect", text, options)
        record, summary = _soaked(options, share(SOAK_SHARE), say)
    if not (fault := _followed(summary, options)):
        conclude(record.folder)
    say(f"{summary.sentence} Following `{fault.signature}`.")
    base = replace(options, seed=record.info.seed, duration=None, tokens=None, out=None)
    if options.attached:
        say("No flag can be switched off on a server that we did not start.")
    elif not _find_needs(
        record, summary, fault, base, suspect, boots or BOOTS, share(FLAGS_SHARE), say
    ):
        _conclude_with_issue(record, summary, fault)
    if options.attached and is_lasting(fault):
        say("The server does not outlive this fault, so shrinking it needs --launch.")
        _conclude_with_issue(record, summary, fault)
    _shrink(record, summary, fault, base, say, share(1), boots)
    conclude(record.folder)


def _followed(summary: "Summary", options: "Options") -> "Fault | None":
    from repro.analysis.faults.incidents import matches
    from repro.shrink import history

    wanted = [f for f in summary.faults if not options.fault or matches(f.signature, options.fault)]
    return history.chosen(wanted, ())


def _soaked(options: "Options", seconds: float | None, say: "Say") -> "tuple[Record, Summary]":
    """Returns the run in --out if it found a fault with these options, and otherwise soaks anew."""
    import msgspec
    from msgspec.structs import replace

    from repro.analysis.durations import format_duration
    from repro.core.record import RUN, Record, RecordError
    from repro.experiments import folders
    from repro.experiments.driver import FREE_ON_RESUME
    from repro.reporting import judge_again
    from repro.runner.recorder import public
    from repro.runner.soak import soak

    def binding(recorded: "Options") -> dict[str, Any]:
        given = msgspec.json.decode(msgspec.json.encode(recorded))
        return {
            name: value
            for name, value in given.items()
            if name not in (*FREE_ON_RESUME, "duration")
        }

    out = Path(options.out) if options.out else None
    with folders.locked(out) if out else contextlib.nullcontext():
        if out and (out / RUN).exists():
            info, now = Record(out).info, public(options)
            record, summary = judge_again(out)
            # If the server never started, the user may be correcting its command.
            if summary.ready or info.command != "explain":
                folders.require_same(out, "a run", binding(info.options), binding(now))
            if _followed(summary, options):
                return record, summary
            if info.command != "explain":
                raise RecordError(f"{out} holds a soak with no fault. Give another --out.")
            how = "found no fault" if summary.ready else "never began"
            say(f"The earlier soak {how}. It is now in {folders.move_run_aside(out)}.")
        seed = random.randrange(1_000_000) if options.seed is None else options.seed
        duration = min(filter(None, [options.duration, seconds]), default=None)
        if duration and options.duration and duration < options.duration:
            third = format_duration(duration)
            say(f"The soak gets a third of --max-time: {third}, not its --duration.")
        folder = record_run("explain", soak, replace(options, seed=seed, duration=duration))
    return judge_again(folder)


def _find_needs(
    record: "Record",
    summary: "Summary",
    fault: "Fault",
    base: "Options",
    typed: tuple[str, ...],
    boots: int,
    max_time: float | None,
    say: "Say",
) -> bool:
    """Runs the experiment on the server's flags. Returns False if it was interrupted."""
    from msgspec.structs import replace

    from repro.experiments import ablation
    from repro.experiments.driver import ExecutionOptions
    from repro.experiments.verdicts.replay_and_explain import FLAGS
    from repro.experiments.verdicts.trials import trial_of

    with failing_clearly():
        found = ablation.candidate_flags(base, record.info, typed)
        first = trial_of(record, summary)
    if not found:
        say("No flag of this server is known to switch off. Name some with --suspect.")
        return True
    own = {"suspects": [setup.arm.given for setup in found]}
    _, _, whole = experimenting(
        "explain",
        replace(base, out=str(record.folder / FLAGS)),
        own,
        ExecutionOptions(max_time),
        lambda driver: ablation.Ablation(driver, base, found, first).run(fault.signature, boots),
        say,
    )
    return whole


def _shrink(
    record: "Record",
    summary: "Summary",
    fault: "Fault",
    options: "Options",
    say: "Say",
    max_time: float | None,
    boots: int | None,
) -> "Shrinker":
    """Shrinks the fault and writes the issue."""
    from repro.experiments.folders import locked
    from repro.shrink.files import write_issue
    from repro.shrink.shrinker import Shrinker

    with resumable(record.folder), locked(record.folder):
        shrinker = Shrinker(record, fault, options, say)
        say(f"Shrinking `{fault.signature}`.")
        on_signals(shrinker.interrupt)
        shrinker.run(max_time, boots)
        write_issue(record, summary, fault)
    return shrinker


def _shrink_others(
    record: "Record",
    summary: "Summary",
    done: "Fault",
    options: "Options",
    say: "Say",
    max_time: float | None,
    boots: int | None,
) -> bool:
    """Shrinks each fault but `done` in a folder of its own. Returns whether any was verified."""
    from repro.analysis.privacy.recording import RedactedRecord
    from repro.core.options import SetupError
    from repro.hunt.journal import PLACES, name_for
    from repro.reporting import build
    from repro.shrink import describe
    from repro.shrink.files import copy_run
    from repro.shrink.shrinker import require_survivable

    verified = False
    for number, fault in enumerate(summary.faults, 1):
        if fault is done:
            continue
        try:
            require_survivable(options, fault)
        except SetupError as error:
            say(f"`{fault.signature}` is left out. {error}")
            continue
        folder = record.folder / PLACES["confirmed"] / name_for(number, fault.signature)
        with failing_clearly():
            copy_run(record, fault, folder)
            shrinker = _shrink(
                RedactedRecord(folder), summary, fault, options, say, max_time, boots
            )
            build(folder)
        say(f"{folder}: {describe.summary_of(shrinker.state).sentence}")
        verified |= not shrinker.state.obstacle
        if shrinker.interruptions:
            break
    return verified


def _conclude_with_issue(record: "Record", summary: "Summary", fault: "Fault") -> NoReturn:
    from repro.shrink.files import write_issue

    with failing_clearly():
        write_issue(record, summary, fault)
    conclude(record.folder)
