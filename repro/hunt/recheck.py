"""`repro replay HUNT`: runs each finding's reproducer on another server, to see if it is fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from repro.analysis.checks.reproduction import UncheckableError
from repro.analysis.privacy.recording import RedactedRecord
from repro.analysis.results import SummaryHeader
from repro.analysis.wording import counted
from repro.core.options import Options, SetupError
from repro.core.record import RecordError
from repro.hunt.configurations import Configurations
from repro.hunt.journal import Finding, Journal, folder_of
from repro.hunt.tasks import clean_boots
from repro.shrink.rerun import Rerun
from repro.shrink.shrinker import require_survivable

State = Literal["still there", "fixed", "unknown"]


class Recheck(Struct):
    name: str
    signature: str
    state: State
    detail: str


class RecheckSummary(SummaryHeader, kw_only=True):
    findings: list[Recheck]


@dataclass
class Rechecker:
    """Of the flags in the folder, only those that this release or `vary` also lists are used."""

    folder: Path
    journal: Journal
    options: Options
    vary: Sequence[str]
    boots: int | None
    on_start: Callable[[Rerun], None]

    def with_duplicates(self, finding: Finding) -> Recheck:
        """A finding that was taken for the same bug may turn out to be another."""
        result = self._alone(finding)
        for other in self.journal.having("duplicate"):
            is_due = other.duplicate_of == finding.name and result.state == "fixed"
            if is_due and (state := self._alone(other).state) != "fixed":
                result.state = state
                result.detail = f"Its script passes, but its duplicate {other.name} is {state}."
        return result

    def _alone(self, finding: Finding) -> Recheck:
        options, configurations = (
            self.options,
            Configurations(self.options, self.vary, self.journal),
        )
        arms = [] if options.attached else _arms(finding)
        try:
            require_survivable(options, finding.fault)
            rerun = Rerun(RedactedRecord(folder_of(self.folder, finding)), finding.fault)
            self.on_start(rerun)
            most = self.boots or clean_boots(len(rerun.reproducer.hits), rerun.reproducer.tries)
            state, detail = _judged(rerun, configurations.options(arms), most)
        except (SetupError, RecordError, UncheckableError) as error:
            state, detail = "unknown", str(error).partition("\n")[0]
        if state == "fixed" and options.attached and (needed := _arms(finding)):
            state, detail = "unknown", f"It passes, but it was found with `{needed[0]}`."
        return Recheck(finding.name, finding.fault.signature, state, detail)


def _arms(finding: Finding) -> list[str]:
    """Two arms may each be spare, and the fault still need one of them."""
    spare = len(finding.arms) - len(finding.needs)
    return finding.needs if finding.flags_tried and spare <= 1 else finding.arms


def _judged(rerun: Rerun, options: Options, boots: int) -> tuple[State, str]:
    attempts = rerun.until_it_fails(options, boots)
    if attempts[-1].hit:
        return "still there", "" if rerun.own_text else attempts[-1].said
    if other := next((attempt.other_fault for attempt in attempts if attempt.other_fault), None):
        return "unknown", f"Another fault came in its place: `{other}`."
    if any(attempt.status != 0 for attempt in attempts):
        return "unknown", "Its script could not tell."
    return "fixed", f"Its script passed {counted(len(attempts), 'time')}."


def summarise(found: list[Recheck]) -> RecheckSummary:
    still, fixed, unknown = (
        sum(each.state == state for each in found) for state in ("still there", "fixed", "unknown")
    )
    sentence = f"Of {counted(len(found), 'finding')}: {fixed} fixed, {still} still there"
    return RecheckSummary(
        verdict="fault" if still else "inconclusive" if unknown else "clean",
        sentence=sentence + f", {unknown} unknown" * bool(unknown) + ".",
        requests=0,
        generated_tokens=0,
        findings=found,
    )
