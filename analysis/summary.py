"""From a record to its verdict: the contents of `summary.json`."""

from msgspec import Struct

from analysis import evidence
from analysis.checks.base import Result, Verdict
from analysis.checks.hang import ends_in_silence
from analysis.correlation.result import Correlation
from analysis.correlation.search import correlate
from analysis.evidence import Entry
from analysis.experiment.metrics import Metric
from analysis.experiment.parity import Parity
from analysis.exposure import Exposure, Tally
from analysis.faults import Fault, list_faults
from analysis.figures import Figure, Meter
from analysis.judge import Judge
from analysis.record import FORMAT, Record
from analysis.wording import counted
from monitors.types import Event

MIN_REQUESTS, MIN_TOKENS = 10, 500
CORRELATED = 3  # Faults; each takes another reading of the record.
HAPPENED = {
    "crash": "The server crashed",
    "hang": "The server hung",
    "gpu": "The server's GPU reported a fault",
    "error": "The server failed a valid request",
    "protocol": "The server broke the protocol",
    "leak": "The server leaked one conversation into another",
    "empty": "The server gave an empty reply",
    "degenerate": "The server gave degenerate text",
    "wrong_answer": "The server gave a wrong answer",
    "divergence": "The server diverged from itself",
    "acceptance_collapse": "The server's draft acceptance collapsed",
    "cache_miss": "The server's prefix cache failed to hit",
    "resource_leak": "The server leaked resources",
    "slowdown": "The server slowed down",
}


class MonitorState(Struct):
    name: str
    working: bool
    detail: str


class Baseline(Struct, kw_only=True):
    runs: list[str]
    worse: bool
    details: list[str]
    metrics: list[Metric]
    parity: Parity


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    verdict: str
    sentence: str
    requests: int
    generated_tokens: int
    faults: list[Fault]
    ignored: list[Fault] = []
    checks: list[Result]
    correlations: list[Correlation] = []
    exposure: Exposure
    figures: list[Figure] = []
    baseline: Baseline | None = None
    monitors: list[MonitorState]
    notes: list[Entry]
    ready: bool  # Whether the server ever took requests.


def summarise(record: Record) -> Summary:
    info, judge, tally = record.info, Judge(record.info), Tally()
    meter = Meter(info)
    events: list[Event] = []
    judged: list[Event] = []  # While a server was ready and we had not begun to stop it.
    running = False
    for item in record.items():
        meter.feed(item, judge.feed(item))
        tally.feed(item)
        if isinstance(item, Event):
            events.append(item)
            running = item.kind == "ready" or (running and item.kind != "stopping")
            if running:
                judged.append(item)
    checks, first = judge.results(), {event.kind: event for event in reversed(events)}
    faults, ignored, spare = list_faults(judge.findings, evidence.with_twins_owned(judged), record)
    spare += [event for event in events if event.kind == "leftover"]
    notes = evidence.notes(spare, info.origin)
    if "unusable" in first:  # Its further lines are the server's last words.
        seconds = round(first["unusable"].t - info.origin, 3)
        notes += [Entry(seconds, "log", line) for line in first["unusable"].text.split("\n")[1:]]
    for name, lines in record.damaged.items():
        words = f"{len(lines)} unreadable lines of {name} were skipped, from line {min(lines)}."
        notes.append(Entry(0, "harness", words))
    if running:
        notes.append(Entry(0, "harness", "The record ends abruptly: the harness or its host died."))

    doubt = None if faults else _doubt(record, tally, checks, first, running)
    verdict = "fault" if faults else "inconclusive" if doubt else "clean"
    exposure = tally.exposure(clean=verdict == "clean" and not ignored)
    monitors = {
        str(e.data.get("name")): (bool(e.data.get("working")), e.text)
        for e in events
        if e.kind == "monitor"
    }
    return Summary(
        verdict=verdict,
        sentence=_sentence(info.command, faults, exposure, doubt, bool(ignored)),
        requests=exposure.requests,
        generated_tokens=exposure.generated_tokens,
        faults=faults,
        ignored=ignored,
        checks=checks,
        correlations=_correlations(record, faults),
        exposure=exposure,
        figures=meter.figures(checks),
        monitors=[MonitorState(name, *state) for name, state in sorted(monitors.items())],
        notes=notes,
        ready="ready" in first and "unusable" not in first,
    )


def _correlations(record: Record, faults: list[Fault]) -> list[Correlation]:
    if record.info.command == "watch":
        return []
    seen = [fault.signature for fault in faults]
    return [correlate([(record, f.strikes)], (f.signature,), (), seen) for f in faults[:CORRELATED]]


def _doubt(
    record: Record, tally: Tally, checks: list[Result], first: dict[str, Event], cut_off: bool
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
    if cut_off:
        return "the record ends abruptly, as it would if the machine had gone down"
    exposure = tally.exposure(clean=False)
    if ends_in_silence(tally.silence_at_end, record.info):
        return f"the run was cut off after {tally.silence_at_end:.0f} s without a token"
    if min(tally.refused_at_end, exposure.completed) >= MIN_REQUESTS:
        return f"the server stopped serving, and refused the rest with {tally.last_refusal}"
    if exposure.refused > exposure.completed:
        return f"the server refused most requests, the last with {tally.last_refusal}"
    if exposure.completed < MIN_REQUESTS or exposure.generated_tokens < MIN_TOKENS:
        return (
            f"{counted(exposure.completed, 'completed request')} with "
            f"{counted(exposure.generated_tokens, 'generated token')} are too few to judge by "
            f"({MIN_REQUESTS} and {MIN_TOKENS} are the least)"
        )
    required = record.info.options.get("require") or ()
    for check in checks:
        if check.verdict is Verdict.UNKNOWN and {check.name, check.name.partition("/")[0]} & {
            *required
        }:
            return f"{check.name} is required and was not checked, as {check.reason}"
    return None


def _sentence(
    command: str, faults: list[Fault], exposure: Exposure, doubt: str | None, others: bool
) -> str:
    if doubt:
        return f"Inconclusive: {doubt.rstrip('.')}."
    if not faults and command == "watch":
        return f"No fault was seen in {exposure.seconds:,.0f} s of watching."
    if not faults:
        return (
            f"No {'other ' * others}fault in {exposure.generated_tokens:,} generated tokens and "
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
    happened = HAPPENED.get(fault.kind, f"The check `{fault.kind}` failed")
    return f"{happened} {when}{more}."
