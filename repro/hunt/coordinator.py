"""Runs a hunt: decides what each free worker does next, and keeps the folder current."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

from msgspec.structs import replace

from repro.analysis.durations import format_duration
from repro.core.options import SetupError
from repro.experiments.pool import Say
from repro.experiments.worker import REFUSED
from repro.hunt import triage
from repro.hunt.configurations import describe_arms
from repro.hunt.corpus import Corpus
from repro.hunt.explorer import Assignment
from repro.hunt.folder import Hunt
from repro.hunt.intake import MOST_FAILURES, Intake
from repro.hunt.journal import Boot, Finding, folder_of
from repro.hunt.tasks import Confirm, Explore, Task, TryFlags
from repro.hunt.workers import Ending, Workers
from repro.runner.recorder import redactor

SCRATCH = "boots"  # A boot's record is deleted once its faults have been copied out.
SHORTEST_BOOT, LONGEST_BOOT = 45, 1200  # In seconds. Between these, a boot fits its server's speed.
AGE_SHARE = 0.05  # Some faults take time, so a boot lasts at least this share of the hunt's age.
LEAST_SECONDS = 10  # No boot is begun with less time than this left to explore.
# Findings that can wait get this share of the workers' time, until the end draws near.
WAITING_SHARE = 0.3
# A shrink gets the first seconds and the second number of start-ups.
SHRINK_TIME, SHORT_SHRINK_TIME = (180.0, 10), (60.0, 6)
LEAST_SHRINK, SHRINK_SHARE = 45, 0.1  # In a short hunt, it only gets this share of the duration.
HANG_TIMES = 4  # Each attempt has to wait a hang out, so that gets this many times the seconds.
VACANCY_SECONDS, SAVE_SECONDS = 300, 30


@dataclass
class Running:
    task: Task
    began: float
    arms: list[str]
    finding: Finding | None = None
    could_wait: bool = False


class Coordinator:
    def __init__(self, hunt: Hunt, workers: Workers, say: Say, show: Callable[[], None]) -> None:
        """`show` is called whenever the folder has been saved."""
        self._hunt, self._journal, self._workers = hunt, hunt.journal, workers
        self._say, self._show, self._intake = say, show, Intake(hunt, say)
        self._running: dict[Path, Running] = {}
        self._origin = time.monotonic() - hunt.journal.seconds
        self._failures = 0
        self._interrupted = False

    def interrupt(self) -> None:
        """It only sets a flag, since an exception could leave a task half started."""
        self._interrupted = True

    @property
    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 1)

    @property
    def _left(self) -> float:
        return (self._hunt.options.duration or float("inf")) - self._now

    @property
    def _start_up(self) -> float:
        return median([boot.start_up for boot in self._journal.boots if boot.ready] or [0])

    def run(self) -> None:
        shutil.rmtree(self._hunt.folder / SCRATCH, ignore_errors=True)
        shortest, longest = map(format_duration, (SHORTEST_BOOT, LONGEST_BOOT))
        self._say(f"A boot lasts {shortest} to {longest}, and its findings are told at its end.")
        saved = served = -float(SAVE_SECONDS)
        while not self._interrupted:
            while len(self._running) < self._workers.width and self._start_next():
                pass
            if self._running or served < 0:
                served = self._now
            if not self._running and (self._workers.width or self._left <= 0):
                return
            if self._now > served + VACANCY_SECONDS:
                raise SetupError("The Ray cluster has no node left. The same command resumes.")
            endings = self._workers.ended()
            for folder, ending in endings.items():
                self._take(folder, self._running.pop(folder), ending)
            if endings or self._now > saved + SAVE_SECONDS:
                saved = self._now
                self._save()
        self._say("Interrupted. The same command with this --out resumes the hunt.")

    def close(self) -> None:
        """Stops what still runs, and saves all that has been learned."""
        self._workers.close()
        self._running.clear()
        shutil.rmtree(self._hunt.folder / SCRATCH, ignore_errors=True)
        self._save()

    def _save(self) -> None:
        self._journal.seconds = self._now
        self._hunt.save(busy=self._running)
        self._show()

    def _start_next(self) -> bool:
        """An urgent finding comes before more exploring, and the others share the time with it."""
        journal, busy = self._journal, [running.finding for running in self._running.values()]
        due = [
            finding
            for finding in journal.having("waiting", "confirmed")
            if not finding.flags_tried and not any(finding is other for other in busy)
        ]
        due.sort(key=partial(triage.urgency, journal))
        can_explore = self._left > self._start_up + LEAST_SECONDS
        if self._left <= 0:  # Until its flags are known, a finding may be a duplicate.
            due = [finding for finding in due if finding.status == "confirmed"]
        if due:
            width, each = self._workers.width, 5 * self._start_up + LEAST_SECONDS
            behind = journal.triage_seconds < WAITING_SHARE * width * self._now
            closing = len(due) * each > width * self._left or not can_explore
            if not triage.can_wait(journal, due[0]) or behind or closing:
                self._triage(due[0])
                return True
        if can_explore or not journal.begun:
            self._explore()
            return True
        return False

    def _start(self, folder: Path, running: Running) -> None:
        self._running[folder] = running
        self._workers.start(running.task, folder)

    def _explore(self) -> None:
        hunt, journal = self._hunt, self._journal
        seed, journal.begun = journal.seed + journal.begun, journal.begun + 1
        exploring = [running.arms for running in self._running.values() if not running.finding]
        arms = hunt.configurations.choose(Random(seed), exploring)
        configured = hunt.configurations.options(arms)
        options = replace(
            configured,
            seed=seed,
            duration=max(1, min(LONGEST_BOOT, self._left - self._start_up)),
            ignore=(*configured.ignore, *triage.ignored_in(journal, arms)),
        )
        if arms and not options.ready_timeout:  # A server that hangs in its start is given up.
            options.ready_timeout = 5 * self._start_up + 2 * SHORTEST_BOOT
        assignment = Assignment(
            corpus=Corpus(entries=list(hunt.corpus.entries), signals=set(hunt.corpus.signals)),
            statuses=dict(journal.statuses),
            tried=set(journal.tried.get(" ".join(arms), ())),
            turns=dict(journal.turns),
            avoid=triage.avoided_in(journal, arms),
            least_seconds=max(SHORTEST_BOOT, AGE_SHARE * self._now),
        )
        self._say(f"Boot {journal.begun} explores {describe_arms(arms)}.")
        folder = hunt.folder / SCRATCH / str(journal.begun)
        self._start(folder, Running(Explore(options, assignment), self._now, arms))

    def _triage(self, finding: Finding) -> None:
        hunt, signature = self._hunt, finding.fault.signature
        options, can_wait = hunt.for_script(finding.arms), triage.can_wait(self._journal, finding)
        task: Task
        if finding.status == "waiting":
            seconds, boots = SHORT_SHRINK_TIME if can_wait else SHRINK_TIME
            seconds = min(seconds, max(LEAST_SHRINK, SHRINK_SHARE * (self._now + self._left)))
            seconds *= HANG_TIMES if finding.fault.kind == "hang" else 1
            task = Confirm(options, signature, seconds + boots * self._start_up)
            self._say(f"Confirming and shrinking {finding.name}.")
        else:
            task = TryFlags(options, signature, hunt.changes_for(finding))
            self._say(f"Finding the flags that {finding.name} needs.")
        running = Running(task, self._now, finding.arms, finding, can_wait)
        self._start(folder_of(hunt.folder, finding), running)

    def _take(self, folder: Path, running: Running, ending: Ending) -> None:
        finding, said = running.finding, redactor(self._hunt.options)(ending.said)
        seconds = self._now - running.began
        self._journal.triage_seconds += seconds * running.could_wait
        self._failures = self._failures + 1 if ending.status else 0
        if ending.lost:
            self._say("A worker was lost. Its task does not count, and the hunt goes on.")
        elif ending.status == REFUSED and not finding:
            raise SetupError(said)
        elif ending.status and not finding:
            self._say(f"Boot {folder.name} does not count, as repro itself failed: {said[-300:]}")
        elif not finding:
            self._intake.boot(folder, Boot(arms=running.arms, ended=self._now, seconds=seconds))
        elif ending.status:
            why = said if ending.status == REFUSED else said.rpartition("\n")[2]
            self._intake.give_up(finding, why)
        elif isinstance(running.task, Confirm):
            self._intake.shrink(folder, finding)
        else:
            self._intake.flags(folder, finding)
        if not finding:
            shutil.rmtree(folder, ignore_errors=True)
        if self._failures >= MOST_FAILURES * max(1, self._workers.width):
            raise SetupError(f"{self._failures} tasks in a row could not be run. {said}")
