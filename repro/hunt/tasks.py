"""The three kinds of work in a hunt. Each is done in a folder, by a process of its own.

Usage: python -m repro.hunt.tasks FOLDER. The task comes on stdin, to keep keys out of `ps`.
"""

import contextlib
import signal
import sys
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from repro import reporting
from repro.analysis.faults.listing import Fault
from repro.analysis.privacy.recording import RedactedRecord
from repro.analysis.results import FeatureResult, RequiredFeatures
from repro.analysis.summary import Summary
from repro.core.options import Options, SetupError
from repro.core.record import Record, RecordError, write_json
from repro.experiments.worker import INTERRUPTED, REFUSED
from repro.hunt.configurations import OFF
from repro.hunt.explorer import Assignment, Explorer
from repro.runner.run import Run
from repro.runner.soak import soak
from repro.shrink import files, history, state
from repro.shrink.rerun import Rerun
from repro.shrink.shrinker import Shrinker
from repro.shrink.target import StoppedError

LEARNED = "learned.json"
BOOTS = 3  # A reproducer is verified on this many fresh boots.
# It must pass on this many boots with a flag changed, before that flag is said to matter.
CLEAN_BOOTS, CLEAN_BOOTS_IF_FLAKY = 2, 4


def clean_boots(faulted: int, boots: int) -> int:
    """For a reproducer that showed its fault on `faulted` of its `boots`."""
    return CLEAN_BOOTS if faulted == boots else CLEAN_BOOTS_IF_FLAKY


class Task(Struct, tag=True):
    options: Options

    def run(self, folder: Path) -> None:
        raise NotImplementedError


class Explore(Task):
    assignment: Assignment

    def run(self, folder: Path) -> None:
        run = Run("soak", replace(self.options, out=str(folder)), lambda _: None)
        Explorer(run, self.assignment).attach()
        run.execute(soak)
        if run.interruptions:
            raise StoppedError
        reporting.build(folder)
        write_json(folder / LEARNED, self.assignment)


class Confirm(Task):
    """Shrinks the fault, which begins and ends with showing it on a fresh boot."""

    signature: str
    max_time: float

    def run(self, folder: Path) -> None:
        record, summary, fault = _opened(folder, self.signature)
        shrinker = Shrinker(record, fault, self.options, lambda _: None)
        signal.signal(signal.SIGTERM, lambda *_: shrinker.interrupt())
        shrinker.run(self.max_time, BOOTS, may_overrun=True)
        if shrinker.interruptions:
            raise StoppedError
        files.write_issue(record, summary, fault)
        reporting.build(folder)


class Change(Struct):
    arm: str
    how: str
    options: Options


class TryFlags(Task):
    """Runs the reproducer with one arm taken away, or one feature switched off, at a time."""

    signature: str
    changes: list[Change]

    def run(self, folder: Path) -> None:
        record, summary, fault = _opened(folder, self.signature)
        saved, rerun = files.state_for(folder, fault), Rerun(record, fault)
        assert saved.reproducer
        signal.signal(signal.SIGTERM, lambda *_: rerun.interrupt())
        shown, tries = len(saved.reproducer.hits), saved.reproducer.tries
        results = [_tried(rerun, change, clean_boots(shown, tries)) for change in self.changes]
        saved.flags = RequiredFeatures(
            fault=fault.signature, boots=tries, faulted=shown, features=results, by_script=True
        )
        write_json(folder / state.SHRINK, saved)
        files.write_issue(record, summary, fault)
        reporting.build(folder)


def _tried(rerun: Rerun, change: Change, most: int) -> FeatureResult:
    result = FeatureResult(
        feature=change.arm.removeprefix(OFF), off=change.how, verdict="untried", boots=0,
        faulted=0, tokens=0,
    )  # fmt: skip
    with contextlib.suppress(SetupError):  # The server does not start so.
        attempts = rerun.until_it_fails(change.options, most)
        result.boots, result.faulted = len(attempts), int(attempts[-1].hit is not None)
        passed = all(attempt.status == 0 for attempt in attempts)
        result.verdict = "not needed" if result.faulted else "needed" if passed else "undecided"
    result.note = "the server did not start" * (result.verdict == "untried")
    return result


def _opened(folder: Path, signature: str) -> tuple[Record, Summary, Fault]:
    record = RedactedRecord(folder)
    summary = reporting.judge(record)
    fault = history.chosen([each for each in summary.faults if each.signature == signature], ())
    if fault is None:
        raise RecordError(f"The record in {folder} no longer shows `{signature}`.")
    return record, summary, fault


def main() -> int:
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Explore | Confirm | TryFlags)
    try:
        task.run(Path(sys.argv[1]))
    except StoppedError:
        return INTERRUPTED
    except (SetupError, RecordError) as error:
        print(error, file=sys.stderr)
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main())
