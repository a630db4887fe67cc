"""What a shrink aims at: the reproduction that the fault's check gives, and the server's traits."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from repro.analysis.checks import hang
from repro.analysis.checks.hang import PrefillCost
from repro.analysis.checks.registry import checks_of
from repro.analysis.checks.reproduction import RecordedFault, Reproduction, UncheckableError
from repro.analysis.faults.listing import Fault
from repro.analysis.thresholds import SLOWEST_DECODE, SLOWEST_PREFILL
from repro.analysis.wording import fault_name
from repro.client.operations import operation_for
from repro.core.exchange import Exchange
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.record import Record
from repro.core.request import Json, reply_limit
from repro.core.trace import Operation, Trace, key_of
from repro.shrink import texts

UNBOUNDED_TOKENS = 4096  # This is assumed of a reply with no limit.
SLACK_SECONDS = 90


def request_of(operation: Operation) -> Json:
    """The form in which a detector sees a request."""
    return {"route": operation.endpoint, "body": operation.body}


def watched_requests(trace: Trace) -> list[Json]:
    requests = (request_of(each) for each in trace.operations if each.notes.watched)
    return list({key_of(request): request for request in requests}.values())


@dataclass(frozen=True)
class ShrinkGoal:
    reproduction: Reproduction
    profile: Profile
    tokens_per_char: float = 0.35
    model: str | None = None  # With None, a script asks for the only one that the server lists.
    needs_headers: bool = False
    needs_secret_fields: bool = False

    def fits(self, trace: Trace) -> bool:
        """Whether this trace could still show the same fault."""
        watched = not self.reproduction.watches or any(e.notes.watched for e in trace.operations)
        return bool(trace.operations) and watched and self.reproduction.fits(trace)

    def rounds_to_send(self, chances: int) -> int:
        return chances + self.reproduction.rounds_to_show - 1

    def controls(self, trace: Trace) -> int:
        """The most requests that the detector sends beside those of a round."""
        each = self.reproduction.controls_per_watched
        return self.reproduction.controls + each * len(watched_requests(trace))

    def longest_prompt(self, trace: Trace) -> int:
        return max(texts.prompt_tokens(body, self.tokens_per_char) for body in trace.bodies)

    def prefill_seconds(self, trace: Trace) -> int:
        """For how long the trace may rightly keep a server silent, as a soak reckons it."""
        most = 0.0
        for running in trace.in_flight():
            prompts = [texts.prompt_tokens(each.body, self.tokens_per_char) for each in running]
            total = sum(n * each.copies for n, each in zip(prompts, running, strict=True))
            cost = PrefillCost().seconds_a_token(max(prompts), self._prefill_rate)
            held = max(
                each.start.delay + _held_tokens(each) / self._decode_rate for each in running
            )
            most = max(most, hang.prefill_allowance(max(prompts), total) * cost + held)
        return round(most)

    def longest_round(self, trace: Trace) -> float:
        """The most seconds that a round can take on a server which still works."""
        work = sum(
            each.copies * texts.prompt_tokens(each.body, self.tokens_per_char) / self._prefill_rate
            + each.copies * (reply_limit(each.body) or UNBOUNDED_TOKENS) / self._decode_rate
            + each.start.delay
            for each in trace.operations
        )
        silence = self.reproduction.silent_seconds
        silence += self.prefill_seconds(trace) if silence else 0
        return SLACK_SECONDS + silence + 10 * work * self.reproduction.rounds_to_show

    @property
    def _prefill_rate(self) -> float:
        return self.profile.prefill_rate or SLOWEST_PREFILL

    @property
    def _decode_rate(self) -> float:
        return self.profile.decode_rate or SLOWEST_DECODE


def _held_tokens(operation: Operation) -> int:
    """A server may hold back a tool call, or a whole reply, until it is complete."""
    whole = "tools" in operation.body or not operation.body.get("stream")
    return 2 * (reply_limit(operation.body) or UNBOUNDED_TOKENS) if whole else 0


def reproduction_of(
    record: Record, fault: Fault, past: Sequence[Exchange], options: Options
) -> Reproduction:
    """Asks the checks that own the fault's kind how a script can find it."""
    if not past:
        raise UncheckableError("no request came before it")
    t = record.info.origin + fault.seconds
    found = record.info.origin + fault.found_seconds
    metrics, memory = set[str](), []
    for sample in record.samples():
        metrics.update(sample.values if sample.source == "metrics" else ())
        if sample.source == "process" and past[0].began <= sample.t <= t:
            memory.append((sample.t, sample.values.get("memory_mib", 0)))
    recorded = RecordedFault(
        cause=fault.signature.partition(":")[2],
        t=t,
        request=fault.location.request,
        diff=fault.reply_diff,
        past=past,
        events=[event for event in record.events() if t - 1 <= event.t < max(t, found) + 60],
        metrics=frozenset(metrics),
        memory_mib=memory,
        profile=record.info.profile or Profile(),
        options=options,
    )
    for check in checks_of(fault.kind):
        if made := check.reproduction(recorded):
            # A server may answer with tool calls although the shrunk request offers no tools.
            called = any(each.id == recorded.request and each.reply.tool_calls for each in past)
            reads = (*made.reads, "tool_calls") if called else made.reads
            return dataclasses.replace(made, reads=reads)
    whose = "the soak's" if checks_of(fault.kind) else "your own"
    raise UncheckableError(f"only {whose} check shows the {fault_name([fault.kind])}")


def tokens_per_char(past: Sequence[Exchange], profile: Profile) -> float:
    """Measured on the longest prompt that the server counted, as the profile's figure errs high."""
    counted = (each for each in past if each.reply.prompt_tokens and not each.request.tools)
    if longest := max(counted, key=lambda each: each.reply.prompt_tokens or 0, default=None):
        chars = sum(map(len, texts.of(operation_for(longest.request, profile).body)))
        if chars > 1000:
            return round((longest.reply.prompt_tokens or 0) / chars, 4)
    return profile.tokens_per_char
