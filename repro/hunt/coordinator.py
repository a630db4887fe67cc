"""Runs a hunt: hands out boots and triage, and takes in what each of them has learned."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median

import msgspec
from msgspec.structs import replace

from repro import reporting
from repro.analysis.faults.incidents import matches, severity
from repro.analysis.faults.listing import Fault
from repro.analysis.privacy import hosts_of
from repro.analysis.results import WITHOUT
from repro.analysis.summary import Summary
from repro.analysis.wording import counted, format_duration
from repro.core.options import Options, SetupError
from repro.core.record import Record, write_json
from repro.experiments.pool import Say
from repro.experiments.verdicts.trials import last_words, start_up
from repro.experiments.worker import REFUSED
from repro.hunt import triage
from repro.hunt.configurations import Configurations
from repro.hunt.corpus import CORPUS, Corpus
from repro.hunt.explorer import Assignment
from repro.hunt.feedback import WORTH, kind_of
from repro.hunt.journal import HUNT, PLACES, Boot, Finding, Journal, folder_of, name_for
from repro.hunt.tasks import LEARNED, Change, Confirm, Explore, Task, TryFlags
from repro.hunt.workers import Ending, Workers
from repro.runner.recorder import redactor
from repro.shrink import describe, state
from repro.shrink.files import copy_run
from repro.shrink.goal import is_lasting

SCRATCH = "boots"  # A boot's record is deleted once its faults have been copied out.
MOST_FINDINGS = 200
SHORTEST_BOOT, LONGEST_BOOT = 45, 1200  # In seconds. Between these, a boot fits its server's speed.
AGE_SHARE = 0.05  # Some faults take time, so a boot lasts at least this share of the hunt's age.
LEAST_SECONDS = 10  # No boot is begun with less time than this left to explore.
MILD_SHARE = 0.3  # Mild findings get this share of the workers' time, until the end draws near.
# A shrink gets the first seconds and the second number of start-ups.
SHRINK_TIME, MILD_SHRINK_TIME = (180, 10), (60, 6)
HANG_TIMES = 4  # Each attempt has to wait a hang out, so that gets this many times the seconds.
FINDING_WORTH, MILD_WORTH = 200, 20  # These are on the scale of the signals' worth.
MOST_FAILURES = 3  # The hunt ends after this many tasks in a row that could not be run.
VACANCY_SECONDS, SAVE_SECONDS = 300, 30


@dataclass
class Running:
    task: Task
    began: float
    arms: list[str]
    finding: Finding | None = None


@dataclass
class Hunt:
    """A hunt's folder, opened."""

    folder: Path
    options: Options
    vary: Sequence[str]
    journal: Journal
    corpus: Corpus
    guided: bool = True


