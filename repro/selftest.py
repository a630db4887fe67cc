"""The scorecard of `repro selftest`: an ordinary soak of each defect and control, and its score."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from msgspec import Struct

from repro import __version__
from repro.analysis.summary import Shrunk, Summary
from repro.core.events import ServerExited
from repro.core.options import Options
from repro.core.record import FORMAT, Record, RecordError, read_versioned, write_json
from repro.experiments import folders
from repro.experiments.jobs import Job
from repro.experiments.pool import BootPool
from repro.experiments.verdicts.journal import Name
from repro.experiments.verdicts.trials import start_up
from repro.process import run_module
from repro.reporting import load
from repro.shrink.rerun import Rerun

SCORECARD = "scorecard.json"
# A defect must be found on this share of its seeds, and its reproducer must fail on this share of
# its boots. The value is a judgement, which allows a race one miss in five.
FOUND_SHARE = 0.8


@dataclass(frozen=True)
class Scenario:
    """One defect or harmless control, and how it is soaked."""

    name: str
    arguments: tuple[str, ...]  # These go to the engine. The soak is told nothing else.
    kinds: tuple[str, ...]  # The kinds of fault that count as finding it. A control has none.
    seconds: float
    seeds: int
    healthy: tuple[str, ...] = ()  # The arguments without the defect.


class Score(Struct, kw_only=True):
    """The result of one soak of a scenario."""

    case: str
    seed: int
    folder: Name
    verdict: str
    kind: str | None = None
    seconds: float | None = None  # The time from readiness to the finding.
    tokens: int | None = None
    seen_plainly: bool = False  # The exit status or an HTTP error alone would have shown it.
    shrunk: Shrunk | None = None  # Only one soak of each defect is shrunk.
    # The reproducer's exit status on the engine without the defect.
    status_when_sound: int | None = None


class Scorecard(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    settings: dict[str, object]
    trials: list[Score] = []


@contextlib.contextmanager
def open_card(folder: Path, settings: dict[str, object]) -> Iterator[Scorecard]:
    """Yields the folder's scorecard, which must have been begun with the same settings."""
    fresh = Scorecard(version=__version__, settings=json.loads(json.dumps(settings)))
    with folders.locked(folder):
        folders.begin(folder / SCORECARD, fresh)
        card = read_versioned(folder / SCORECARD, Scorecard)
        if (card.version, card.settings) != (fresh.version, fresh.settings):
            raise RecordError(
                f"{folder} was begun by version {card.version} with {card.settings}. "
                "Give the same options to resume it, or another --out."
            )
        yield card


def run_missing(
    card: Scorecard, cases: list[Scenario], folder: Path, flags: tuple[str, ...], pool: BootPool
) -> Iterator[Score]:
    """Runs the missing soaks seed by seed, so that an interrupted card covers every scenario."""
    done = {(trial.case, trial.seed) for trial in card.trials}
    missing = {
        f"{case.name}-{seed}": (case, seed)
        for seed in range(max(case.seeds for case in cases))
        for case in cases
        if seed < case.seeds and (case.name, seed) not in done
    }
    jobs: list[Job] = []
    for name, (case, seed) in missing.items():
        engine = ("--seed", str(seed), *case.arguments, *flags)
        jobs.append(
            Job(name, Options(seed=seed, duration=case.seconds, flags=engine), node_group=len(jobs))
        )
    for ended in pool.run(jobs):
        assert ended.folder
        card.trials.append(_score(*missing[ended.job.name], ended.folder))
        write_json(folder / SCORECARD, card)
        yield card.trials[-1]


def shrink_missing(
    card: Scorecard, cases: list[Scenario], folder: Path, flags: tuple[str, ...]
) -> Iterator[Score]:
    """An ordinary `repro shrink` of the first run that found each defect."""
    for row in rows(card, cases):
        if row.case.kinds and row.right and not row.shrunk:
            trial, run = row.right[0], folder / row.right[0].folder
            _shrink(run)
            record, summary = load(run)
            if summary.shrink and summary.shrink.verified:
                options = Options(flags=("--seed", str(trial.seed), *row.case.healthy, *flags))
                trial.status_when_sound = _status_of_reproducer(record, summary, options)
            trial.shrunk = summary.shrink
            write_json(folder / SCORECARD, card)
            yield trial


def _shrink(run: Path) -> None:
    status, said = run_module(["repro", "shrink", str(run.absolute())])
    if status not in (1, 3):
        raise RecordError(f"{run} could not be shrunk. {said[-2000:]}")


def _status_of_reproducer(record: Record, summary: Summary, options: Options) -> int | None:
    return Rerun(record, summary.followed).until_it_fails(options, 1)[0].status


def _score(case: Scenario, seed: int, out: Path) -> Score:
    record, summary = load(out)
    if not (summary.ready or summary.faults):
        last = "".join(f"\n  {note.text}" for note in summary.notes)
        raise RecordError(
            f"{case.name} could not be run. {summary.sentence.partition(': ')[2]}{last}"
        )
    trial = Score(case=case.name, seed=seed, folder=out.name, verdict=summary.verdict)
    failed = {"error", "broken", "unreachable"} & summary.exposure.outcomes.keys()
    trial.seen_plainly = bool(failed) or any(
        isinstance(event, ServerExited) for event in record.events()
    )
    if summary.faults:
        fault = summary.faults[0]
        trial.kind, trial.tokens = fault.kind, fault.location.tokens_when_found
        trial.seconds = round(fault.found_seconds - start_up(record), 1)
    return trial


def is_right(case: Scenario, trial: Score) -> bool:
    if not case.kinds:
        return trial.verdict == "clean"
    return trial.kind in case.kinds and (trial.seconds or 0) <= case.seconds


@dataclass(frozen=True)
class Row:
    case: Scenario
    trials: list[Score]

    @property
    def right(self) -> list[Score]:
        return [trial for trial in self.trials if is_right(self.case, trial)]

    @property
    def shrunk(self) -> Score | None:
        return next((trial for trial in self.trials if trial.shrunk), None)

    @property
    def passes(self) -> bool:
        share = FOUND_SHARE if self.case.kinds else 1
        return len(self.right) >= share * len(self.trials) > 0

    @property
    def reproduces(self) -> bool:
        trial = self.shrunk
        if not (trial and trial.shrunk and trial.status_when_sound == 0):
            return False
        return trial.shrunk.faulted >= FOUND_SHARE * trial.shrunk.boots

    def usual(self, figure: Callable[[Score], float | None]) -> float | None:
        figures = [value for value in map(figure, self.right) if value is not None]
        return median(figures) if figures else None


def rows(card: Scorecard, cases: list[Scenario]) -> list[Row]:
    return [
        Row(case, [t for t in card.trials if t.case == case.name and t.seed < case.seeds])
        for case in cases
    ]
