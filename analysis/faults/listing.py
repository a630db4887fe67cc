"""Turns findings into the faults that a summary lists."""

from msgspec import Struct, field

from repro.analysis.checks.base import MAX_OCCURRENCES, Finding
from repro.analysis.checks.registry import FATAL, MILD, STANDING, checks_of, kind_of
from repro.analysis.faults import evidence
from repro.analysis.faults.evidence import Entry
from repro.analysis.faults.incidents import Incident, is_ignored, to_incidents
from repro.analysis.faults.location import FaultLocation, Occurrence, locate, occurrences_of
from repro.analysis.oracles.comparison import ReplyDiff
from repro.analysis.oracles.follow_up import Impact, Scope
from repro.core.events import Event
from repro.core.record import Record


class Fault(Struct, kw_only=True):
    kind: str
    signature: str
    summary: str
    seconds: float  # The time since the run began.
    found_seconds: float  # The time at which there was enough evidence.
    count: int = 1  # It includes the repeats in a soak that went on.
    impact: Impact = field(name="aftermath")
    location: FaultLocation = field(name="placement")
    occurrences: list[Occurrence] = field(default_factory=list, name="strikes")
    reply_diff: ReplyDiff | None = field(default=None, name="sides")
    evidence: list[Entry]
    excerpts: dict[str, str]  # The log's tail, and the stacks of a hung server.


def is_lasting(fault: Fault) -> bool:
    """Whether a server that has shown it is of no more use until it is restarted."""
    cause = fault.signature.partition(":")[2]
    if any(check.can_repeat(cause) for check in checks_of(fault.kind)):
        return False
    return kind_of(fault.kind).lasting or fault.impact.scope is Scope.EVERYONE


def list_faults(
    findings: list[Finding], events: list[Event], record: Record
) -> tuple[list[Fault], list[Fault], list[Event]]:
    """Returns the faults that count, the ignored faults, and the events that belong to neither."""
    options = record.info.options
    ignore = options.ignore
    went_on = bool(options.keep_going or options.fault)
    incidents = to_incidents(findings, events, ignore, went_on)
    faults: list[Fault] = []
    ignored: list[Fault] = []
    firsts: dict[str, Fault] = {}
    used: set[int] = set()
    for at, incident in enumerate(incidents, 1):
        later = (i.onset for i in incidents[at:] if i.kind not in STANDING)
        until = next((onset for onset in later if onset > incident.end), float("inf"))
        until -= evidence.BEFORE_SECONDS * incident.background
        own = [e for e in evidence.events_of(incident, events, until) if id(e) not in used]
        own = [] if incident.kind in STANDING else own
        used.update(map(id, own))
        cause, kind, signature = incident.cause, incident.kind, incident.signature
        set_aside = is_ignored(cause, kind, ignore)
        each = kind not in FATAL and (set_aside or went_on or kind in MILD)
        count = sum(finding.count for finding in incident.findings) if each else 1
        if signature in firsts and record.info.command != "watch":
            firsts[signature].count += count
            occurrences = dict.fromkeys([*firsts[signature].occurrences, *occurrences_of(incident)])
            firsts[signature].occurrences = list(occurrences)[:MAX_OCCURRENCES]
            continue
        firsts[signature] = fault = _fault(incident, own, record, count)
        (ignored if set_aside else faults).append(fault)
    return faults, ignored, [event for event in events if id(event) not in used]


def _fault(incident: Incident, events: list[Event], record: Record, count: int) -> Fault:
    origin, cause = record.info.origin, incident.cause
    fatal = incident.kind in FATAL
    return Fault(
        kind=incident.kind,
        signature=incident.signature,
        summary=cause.summary,
        seconds=round(min(incident.onset, cause.happened or incident.onset) - origin, 3),
        found_seconds=round(min(finding.t for finding in incident.findings) - origin, 3),
        count=count,
        impact=Impact() if fatal else cause.impact,
        location=locate(incident, record.requests(), record.info),
        occurrences=occurrences_of(incident)[:MAX_OCCURRENCES],
        reply_diff=cause.reply_diff,
        evidence=evidence.evidence(incident, events, origin),
        excerpts={
            event.kind: event.text for event in events if isinstance(event, evidence.EXCERPTS)
        },
    )
