"""`selftest`: ordinary soaks of each defect and control, and what they add up to."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from analysis.record import FORMAT, SUMMARY, Record, RecordError
from analysis.recorder import write_json
from analysis.summary import Summary
from repro import __version__

SCORECARD = "scorecard.json"
FOUND_SHARE = 0.8  # Of a defect's seeds.


@dataclass(frozen=True)
class Case:
    name: str
    arguments: tuple[str, ...]  # For the engine. The soak is told nothing else.
    kinds: tuple[str, ...]  # That it may show as; none for a harmless control.
    seconds: float
    seeds: int


class Trial(Struct, kw_only=True):
    case: str
    seed: int
    folder: str
    verdict: str
    kind: str | None = None
    seconds: float | None = None  # From readiness to the finding.
    tokens: int | None = None
    seen_plainly: bool = False  # By the exit status or an HTTP error alone.


class Scorecard(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    settings: dict[str, object]
    trials: list[Trial] = []


def open_card(folder: Path, settings: dict[str, object]) -> Scorecard:
    """The folder's own, if it was begun with the same settings."""
    fresh = Scorecard(version=__version__, settings=json.loads(json.dumps(settings)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / SCORECARD).exists():
            if any(folder.iterdir()):
                raise RecordError(f"{folder} holds other things. Give --out a new or empty folder.")
            write_json(folder / SCORECARD, fresh)
        card = msgspec.json.decode((folder / SCORECARD).read_bytes(), type=Scorecard)
    except OSError as error:
        raise RecordError(f"Cannot use {folder}: {error.strerror}.") from error
    except msgspec.MsgspecError as error:
        raise RecordError(f"{folder / SCORECARD} is damaged: {error}.") from error
    if (card.version, card.settings) != (fresh.version, fresh.settings):
        raise RecordError(
            f"{folder} was begun by version {card.version} with {card.settings}. "
            "Give the same options to resume it, or another --out."
        )
    return card


def run_missing(
    card: Scorecard, cases: list[Case], folder: Path, flags: tuple[str, ...]
) -> Iterator[Trial]:
    """Seed by seed, so that a card which is cut short has tried every case."""
    done = {(trial.case, trial.seed) for trial in card.trials}
    for seed in range(max(case.seeds for case in cases)):
        for case in cases:
            if seed < case.seeds and (case.name, seed) not in done:
                card.trials.append(_try(case, seed, folder, flags))
                write_json(folder / SCORECARD, card)
                yield card.trials[-1]


def _try(case: Case, seed: int, folder: Path, flags: tuple[str, ...]) -> Trial:
    names = (f"{case.name}-{seed}{f'.{attempt}' if attempt > 1 else ''}" for attempt in count(1))
    out = next(folder / name for name in names if not (folder / name).exists())
    soak = [sys.executable, "-P", "-m", "repro", "soak", "--seed", str(seed), "--out", str(out)]
    engine = ["--seed", str(seed), *case.arguments, *flags]
    command = [*soak, "--duration", f"{case.seconds}s", "--", *engine]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            errors = process.communicate()[1]
        except BaseException:  # It stops its own server.
            process.send_signal(signal.SIGTERM)
            process.communicate()
            raise
    if process.returncode not in (0, 1, 3):
        raise RecordError(f"{case.name} could not be run. {errors.decode(errors='replace')}")
    return _score(case, seed, out)


def _score(case: Case, seed: int, out: Path) -> Trial:
    summary = msgspec.json.decode((out / SUMMARY).read_bytes(), type=Summary)
    trial = Trial(case=case.name, seed=seed, folder=out.name, verdict=summary.verdict)
    record = Record(out)
    failed = {"error", "broken", "unreachable"} & summary.exposure.outcomes.keys()
    trial.seen_plainly = bool(failed) or any(event.kind == "exit" for event in record.events())
    if summary.faults:
        fault = summary.faults[0]
        ready = next(event.t for event in record.events() if event.kind == "ready")
        trial.kind, trial.tokens = fault.kind, fault.placement.tokens_when_found
        trial.seconds = round(fault.found_seconds - (ready - record.info.origin), 1)
    return trial


def is_right(case: Case, trial: Trial) -> bool:
    if not case.kinds:
        return trial.verdict == "clean"
    return trial.kind in case.kinds and (trial.seconds or 0) <= case.seconds


@dataclass(frozen=True)
class Row:
    case: Case
    trials: list[Trial]

    @property
    def right(self) -> list[Trial]:
        return [trial for trial in self.trials if is_right(self.case, trial)]

    @property
    def passes(self) -> bool:
        share = FOUND_SHARE if self.case.kinds else 1
        return len(self.right) >= share * len(self.trials) > 0

    def usual(self, figure: Callable[[Trial], float | None]) -> float | None:
        figures = [value for value in map(figure, self.right) if value is not None]
        return median(figures) if figures else None


def rows(card: Scorecard, cases: list[Case]) -> list[Row]:
    return [
        Row(case, [t for t in card.trials if t.case == case.name and t.seed < case.seeds])
        for case in cases
    ]
