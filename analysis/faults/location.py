"""Where a fault fell: after how many tokens, at which context positions, near which boundaries."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from repro.analysis.checks.registry import FATAL, kind_of
from repro.analysis.faults.incidents import Incident
from repro.analysis.oracles.follow_up import Scope
from repro.analysis.thresholds import JOIN_SECONDS
from repro.core.record import Ended, RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import CHAT, COMPLETIONS, STILL_THERE

ERROR_CHARS = 300
AT_A_BOUNDARY = 8  # A position this near to a boundary is worth a mention.
SMALLEST_BOUNDARY = 256  # Every position is close to some multiple of a smaller size.


class Boundary(Struct):
    name: str
    at: int
    offset: int  # The position less the boundary.


class OpenRequest(Struct, kw_only=True):
    id: int
    workload: str
    conversation: int
    tag: str
    prompt_tokens: int
    estimated: bool  # The server never gave its own count of the prompt.
    cached_tokens: int | None
    generated: int
    outcome: str
    route: str = ""
    fields: list[str] = []  # The names of its body's optional fields.
    status: int | None = None
    error: str = ""

    @property
    def position(self) -> int:
        return self.prompt_tokens + self.generated


class FaultLocation(Struct, kw_only=True):
    generated_tokens: int  # All requests together generated this many before the fault.
    tokens_when_found: int = 0
    request: int | None = None  # The request whose position is given.
    context_position: int | None = None
    position_estimated: bool = False
    boundaries: list[Boundary] = []  # The nearest of each kind, nearest first.
    in_flight: list[OpenRequest] = []

    @property
    def subject(self) -> OpenRequest | None:
        return next((each for each in self.in_flight if each.id == self.request), None)

    @property
    def is_at_a_boundary(self) -> bool:
        near = any(abs(each.offset) <= AT_A_BOUNDARY for each in self.boundaries)
        return near and not self.position_estimated


def boundaries(position: int, flags: Mapping[str, Any]) -> list[Boundary]:
    lower = 1 << max(position, SMALLEST_BOUNDARY).bit_length() - 1
    marks = {"power of two": min(lower, 2 * lower, key=lambda mark: abs(position - mark))}
    for name, flag in (("cache block", "block_size"), ("prefill chunk", "prefill_chunk")):
        if isinstance(size := flags.get(flag), int) and size >= SMALLEST_BOUNDARY:
            marks[name] = max(1, round(position / size)) * size
    if isinstance(limit := flags.get("max_context"), int):
        marks["context limit"] = limit
    found = [Boundary(name, mark, position - mark) for name, mark in marks.items()]
    return sorted(found, key=lambda boundary: abs(boundary.offset))


def _generated_by(started: Started, reply: Reply, t: float) -> int:
    if not reply.chunk_ms:
        return 0
    return (
        reply.generated
        * bisect_right(reply.chunk_ms, (t - started.t) * 1000)
        // len(reply.chunk_ms)
    )


def locate(incident: Incident, requests: Iterable[Started | Ended], info: RunInfo) -> FaultLocation:
    first = incident.findings[0]
    # A hang's requests are those still open when it was declared, which may have begun within it.
    onset, seen = first.onset, first.t
    if incident.kind not in FATAL and (happened := incident.cause.happened):
        onset, seen = incident.cause.not_before or happened, happened
    location, opened = FaultLocation(generated_tokens=0), dict[int, Started]()
    failed: tuple[Started, Reply] | None = None  # The last request to end, if it failed.

    def add(started: Started, reply: Reply, outcome: str) -> None:
        request, generated = started.request, _generated_by(started, reply, seen)
        location.generated_tokens += generated
        location.in_flight.append(
            OpenRequest(
                id=started.id,
                workload=started.workload,
                conversation=started.conversation,
                tag=request.tag,
                prompt_tokens=reply.prompt_tokens or request.prompt_estimate,
                estimated=not reply.prompt_tokens,
                cached_tokens=reply.cached_tokens,
                generated=generated,
                outcome=outcome,
                route=request.endpoint or (CHAT if request.prompt is None else COMPLETIONS),
                fields=[*request.params, *["tools"] * bool(request.tools)],
                status=reply.status,
                error=(reply.error or "")[:ERROR_CHARS],
            )
        )

    for item in requests:
        if not opened and item.t > max(seen, first.t):
            break
        if isinstance(item, Ended) and item.t <= first.t:
            location.tokens_when_found += item.reply.generated
        if isinstance(item, Started):
            if item.t <= seen and item.request.tag != STILL_THERE:
                opened[item.id] = item
        elif started := opened.pop(item.id, None):
            if item.t < onset:
                location.generated_tokens += item.reply.generated
                broke = item.reply.outcome in (Outcome.BROKEN, Outcome.ERROR)
                failed = (started, item.reply) if broke and item.t > onset - JOIN_SECONDS else None
            else:
                add(started, item.reply, item.reply.outcome.value)
    for started in opened.values():
        add(started, Reply(outcome=Outcome.BROKEN), "unfinished")
    # A probe's failure is no finding, so a death that it caused is only seen after it has ended.
    if failed and incident.kind in FATAL and not location.in_flight:
        location.generated_tokens -= failed[1].generated
        add(*failed, failed[1].outcome.value)
    location.tokens_when_found = max(location.tokens_when_found, location.generated_tokens)
    location.in_flight.sort(key=lambda request: request.id)

    # A fault of one request is placed there; one of the whole server, at its longest context.
    own = [r for r in location.in_flight if r.id == incident.cause.request]
    # What is only seen in generated tokens cannot be put down to a prompt that was still waiting.
    decoding = [r for r in location.in_flight if r.generated and incident.cause.not_before]
    if candidates := own or decoding or location.in_flight:
        chosen = max(candidates, key=lambda request: request.position)
        location.request, location.context_position = chosen.id, chosen.position
        location.position_estimated = chosen.estimated
        location.boundaries = boundaries(chosen.position, info.flags)
    return location


# A hang is placed this many seconds into its silence, which may begin with the request that hangs.
INTO_A_HANG = 0.05


class Occurrence(Struct, frozen=True, omit_defaults=True):
    t: float
    # It is set if the fault is only known to lie between this and `t`.
    not_before: float | None = None
    request: int | None = None  # None if it struck the whole server.
    lasting: bool = False  # Everyone is harmed from then on.
    passing: bool = False  # The fault does not repeat when the request is sent again alone.


def occurrences_of(incident: Incident) -> list[Occurrence]:
    cause, kind = incident.cause, incident.kind
    if kind in FATAL:
        # An earlier symptom, such as a wrong token, is not where the server died.
        onset = min(f.onset for f in incident.findings if f.kind in (*FATAL, "error", "protocol"))
        return [Occurrence(onset + INTO_A_HANG * (kind == "hang"))]
    if cause.not_before and cause.happened:
        return [Occurrence(cause.happened, cause.not_before)]
    lasting = cause.impact.scope is Scope.EVERYONE
    passing = cause.impact.tries > 0 == cause.impact.repeats
    times = cause.alike | {
        finding.request: finding.happened or finding.t
        for finding in incident.findings
        if finding.kind == kind and finding.request is not None and not kind_of(kind).seen_late
    }
    return [
        Occurrence(times[n], request=n, lasting=lasting, passing=passing)
        for n in sorted(times, key=times.__getitem__)
    ]
