"""From a record to its verdict: the contents of `summary.json`."""

from typing import Any

from msgspec import Struct

from analysis import evidence
from analysis.checks.base import Result, Verdict
from analysis.checks.hang import ends_in_silence
from analysis.evidence import Entry
from analysis.exposure import Exposure, Tally
from analysis.incidents import Incident, group
from analysis.judge import Judge
from analysis.placement import Placement, place
from analysis.record import FORMAT, Record
from monitors.types import Event

MIN_REQUESTS, MIN_TOKENS = 10, 500
HAPPENED = {
    "crash": "The server crashed",
    "hang": "The server hung",
    "gpu": "The server's GPU reported a fault",
    "error": "The server failed a valid request",
    "protocol": "The server broke the protocol",
}


class Fault(Struct, kw_only=True):
    kind: str
    signature: str
    summary: str
    seconds: float  # Since the run began.
    placement: Placement
    evidence: list[Entry]
    excerpts: dict[str, str]  # The log's tail, and the stacks of a hung server.


class MonitorState(Struct):
    name: str
    working: bool
    detail: str


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    verdict: str
    sentence: str
    requests: int
    generated_tokens: int
    faults: list[Fault]
    checks: list[Result]
    correlations: list[dict[str, Any]] = []  # Need several faults, and a soak ends at its first.
    exposure: Exposure
    monitors: list[MonitorState]
    notes: list[Entry]
    ready: bool  # Whether the server ever took requests.


def summarise(record: Record) -> Summary:
    info, judge, tally = record.info, Judge(record.info), Tally()
    events: list[Event] = []
    for item in record.items():
        judge.feed(item)
        tally.feed(item)
        if isinstance(item, Event):
            events.append(item)
    checks, first = judge.results(), {event.kind: event for event in reversed(events)}
    start = first["ready"].t if "ready" in first else float("inf")
    end = first["stopping"].t if "stopping" in first else float("inf")
    judged = evidence.with_twins_owned([event for event in events if start <= event.t <= end])

    incidents = group(judge.findings, judged)
    faults, used = [], set[int]()
    for at, incident in enumerate(incidents, 1):
        until = incidents[at].onset if at < len(incidents) else float("inf")
        own = [e for e in evidence.events_of(incident, judged, until) if id(e) not in used]
        used.update(map(id, own))
        faults.append(_fault(incident, own, record))
    spare = [e for e in judged if id(e) not in used] + [e for e in events if e.kind == "leftover"]
    notes = evidence.notes(spare, info.origin)
    if "unusable" in first:  # Its further lines are the server's last words.
        seconds = round(first["unusable"].t - info.origin, 3)
        notes += [Entry(seconds, "log", line) for line in first["unusable"].text.split("\n")[1:]]
    for name, lines in record.damaged.items():
        words = f"{len(lines)} unreadable lines of {name} were skipped, from line {min(lines)}."
        notes.append(Entry(0, "harness", words))
    if "ready" in first and "stopping" not in first:
        notes.append(Entry(0, "harness", "The record ends abruptly: the harness or its host died."))

    doubt = None if faults else _doubt(record, tally, checks, first)
    verdict = "fault" if faults else "inconclusive" if doubt else "clean"
    exposure = tally.exposure(clean=verdict == "clean")
    monitors = {
        str(e.data.get("name")): (bool(e.data.get("working")), e.text)
        for e in events
        if e.kind == "monitor"
    }
    return Summary(
        verdict=verdict,
        sentence=_sentence(info.command, faults, exposure, doubt),
        requests=exposure.requests,
        generated_tokens=exposure.generated_tokens,
        faults=faults,
        checks=checks,
        exposure=exposure,
        monitors=[MonitorState(name, *state) for name, state in sorted(monitors.items())],
        notes=notes,
        ready="ready" in first and "unusable" not in first,
    )


def _fault(incident: Incident, events: list[Event], record: Record) -> Fault:
    origin = record.info.origin
    return Fault(
        kind=incident.kind,
        signature=f"{incident.kind}:{incident.cause.signature}",
        summary=incident.cause.summary,
        seconds=round(incident.onset - origin, 3),
        placement=place(incident, record.requests(), record.info),
        evidence=evidence.evidence(incident, events, origin),
        excerpts={event.kind: event.text for event in events if event.kind in evidence.EXCERPTS},
    )


def _doubt(
    record: Record, tally: Tally, checks: list[Result], first: dict[str, Event]
) -> str | None:
    """Why a run without a fault cannot be called clean, if it cannot."""
    if "unusable" in first:
        return first["unusable"].text.partition("\n")[0]
    if "ready" not in first:
        return "the run ended before the server was ready"
    if record.info.command == "watch":
        if record.info.options.get("url") and not tally.endpoint_answered:
            return "the server never answered"
        watched = any(check.verdict is Verdict.PASS for check in checks)
        return None if watched else "no monitor could run"
    if "stopping" not in first:
        return "the record ends abruptly, as it would if the machine had gone down"
    exposure = tally.exposure(clean=False)
    if ends_in_silence(tally.silence_at_end, record.info):
        return f"the run was cut off after {tally.silence_at_end:.0f} s without a token"
    if tally.refused_at_end >= MIN_REQUESTS and exposure.refused <= exposure.completed:
        return f"the server stopped serving, and refused the rest with {tally.last_refusal}"
    if exposure.refused > exposure.completed:
        return f"the server refused most requests, the last with {tally.last_refusal}"
    if exposure.completed < MIN_REQUESTS or exposure.generated_tokens < MIN_TOKENS:
        return (
            f"{exposure.completed} completed requests and {exposure.generated_tokens:,} generated "
            f"tokens are too few to judge by ({MIN_REQUESTS} and {MIN_TOKENS} are the least)"
        )
    return None


def _sentence(command: str, faults: list[Fault], exposure: Exposure, doubt: str | None) -> str:
    if doubt:
        return f"Inconclusive: {doubt.rstrip('.')}."
    if not faults and command == "watch":
        return f"No fault was seen in {exposure.seconds:,.0f} s of watching."
    if not faults:
        return (
            f"No fault in {exposure.generated_tokens:,} generated tokens and "
            f"{exposure.completed:,} completed requests, with contexts of up to "
            f"{exposure.longest_context:,} tokens."
        )
    fault, placement = faults[0], faults[0].placement
    when = f"after {placement.generated_tokens:,} generated tokens"
    if command == "watch":
        when = f"{fault.seconds:,.0f} s into the watch"
    elif placement.context_position is not None:
        about = "about " * placement.position_estimated
        when += f", at context position {about}{placement.context_position:,}"
    more = f", the first of {len(faults)} faults" if len(faults) > 1 else ""
    return f"{HAPPENED[fault.kind]} {when}{more}."