class Coordinator:
    def __init__(self, hunt: Hunt, workers: Workers, say: Say, show: Callable[[], None]) -> None:
        """`show` is called whenever the folder has been saved."""
        self._hunt, self._journal, self._workers = hunt, hunt.journal, workers
        self._say, self._show = say, show
        self._configurations = Configurations(hunt.options, hunt.vary, hunt.journal)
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
        hunt, self._journal.seconds = self._hunt, self._now
        write_json(hunt.folder / CORPUS, hunt.corpus)
        write_json(hunt.folder / HUNT, self._journal)
        for finding in self._journal.findings:
            now, due = folder_of(hunt.folder, finding), hunt.folder / PLACES[finding.status]
            if now.parent != due and now.is_dir() and now not in self._running:
                due.mkdir(exist_ok=True)
                now.rename(due / finding.name)
        self._show()

    def _start_next(self) -> bool:
        """A serious finding comes before more exploring, and a mild one shares the time with it."""
        busy = [running.finding for running in self._running.values()]
        due = [
            finding
            for finding in self._journal.having("waiting", "confirmed")
            if not finding.flags_tried and not any(finding is other for other in busy)
        ]
        due.sort(
            key=lambda finding: (severity(finding.fault.signature), finding.status != "waiting")
        )
        can_explore = self._left > self._start_up + LEAST_SECONDS
        if due and self._left > 0:
            width, each = self._workers.width, 5 * self._start_up + LEAST_SECONDS
            behind = self._journal.triage_seconds < MILD_SHARE * width * self._now
            closing = len(due) * each > width * self._left or not can_explore
            if not triage.is_mild(due[0].fault) or behind or closing:
                self._triage(due[0])
                return True
        if can_explore or not self._journal.begun:
            self._explore()
            return True
        return False

    def _start(self, folder: Path, task: Task, arms: list[str], finding: Finding | None) -> None:
        self._running[folder] = Running(task, self._now, arms, finding)
        self._workers.start(task, folder)

    def _explore(self) -> None:
        hunt, journal = self._hunt, self._journal
        seed, journal.begun = journal.seed + journal.begun, journal.begun + 1
        exploring = [running.arms for running in self._running.values() if not running.finding]
        arms = self._configurations.choose(Random(seed), exploring)
        options = replace(
            self._configurations.options(arms),
            seed=seed,
            duration=max(1, min(LONGEST_BOOT, self._left - self._start_up)),
            ignore=(*hunt.options.ignore, *triage.ignored_in(journal, arms)),
        )
        if arms and not options.ready_timeout:  # A server that hangs in its start is given up.
            options.ready_timeout = 5 * self._start_up + 2 * SHORTEST_BOOT
        assignment = Assignment(
            corpus=Corpus(entries=list(hunt.corpus.entries), signals=set(hunt.corpus.signals)),
            statuses=dict(journal.statuses),
            tried=set(journal.tried.get(" ".join(arms), ())),
            avoid=triage.avoided_in(journal, arms),
            least_seconds=max(SHORTEST_BOOT, AGE_SHARE * self._now),
            guided=hunt.guided,
        )
        self._say(f"Boot {journal.begun} explores {describe_arms(arms)}.")
        self._start(
            hunt.folder / SCRATCH / str(journal.begun), Explore(options, assignment), arms, None
        )

    def _server(self, arms: Sequence[str]) -> Options:
        """The options with which a reproducer is run."""
        options = self._configurations.options(arms)
        traffic = {"workload": (), "trace": None, "prompts": None, "raw": False, "shots": 0}
        return replace(options, **traffic, reference=None, duration=None, seed=self._journal.seed)

    def _triage(self, finding: Finding) -> None:
        signature, options = finding.fault.signature, self._server(finding.arms)
        task: Task
        if finding.status == "waiting":
            seconds, boots = MILD_SHRINK_TIME if triage.is_mild(finding.fault) else SHRINK_TIME
            seconds *= HANG_TIMES if finding.fault.kind == "hang" else 1
            task = Confirm(options, signature, seconds + boots * self._start_up)
            self._say(f"Confirming and shrinking {finding.name}.")
        else:
            task = TryFlags(options, signature, self._changes(finding))
            self._say(f"Finding the flags that {finding.name} needs.")
        self._start(folder_of(self._hunt.folder, finding), task, finding.arms, finding)

    def _changes(self, finding: Finding) -> list[Change]:
        arms, changes = finding.arms, []
        for arm in arms:
            rest = [each for each in arms if each != arm]
            changes.append(Change(arm, WITHOUT + arm, self._server(rest)))
        for arm in () if triage.is_mild(finding.fault) else self._configurations.switches_off(arms):
            how = WITHOUT + arm.removeprefix("no ")
            changes.append(Change(arm, how, self._server([*arms, arm])))
        return changes

    def _take(self, folder: Path, running: Running, ending: Ending) -> None:
        finding, said = running.finding, redactor(self._hunt.options)(ending.said)
        if finding and triage.is_mild(finding.fault):
            self._journal.triage_seconds += self._now - running.began
        self._failures = self._failures + 1 if ending.status else 0
        if ending.lost:
            self._say("A worker was lost. Its task does not count, and the hunt goes on.")
        elif ending.status == REFUSED and not finding:
            raise SetupError(said)
        elif ending.status and not finding:
            self._say(f"Boot {folder.name} does not count, as repro itself failed: {said[-300:]}")
        elif not finding:
            self._take_boot(folder, running)
        elif ending.status:
            self._give_up(finding, said.rpartition("\n")[2] if ending.status != REFUSED else said)
        elif isinstance(running.task, Confirm):
            self._take_shrink(folder, finding)
        else:
            self._take_flags(folder, finding)
        if not finding:
            shutil.rmtree(folder, ignore_errors=True)
        if self._failures >= MOST_FAILURES * max(1, self._workers.width):
            raise SetupError(f"{self._failures} tasks in a row could not be run. {said}")

    def _take_boot(self, folder: Path, running: Running) -> None:
        journal, corpus, (record, summary) = (
            self._journal,
            self._hunt.corpus,
            reporting.load(folder),
        )
        boot = Boot(arms=running.arms, ended=self._now, seconds=self._now - running.began)
        if not (summary.ready or summary.faults or summary.ignored or summary.generated_tokens):
            self._take_failed_boot(boot, record, summary)
            return
        learned = msgspec.json.decode((folder / LEARNED).read_bytes(), type=Assignment)
        new = learned.corpus.signals - corpus.signals
        corpus.merge(learned.corpus)
        journal.statuses |= learned.statuses
        journal.tried.setdefault(" ".join(boot.arms), set()).update(learned.tried)
        if not (journal.server or boot.arms):
            info = record.info
            journal.server, journal.flags, journal.hosts = info.server, info.flags, hosts_of(info)
            journal.has_gpu = bool(info.hardware.get("gpus"))
        journal.passed |= {check.name for check in summary.checks if check.verdict != "unknown"}
        journal.unknown |= {c.name: c.reason for c in summary.checks if c.verdict == "unknown"}
        boot.start_up, boot.cases, boot.signals = (
            start_up(record),
            learned.cases,
            len(corpus.signals),
        )
        boot.doubt = summary.doubt
        if not (summary.ready or summary.faults):
            self._say(summary.sentence)
        boot.requests, boot.tokens = summary.requests, summary.generated_tokens
        boot.gain = sum(WORTH[kind_of(signal)] for signal in new)
        journal.boots.append(boot)
        self._say(
            f"Boot {folder.name} ran {counted(boot.cases, 'case')} in "
            f"{format_duration(boot.seconds)}, and drew {counted(len(new), 'new signal')}."
        )
        for fault in (*summary.faults, *summary.ignored):
            if not matches(fault.signature, self._hunt.options.ignore):
                self._take_fault(record, fault, boot, running.began + fault.found_seconds)

    def _take_failed_boot(self, boot: Boot, record: Record, summary: Summary) -> None:
        boot.ready, boot.said = False, last_words(record) or summary.sentence
        earlier = [each for each in self._journal.boots if not each.arms][1 - MOST_FAILURES :]
        if not boot.arms and not any(each.ready for each in earlier):
            while self._journal.boots and not self._journal.boots[-1].ready:
                self._journal.boots.pop()  # Their flags were not to blame.
            log = "".join(f"\n  {note.text}" for note in summary.notes)
            raise SetupError(f"{summary.sentence.partition(': ')[2]}{log}")
        self._journal.boots.append(boot)
        self._say(f"The server did not start with {describe_arms(boot.arms)}: {boot.said}")

    def _take_fault(self, record: Record, fault: Fault, boot: Boot, seconds: float) -> None:
        journal, met = self._journal, triage.suspects(record, fault) if is_lasting(fault) else []
        fault = replace(fault, occurrences=[])
        if finding := triage.known_as(journal, fault, boot.arms, met):
            finding.boots += 1
            triage.note_sighting(finding, met)
            if finding.status != "unconfirmed" or finding.tries >= triage.MOST_TRIES:
                return
            # This record may show it better than the last one did.
            shutil.rmtree(folder_of(self._hunt.folder, finding), ignore_errors=True)
            finding.fault, finding.arms, finding.status = fault, boot.arms, "waiting"
        elif len(journal.findings) < MOST_FINDINGS:
            name = name_for(len(journal.findings) + 1, fault.signature)
            finding = Finding(
                name=name, fault=fault, found_seconds=round(seconds, 1), arms=boot.arms
            )
            triage.note_sighting(finding, met)
            journal.findings.append(finding)
            boot.gain += MILD_WORTH if triage.is_mild(fault) else FINDING_WORTH
            self._say(f"New: {name}. {fault.summary}")
        else:
            return
        copy_run(record, fault, folder_of(self._hunt.folder, finding))
        if self._hunt.options.attached and is_lasting(fault):
            finding.tries = triage.MOST_TRIES
            self._give_up(finding, "The server does not outlive it, so shrinking needs --launch.")

    def _give_up(self, finding: Finding, why: str) -> None:
        if finding.status == "confirmed":  # Only its flags could not be tried.
            finding.flags_tried, finding.flags_unsure, finding.needs = True, True, finding.arms
            return
        finding.status, finding.obstacle, finding.tries = "unconfirmed", why, finding.tries + 1
        self._say(f"Unconfirmed: {finding.name}. {why}")

    def _take_shrink(self, folder: Path, finding: Finding) -> None:
        saved = triage.take_shrink(finding, folder)
        assert saved
        if not saved.reproducer:
            self._give_up(finding, saved.obstacle)
            return
        finding.status, finding.obstacle = "confirmed", ""
        finding.shrunk = describe.summary_of(saved)
        self._say(f"Confirmed: {finding.name}. {finding.shrunk.sentence}")
        if not self._changes(finding):
            self._take_flags(folder, finding)

    def _take_flags(self, folder: Path, finding: Finding) -> None:
        saved, finding.flags_tried = state.read(folder), True
        results = saved.flags.features if saved and saved.flags else []
        for change, result in zip(self._changes(finding), results, strict=False):
            if change.arm in finding.arms and result.verdict != "not needed":
                finding.needs = [*finding.needs, change.arm]
                finding.flags_unsure |= result.verdict != "needed"
            elif result.verdict == "needed":
                finding.cured_by = [*finding.cured_by, change.arm]
        if original := triage.original_of(self._journal, finding):
            finding.status, finding.duplicate_of = "duplicate", original.name
            self._say(f"{finding.name} has the trigger and the flags of {original.name}.")


def describe_arms(arms: Sequence[str]) -> str:
    return ", ".join(f"`{arm}`" for arm in arms) or "the server as given"
