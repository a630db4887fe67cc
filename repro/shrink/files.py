"""Writes a shrink's files into the run folder, and moves aside any that the user has edited."""

import contextlib
import shutil
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from repro import __version__
from repro.analysis.faults.incidents import matches
from repro.analysis.faults.listing import Fault
from repro.analysis.summary import Summary
from repro.core.record import (
    EVENTS,
    REQUESTS,
    RUN,
    SAMPLES,
    SERVER_LOG,
    Record,
    RecordError,
    write_json,
    write_whole,
)
from repro.experiments.folders import explaining_os_errors
from repro.experiments.verdicts.experiment import required_features_in
from repro.shrink import flakiness, issue, script
from repro.shrink.goal import ShrinkGoal
from repro.shrink.state import (
    CANDIDATE,
    ISSUE,
    SCRIPT,
    SHRINK,
    Shrink,
    digest_of_file,
    file_digest,
    read,
)


def state_for(folder: Path, fault: Fault) -> Shrink:
    """Returns the state to resume from. What was found for another fault is moved aside."""
    state = read(folder)
    if state and state.signature != fault.signature:
        for name in (SCRIPT, CANDIDATE, ISSUE, SHRINK):
            _move_aside(folder / name)
    elif state:
        return state
    return Shrink(version=__version__, signature=fault.signature)


def keep(folder: Path, name: str, text: str, state: Shrink) -> None:
    data = text.encode(errors="replace")
    if digest_of_file(folder / name) not in (state.written.get(name), file_digest(data)):
        _move_aside(folder / name)  # It was edited, or is not ours.
    write_whole(folder / name, data)
    state.written[name] = file_digest(data)
    write_json(folder / SHRINK, state)


def keep_candidate(folder: Path, state: Shrink, goal: ShrinkGoal) -> None:
    """Writes the best case so far as a script, for as long as it is not verified."""
    best = state.best
    if best and not (state.reproducer and state.reproducer.trace == best.trace):
        keep(
            folder,
            CANDIDATE,
            script.render(best.trace, goal, flakiness.rounds_to_ship(best)),
            state,
        )
    elif digest_of_file(folder / CANDIDATE) == state.written.pop(CANDIDATE, ""):
        with contextlib.suppress(OSError):
            (folder / CANDIDATE).unlink()


def copy_run(record: Record, fault: Fault, folder: Path) -> None:
    """Makes a run folder of its own for one of a record's faults, since a folder holds one shrink.

    The large files never change, so the copies share them on the disk.
    """
    ignore = tuple(
        each for each in record.info.options.ignore if not matches(fault.signature, [each])
    )
    with explaining_os_errors():
        folder.mkdir(parents=True, exist_ok=True)
        for name in (REQUESTS, EVENTS, SAMPLES, SERVER_LOG):
            source, copy = record.folder / name, folder / name
            if source.is_file() and not copy.exists():
                try:
                    copy.hardlink_to(source)
                except OSError:  # Some file systems have no links.
                    shutil.copyfile(source, copy)
    options = replace(record.info.options, ignore=ignore)
    # The run went on past what it ignored, so faults that are close in time must stay apart.
    options.keep_going |= ignore != record.info.options.ignore
    write_json(folder / RUN, replace(record.info, options=options))


def write_issue(record: Record, summary: Summary, fault: Fault) -> None:
    """`summary` may be older than the boots of `explain`: a long record is slow to read again."""
    state = state_for(record.folder, fault)
    needs = required_features_in(record.folder) or state.flags
    summary = replace(summary, needs=needs, workaround=needs.workaround if needs else None)
    text = issue.render(record, summary, fault, state)
    keep(record.folder, ISSUE, text, state)


def script_for_report(folder: Path, shrink: Shrink) -> str | None:
    """The verified reproducer's source, unless it may quote the user's own traffic."""
    found = shrink.reproducer
    return found.source if found and not issue.holds_own_text(shrink) else None


def _move_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    try:
        if path.exists():
            path.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise RecordError(f"Cannot move {path} aside: {error.strerror}.") from error
