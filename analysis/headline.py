"""The sentences with which a run's verdict opens."""

from repro.analysis.checks.registry import FATAL, kind_of
from repro.analysis.exposure import Exposure, ExposureCounter
from repro.analysis.faults.incidents import may_be_one
from repro.analysis.faults.listing import Fault
from repro.analysis.results import Correlation
from repro.analysis.wording import counted, fault_name, happened, joined
from repro.core.record import RunInfo
from repro.core.request import HARNESS_WORKLOADS
from repro.workloads import ticket


def without_an_incident(command: str, exposure: Exposure, doubt: str | None, others: bool) -> str:
    if doubt:
        return f"Inconclusive: {doubt.rstrip('.')}."
    if command == "watch":
        return f"No fault was seen in {exposure.seconds:,.0f} s of watching."
    return (
        f"No {'other ' * others}fault in {exposure.generated_tokens:,} generated tokens and "
        f"{exposure.completed:,} completed requests, with contexts of up to "
        f"{exposure.longest_context:,} tokens."
    )


def of_standing_faults(faults: list[Fault]) -> str:
    causes: dict[str, list[str]] = {}
    for fault in faults:
        causes.setdefault(fault.kind, []).append(f"`{fault.signature.partition(':')[2]}`")
    return " ".join(f"{happened(kind)}: {joined(names)}." for kind, names in causes.items())


def position_matters(fault: Fault, correlations: list[Correlation]) -> bool:
    if fault.location.context_position is None:
        return False
    named = (name for c in correlations if c.fault == fault.signature for name in c.named)
    at_a_boundary = fault.location.is_at_a_boundary and not kind_of(fault.kind).seen_late
    return at_a_boundary or "context position" in named


def of_the_worst(command: str, faults: list[Fault], correlations: list[Correlation]) -> str:
    """The tokens before a fault only matter if the whole server gave way."""
    fault, location, when = faults[0], faults[0].location, ""
    if command == "watch":
        when = f" {fault.seconds:,.0f} s into the watch"
    elif kind_of(fault.kind).lasting:
        when = f" after {counted(location.generated_tokens, 'generated token')}"
    if position_matters(fault, correlations):
        about = "about " * location.position_estimated
        when += f"{',' * bool(when)} at context position {about}{location.context_position:,}"
    more = f", the worst of {len(faults)} faults" if len(faults) > 1 else ""
    return f"{happened(fault.kind)}{when}{more}."


def ticket_outcome(faults: list[Fault]) -> tuple[str, bool]:
    """The verdict's first sentence, and whether the ticket's own request had a fault."""
    for fault in faults:
        at = fault.location
        suspects = [r for r in at.in_flight if r.id == at.request or fault.kind in FATAL]
        tags = [e.tag for e in suspects if e.workload == ticket.WORKLOAD and e.tag in ticket.WORDS]
        if tags or (fault.kind in FATAL and not at.in_flight):
            return f"It reproduced {ticket.WORDS[tags[0]] if tags else 'after its reply'}.", True
    if faults:
        return "It did not reproduce, but one of repro's own requests met a fault.", False
    return (
        "It did not reproduce: not as it was, nor repeated, cached or beside other traffic.",
        False,
    )


def recurrence(expected: str, faults: list[Fault]) -> str:
    name, seen = fault_name([expected]), [fault.signature for fault in faults]
    if expected in seen:
        return f"The same {name} came back. "
    if any(may_be_one(signature, expected) for signature in seen):
        return "A crash came back; without both logs, it is not known to be the same. "
    return expected and f"The {name} did not come back{', but another fault showed' * bool(seen)}. "


def whose_request(fault: Fault, info: RunInfo, tally: ExposureCounter) -> str:
    """Says whether the failing request was the user's or our own, if the user gave any."""
    given, location = info.users_workloads, fault.location
    if not given:
        return ""
    workload = location.subject and location.subject.workload
    if workload and workload in given:
        return f" The request was yours, from {given[workload]}."
    words = ""
    if workload:
        part = workload if workload in HARNESS_WORKLOADS else f"`{workload}`"
        words = f" The request was not yours: it was one of repro's own {part} requests."
    sent = (tally.workloads[name].first_sent for name in given if name in tally.workloads)
    if min(sent, default=float("inf")) > info.origin + fault.seconds:
        words += f" Nothing from {joined(list(given.values()))} had been sent yet."
    return words
