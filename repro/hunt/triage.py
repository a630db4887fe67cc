"""Decides which faults are new, which findings are urgent, and what traffic to avoid."""

from collections.abc import Collection
from pathlib import Path

from repro.analysis.checks.registry import MILD
from repro.analysis.faults.incidents import UNNAMED, severity
from repro.analysis.faults.listing import Fault, is_lasting
from repro.client.operations import operation_for
from repro.core.profile import Profile
from repro.core.record import Record
from repro.core.request import HARNESS_WORKLOADS
from repro.hunt import traits
from repro.hunt.journal import Finding, Journal
from repro.hunt.traits import COMMON, IN_A_SCHEMA
from repro.shrink import history, state
from repro.workloads.features import by_name

WRONG_REPLIES = ("leak", "empty", "degenerate", "divergence", "wrong_answer")
MOST_ALIKE = 5  # One signature that says little gets at most this many findings.
MOST_TRIES = 3  # A fault that keeps being seen is shrunk this often before it is given up.


def is_mild(fault: Fault) -> bool:
    return fault.kind in MILD


def _wrong_replies_are_known(journal: Journal) -> bool:
    settled = (each for each in journal.having("confirmed") if each.flags_tried)
    return any(each.fault.kind in WRONG_REPLIES for each in settled)


def can_wait(journal: Journal, finding: Finding) -> bool:
    """One bug gives wrong replies of many kinds, so one more kind is likely to be a duplicate."""
    is_wrong_reply = finding.fault.kind in WRONG_REPLIES
    return is_mild(finding.fault) or (is_wrong_reply and _wrong_replies_are_known(journal))


def urgency(journal: Journal, finding: Finding) -> tuple[object, ...]:
    """Sorts the findings that are due. A signature that is already confirmed promises the least."""
    others = (each for each in journal.having("confirmed") if each is not finding)
    is_repeat = any(each.fault.signature == finding.fault.signature for each in others)
    rank = severity(finding.fault.signature)
    return can_wait(journal, finding), is_repeat, rank, finding.status != "waiting"


def says_little(fault: Fault) -> bool:
    """Whether different bugs could well have this signature, since it quotes no message."""
    if fault.kind == "crash":
        return fault.signature in UNNAMED or ":SIG" in fault.signature
    return not is_mild(fault)


def suspects(journal: Journal, record: Record, fault: Fault) -> list[set[str]]:
    """The traits of the requests that met the fault. The harness's own cannot be avoided."""
    lapses = (each for each in journal.findings if _is_schema_lapse(each))
    if not (is_lasting(fault) or any(_name(each.fault) == _name(fault) for each in lapses)):
        return []  # They would not be used, and reading the record takes time.
    met = {each.id for each in fault.location.in_flight if each.workload not in HARNESS_WORKLOADS}
    profile, past = record.info.profile or Profile(), history.before(record, fault)
    return [traits.of_request(operation_for(e.request, profile)) for e in past if e.id in met]


def _name(fault: Fault) -> str:
    """A feature's fault is of another kind if the feature had worked earlier in that boot."""
    kind, _, cause = fault.signature.partition(":")
    return cause if kind in ("protocol", "conformance") and cause in by_name() else fault.signature


def _is_schema_lapse(finding: Finding) -> bool:
    """A reply that misses its schema has one signature, whichever keyword was compiled wrongly."""
    of_a_feature = _name(finding.fault) in by_name()
    return of_a_feature and any(trait.endswith(IN_A_SCHEMA) for trait in finding.trigger)


def _has_a_part(finding: Finding, request: set[str]) -> bool:
    """Whether the request has a telling part of the finding's trigger."""
    shared = {*finding.avoided} & request - COMMON
    return (
        any(t.endswith(IN_A_SCHEMA) for t in shared) if _is_schema_lapse(finding) else bool(shared)
    )


def known_as(
    journal: Journal, fault: Fault, arms: Collection[str], met: list[set[str]]
) -> Finding | None:
    """Returns the finding that this fault is a repeat of."""
    alike = [each for each in journal.findings if _name(each.fault) == _name(fault)]
    if fault.signature in UNNAMED:  # Its message may only have been missed this time.
        alike += [f for f in journal.findings if f.fault.kind == "crash" and f not in alike]
    for finding in alike:
        if not (finding.flags_tried and (says_little(fault) or _is_schema_lapse(finding))):
            return finding
        triggered = not finding.avoided or any(_has_a_part(finding, each) for each in met)
        if finding.applies_to(arms) and triggered:
            return finding
    return alike[0] if len(alike) >= MOST_ALIKE else None


def ignored_in(journal: Journal, arms: Collection[str]) -> list[str]:
    """The signatures that need not end a boot of this configuration."""
    known = [
        finding.fault.signature
        for finding in journal.findings
        if not finding.flags_tried or finding.applies_to(arms) or not says_little(finding.fault)
    ]
    return known + [*WRONG_REPLIES] * _wrong_replies_are_known(journal)


def avoided_in(journal: Journal, arms: Collection[str]) -> list[set[str]]:
    """A finding that did not come back must be met again, for its next try."""
    settled = (f for f in journal.findings if f.status != "unconfirmed" or f.tries >= MOST_TRIES)
    return [{*each.avoided} for each in settled if each.avoided and each.applies_to(arms)]


def _avoidable(finding: Finding, found: set[str]) -> list[str]:
    """A fault is only steered away from if it costs a boot, or hides others of its signature."""
    is_costly = is_lasting(finding.fault) or _is_schema_lapse(finding)
    return sorted(found) if is_costly and found - COMMON else []


def note_sighting(finding: Finding, met: list[set[str]]) -> None:
    """A fault that came although its trigger was avoided needs only a part of that trigger."""
    if not is_lasting(finding.fault):
        return
    if finding.avoided:
        shared = max(({*finding.avoided} & each for each in met), key=len, default=set())
        finding.avoided = _avoidable(finding, shared) or finding.avoided
    elif len(met) == 1 and finding.status != "confirmed":
        finding.avoided = _avoidable(finding, met[0])


def take_shrink(finding: Finding, folder: Path) -> state.Shrink | None:
    saved = state.read(folder)
    if saved and saved.reproducer:
        finding.trigger = sorted(traits.of_trace(saved.reproducer.trace))
        finding.avoided = _avoidable(finding, traits.of_requests(saved.reproducer.trace))
    return saved
