"""Takes what a task has left in its folder into the hunt's journal and corpus."""

import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace

from repro import reporting
from repro.analysis.durations import format_duration
from repro.analysis.faults.incidents import matches
from repro.analysis.faults.listing import Fault, is_lasting
from repro.analysis.privacy import hosts_of
from repro.analysis.summary import Summary
from repro.analysis.wording import counted
from repro.core.options import SetupError
from repro.core.record import Record
from repro.experiments.pool import Say
from repro.experiments.verdicts.trials import last_words, start_up
from repro.hunt import duplicates, triage
from repro.hunt.configurations import describe_arms
from repro.hunt.explorer import Assignment
from repro.hunt.feedback import WORTH, kind_of
from repro.hunt.folder import Hunt
from repro.hunt.journal import Boot, Finding, folder_of, name_for
from repro.hunt.tasks import LEARNED
from repro.shrink import describe, state
from repro.shrink.files import copy_run

MOST_FINDINGS = 200
FINDING_WORTH, MILD_WORTH = 200, 20  # These are on the scale of the signals' worth.
MOST_FAILURES = 3  # The hunt ends after this many tasks in a row that could not be run.


class Intake:
    def __init__(self, hunt: Hunt, say: Say) -> None:
        self._hunt, self._journal, self._say = hunt, hunt.journal, say

    def boot(self, folder: Path, boot: Boot) -> None:
        record, summary = reporting.load(folder)
        if not (summary.ready or summary.faults or summary.ignored or summary.generated_tokens):
            self._failed_boot(boot, record, summary)
            return
        learned = msgspec.json.decode((folder / LEARNED).read_bytes(), type=Assignment)
        new = learned.corpus.signals - self._hunt.corpus.signals
        self._learn(learned, boot.arms, record, summary)
        boot.start_up, boot.cases, boot.doubt = start_up(record), learned.cases, summary.doubt
        boot.requests, boot.tokens = summary.requests, summary.generated_tokens
        boot.signals = len(self._hunt.corpus.signals)
        boot.gain = sum(WORTH[kind_of(signal)] for signal in new)
        self._journal.boots.append(boot)
        if not (summary.ready or summary.faults):
            self._say(summary.sentence)
        self._say(
            f"Boot {folder.name} ran {counted(boot.cases, 'case')} in "
            f"{format_duration(boot.seconds)}, and drew {counted(len(new), 'new signal')}."
        )
        for fault in (*summary.faults, *summary.ignored):
            if not matches(fault.signature, self._hunt.options.ignore):
                self._fault(record, replace(fault, occurrences=[]), boot)

    def _learn(
        self, learned: Assignment, arms: list[str], record: Record, summary: Summary
    ) -> None:
        journal, info = self._journal, record.info
        self._hunt.corpus.merge(learned.corpus)
        journal.statuses |= learned.statuses
        journal.tried.setdefault(" ".join(arms), set()).update(learned.tried)
        # A workload has not shown all that it can if flags held it back, or a fault cut it short.
        if arms in self._hunt.configurations.bases() and all(map(triage.is_mild, summary.faults)):
            journal.turns |= {k: max(n, journal.turns.get(k, 0)) for k, n in learned.turns.items()}
        if not (journal.server or arms):
            journal.server, journal.flags, journal.hosts = info.server, info.flags, hosts_of(info)
            journal.introduction = summary.server
            journal.has_gpu = bool(info.hardware.get("gpus"))
        journal.passed |= {check.name for check in summary.checks if check.verdict != "unknown"}
        # The first reason is kept, since the last boot may be too short to give a telling one.
        reasons = {c.name: c.reason for c in summary.checks if c.verdict == "unknown"}
        journal.unknown = reasons | journal.unknown

    def _failed_boot(self, boot: Boot, record: Record, summary: Summary) -> None:
        boot.ready, boot.said = False, last_words(record) or summary.sentence
        earlier = [each for each in self._journal.boots if not each.arms][1 - MOST_FAILURES :]
        if not boot.arms and not any(each.ready for each in earlier):
            while self._journal.boots and not self._journal.boots[-1].ready:
                self._journal.boots.pop()  # Their flags were not to blame.
            log = "".join(f"\n  {note.text}" for note in summary.notes)
            raise SetupError(f"{summary.sentence.partition(': ')[2]}{log}")
        self._journal.boots.append(boot)
        self._say(f"The server did not start with {describe_arms(boot.arms)}: {boot.said}")

    def _fault(self, record: Record, fault: Fault, boot: Boot) -> None:
        journal, met = self._journal, triage.suspects(self._journal, record, fault)
        if finding := triage.known_as(journal, fault, boot.arms, met):
            finding.boots += 1
            triage.note_sighting(finding, met)
            if finding.status != "unconfirmed" or finding.tries >= triage.MOST_TRIES:
                return
            # This record may show it better than the last one did.
            shutil.rmtree(folder_of(self._hunt.folder, finding), ignore_errors=True)
            finding.fault, finding.arms, finding.status = fault, boot.arms, "waiting"
        elif len(journal.findings) < MOST_FINDINGS:
            finding = Finding(
                name=name_for(len(journal.findings) + 1, fault.signature),
                fault=fault,
                found_seconds=round(boot.ended - boot.seconds + fault.found_seconds, 1),
                arms=boot.arms,
            )
            triage.note_sighting(finding, met)
            journal.findings.append(finding)
            boot.gain += MILD_WORTH if triage.can_wait(journal, finding) else FINDING_WORTH
            self._say(f"New: {finding.name}. {fault.summary}")
        else:
            return
        copy_run(record, fault, folder := folder_of(self._hunt.folder, finding))
        reporting.build(folder)
        if self._hunt.options.attached and is_lasting(fault):
            finding.tries = triage.MOST_TRIES
            self.give_up(finding, "The server does not outlive it, so shrinking needs --launch.")

    def give_up(self, finding: Finding, why: str) -> None:
        if finding.status == "confirmed":  # Only its flags could not be tried.
            finding.flags_tried, finding.flags_unsure, finding.needs = True, True, finding.arms
            return
        finding.status, finding.obstacle, finding.tries = "unconfirmed", why, finding.tries + 1
        self._say(f"Unconfirmed: {finding.name}. {why}")

    def shrink(self, folder: Path, finding: Finding) -> None:
        saved = triage.take_shrink(finding, folder)
        assert saved
        if not saved.reproducer:
            self.give_up(finding, saved.obstacle)
            return
        finding.status, finding.obstacle = "confirmed", ""
        finding.shrunk = describe.summary_of(saved)
        self._say(f"Confirmed: {finding.name}. {finding.shrunk.sentence}")
        if not self._hunt.changes_for(finding):
            self.flags(folder, finding)

    def flags(self, folder: Path, finding: Finding) -> None:
        saved, finding.flags_tried = state.read(folder), True
        results = saved.flags.features if saved and saved.flags else []
        for change, result in zip(self._hunt.changes_for(finding), results, strict=False):
            if change.arm in finding.arms and result.verdict != "not needed":
                finding.needs = [*finding.needs, change.arm]
                finding.flags_unsure |= result.verdict != "needed"
            elif result.verdict == "needed":
                finding.cured_by = [*finding.cured_by, change.arm]
        if original := duplicates.original_of(self._journal, finding):
            duplicates.merge(finding, original)
            self._say(f"{finding.name} is taken for the same bug as {original.name}.")
