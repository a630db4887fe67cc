"""Decides which faults are new, which findings are one bug, and what traffic to avoid."""

from collections.abc import Collection
from pathlib import Path

from repro.analysis.checks.registry import FATAL, MILD
from repro.analysis.faults.incidents import UNNAMED
from repro.analysis.faults.listing import Fault
from repro.client.operations import operation_for
from repro.core.profile import Profile
from repro.core.record import Record
from repro.core.request import HARNESS_WORKLOADS
from repro.hunt import traits
from repro.hunt.journal import Finding, Journal
from repro.shrink import history, state
from repro.shrink.goal import is_lasting
from repro.workloads.features import by_name

MOST_ALIKE = 3  # One signature that says little gets at most this many findings.
MOST_TRIES = 3  # A fault that keeps being seen is shrunk this often before it is given up.
# These traits are too common to avoid by themselves, or to show that two findings are one.
COMMON = {
    "sampling",
    "`min_tokens`",
    "`ignore_eos`",
    "`chat_template_kwargs`",
    "`reasoning_effort`",
    "requests at once",
}


def is_mild(fault: Fault) -> bool:
    return fault.kind in MILD


def says_little(fault: Fault) -> bool:
    """Whether different bugs could well have this signature, since it quotes no message."""
    if fault.kind == "crash":
        return fault.signature in UNNAMED or ":SIG" in fault.signature
    return not is_mild(fault)


def suspects(record: Record, fault: Fault) -> list[set[str]]:
    """The traits of the requests that met the fault. The harness's own cannot be avoided."""
    met = {each.id for each in fault.location.in_flight if each.workload not in HARNESS_WORKLOADS}
    profile, past = record.info.profile or Profile(), history.before(record, fault)
    return [traits.of_request(operation_for(e.request, profile)) for e in past if e.id in met]


def _name(fault: Fault) -> str:
    """A feature's fault is of another kind if the feature had worked earlier in that boot."""
    kind, _, cause = fault.signature.partition(":")
    return cause if kind in ("protocol", "conformance") and cause in by_name() else fault.signature


def known_as(
    journal: Journal, fault: Fault, arms: Collection[str], met: list[set[str]]
) -> Finding | None:
    """Returns the finding that this fault is a repeat of."""
    alike = [each for each in journal.findings if _name(each.fault) == _name(fault)]
    if fault.signature in UNNAMED:  # Its message may only have been missed this time.
        alike += [f for f in journal.findings if f.fault.kind == "crash" and f not in alike]
    for finding in alike:
        if not (says_little(fault) and finding.flags_tried):
            return finding
        triggered = not finding.avoided or any({*finding.avoided} & each - COMMON for each in met)
        if finding.applies_to(arms) and triggered:
            return finding
    return alike[0] if len(alike) >= MOST_ALIKE else None


def ignored_in(journal: Journal, arms: Collection[str]) -> list[str]:
    """The signatures that need not end a boot of this configuration."""
    return [
        finding.fault.signature
        for finding in journal.findings
        if not finding.flags_tried or finding.applies_to(arms) or not says_little(finding.fault)
    ]


def avoided_in(journal: Journal, arms: Collection[str]) -> list[set[str]]:
    """A finding that did not come back must be met again, for its next try."""
    settled = (f for f in journal.findings if f.status != "unconfirmed" or f.tries >= MOST_TRIES)
    return [{*each.avoided} for each in settled if each.avoided and each.applies_to(arms)]


def _avoidable(finding: Finding, found: set[str]) -> list[str]:
    """Only a fault that costs a boot is worth steering away from."""
    return sorted(found) if is_lasting(finding.fault) and found - COMMON else []


def note_sighting(finding: Finding, met: list[set[str]]) -> None:
    """A fault that came although its trigger was avoided needs only a part of that trigger."""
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


def _family(fault: Fault) -> str | None:
    """One bug can show in several ways within a family. Other faults only match by signature."""
    if fault.kind == "error":
        return "failed request"
    if fault.kind in (*FATAL, "hang"):
        return "lost server"
    return None if is_mild(fault) else "wrong reply"


def original_of(journal: Journal, finding: Finding) -> Finding | None:
    """Returns an earlier finding with the same trigger and the same flags."""
    for other in journal.having("confirmed"):
        if other is finding or not other.flags_tried:
            continue
        same = all(
            getattr(other, n) == getattr(finding, n) for n in ("trigger", "needs", "cured_by")
        )
        if not same or _family(other.fault) != _family(finding.fault) or not _family(other.fault):
            continue
        quotes_two = not (says_little(other.fault) or says_little(finding.fault))
        # Two messages of a dying server are two bugs, but two errors may be one lack of handling.
        if quotes_two and (finding.fault.kind != "error" or not {*finding.trigger} - COMMON):
            continue
        return other
    return None
