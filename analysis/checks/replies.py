"""`error` and `protocol`: a valid request failed, or its reply broke the rules of the API."""

import re
from collections import Counter
from functools import partial

from repro.analysis.checks.base import Check, FaultKind, Severity, Verdict
from repro.analysis.checks.reproduction import (
    FAILURES,
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    first_fault,
    next_round,
)
from repro.analysis.oracles.follow_up import ControlBatch, FollowUp, Priority, again
from repro.analysis.oracles.wrong_refusals import AcceptedRequests, Outages
from repro.analysis.signatures import generalise, message_pattern
from repro.analysis.thresholds import OVERRUN, SMALLEST_CONTEXT, USUAL_ENDINGS
from repro.core.exchange import Exchange
from repro.core.record import RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import (
    LENGTH_FIELDS,
    OVERLONG,
    PROBE,
    Json,
    Request,
    choice_count,
    reply_limit,
)
from repro.servers import explain_error, named
from repro.workloads.features import used_in
from repro.workloads.features.trial import is_refusal

ABORTS = ("abort", "error", "aborted", "cancelled")
REFUSALS = (Outcome.REFUSED, Outcome.TOO_LONG)
# After this many refusals have repeated, only one refusal in `SAMPLE` is sent again.
REPEATED_REFUSALS, SAMPLE = 4, 8
END_RULES = ("stream cut", "no finish reason", "no [DONE]")
# The rules that a reproducer can check. Its client is simpler than ours, so each rule lists the
# others that it may report for the same fault.
SCRIPT_RULES: dict[str, list[str]] = {
    **{rule: [] for rule in END_RULES},
    "past max_tokens": [],
    "short of max_tokens": [],
    "a chunk that is not JSON": [],
    "text after the finish reason": [],
    "a line that is no event": ["stream cut"],
    "a reply without end": ["past max_tokens"],
}
_REPEATING = re.compile(r"(.{1,40}?)\1{20,}.{0,40}$", re.S)


class ReplyCheck(Check):
    """The base of the checks that review one reply at a time."""

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self.judged = 0

    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        """Returns what is wrong, in words and as a signature, or None."""
        raise NotImplementedError

    def review(self, exchange: Exchange) -> None:
        request, reply = exchange.request, exchange.reply
        if request.tag in (PROBE, OVERLONG) and not reply.chunk_ms:
            return  # However it says so, a server may lack a feature or refuse what does not fit.
        self.judged += exchange.completed
        wrong = self.judge(request, reply)
        # A control that repeats a known fault is no further case of it.
        if wrong and not (exchange.control and wrong[1] in self._followed):
            self.report(
                exchange, *wrong, lambda other: bool(self.judge(other.request, other.reply))
            )

    def otherwise(self) -> tuple[Verdict, str]:
        if not self.judged:
            return Verdict.UNKNOWN, "no request was completed"
        return Verdict.PASS, f"none in {self.judged:,} replies"


def failure_in(reply: Reply) -> tuple[str, str] | None:
    """Says how a request failed, and gives the message or the cause that identifies the failure."""
    if reply.outcome == "error":
        where = "inside its stream" if reply.status == 200 else f"with HTTP {reply.status}"
        return f"A valid request failed {where}: {(reply.error or '')[:300]}", reply.error or ""
    if reply.outcome == "broken" and reply.status != 200:
        return f"A request got no answer: {reply.error}", "connection dropped"
    if reply.finish_reason in ABORTS:
        words = f"The server gave up on a request, with finish reason `{reply.finish_reason}`."
        return words, f"finish reason {reply.finish_reason}"
    return None


async def find_error(server: Server, message: str) -> str | None:
    def fault_in(_: Json, reply: Reply) -> str | None:
        failure = failure_in(reply)
        return failure[0] if failure and re.search(message, failure[1]) else None

    return await first_fault(server, fault_in)


async def find_refusal(server: Server, message: str) -> str | None:
    answered = False
    while replies := await next_round(server, "refused", "too_long", *FAILURES):
        for _, reply in replies:
            if reply.error and re.search(message, reply.error):
                return f"The server refused a valid request: {reply.error[:300]}"
            answered |= bool(reply.finish_reason) or reply.status not in (None, 401, 403, 404)
    if not answered:
        raise RuntimeError("no request was answered")
    return None


def is_honest_refusal(request: Request, reply: Reply) -> bool:
    """A server may take each of two features, and say with any status that it cannot take both."""
    return any(is_refusal(reply, feature.refusal) for feature in used_in(request))


class Errors(ReplyCheck):
    """A valid request fails: a 5xx, an error in the stream, a dropped connection or an abort.

    A 3xx or 4xx counts if the same request is served on a retry, if the server has accepted its
    fields, roles and size before, or if a similar request that it had served is now refused too.

    "Try again later" is retried with back-off. It becomes an outage once a server that was serving
    has said it to every request for {UNAVAILABLE_SECONDS} s, or for {FULL_SECONDS} s if it is a
    launched server that says it is full. A 429 or a rate limit never counts.

    Nor do these: a 4xx that a request always gets, a refusal at or past the context limit, a 500
    about length from a server that states no limit, and any refusal of a feature.
    """

    name = "error"
    kind = FaultKind(
        "error",
        rank=40,
        happened="The server failed a valid request",
        grounds="The request was valid, and the server failed or refused it.",
        severity=Severity.MILD,
    )
    needs_traffic = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._by_opening: dict[str, str] = {}  # The first signature that began with these words.

    def boot(self) -> None:
        self._accepted = AcceptedRequests()
        self._outages = Outages(only_client=not self.info.options.url)
        self._refusals = self._repeated = 0

    def on_start(self, started: Started) -> None:
        self._outages.on_start(started)

    def review(self, exchange: Exchange) -> None:
        super().review(exchange)
        outcome, optional = exchange.reply.outcome, exchange.request.tag in (PROBE, OVERLONG)
        if seconds := self._outages.seconds_out(exchange):
            self._report_refusal(exchange, f"It had served nothing else for {seconds:.0f} s.")
        elif exchange.completed:
            self._accepted.add(exchange)
        elif outcome not in REFUSALS or optional or exchange.workload in ("preflight", "control"):
            return
        elif self._accepted.prove_valid(exchange):
            self._report_refusal(exchange, "It had accepted requests like it before.")
        elif outcome is Outcome.REFUSED:
            self._refusals += 1
            if self._repeated < REPEATED_REFUSALS or self._refusals % SAMPLE == 0:
                self.follow_ups.open(
                    "error: refusal", exchange, self._resend(exchange), Priority.SUSPECT
                )

    def _resend(self, refused: Exchange) -> FollowUp:
        """Whatever a request holds, it is valid if the server takes it at the second try."""
        (retry,) = yield ControlBatch("the same again", [again(refused)])
        if retry.completed:
            self._report_refusal(refused, "Sent again, the same request was served.")
            return
        self._repeated += 1
        for earlier in self._accepted.most_like(refused.request):
            (resent,) = yield ControlBatch("one that was served before", [earlier])
            if resent.reply.outcome is Outcome.REFUSED:
                self._report_refusal(refused, "It now also refuses one that it had served.")
                return

    def _report_refusal(self, refused: Exchange, grounds: str) -> None:
        reply = refused.reply
        outcome, status, said = reply.outcome, reply.status, (reply.error or "")[:300]
        where = "inside its stream" if status == 200 else f"with HTTP {status}"
        self.report(
            refused,
            f"The server refused a valid request {where}: {said.rstrip('.')}. {grounds}",
            f"refused {status}: {generalise(said)}",
            lambda other: other.reply.outcome is outcome and other.reply.status == status,
        )

    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        if (failure := failure_in(reply)) is None or is_honest_refusal(request, reply):
            return None
        words, cause = failure
        why = "".join(f" ({text})" for text in explain_error(cause))
        return words + why, self._signature(generalise(cause))

    def _signature(self, said: str) -> str:
        """An error that only quotes data after its opening words is known by those words."""
        opening, colon, _ = said.partition(": ")
        first = self._by_opening.setdefault(opening, said) if colon and " " in opening else said
        return first if f"{opening}: …" in (first, said) else said

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        reply = fault.subject.reply
        failure = failure_in(reply)
        message = message_pattern(failure[1] if failure else reply.error or "")
        return Reproduction(
            "The server fails a valid request.",
            partial(find_error if failure else find_refusal, message=message),
            sees_failures=True,
            keeps_text=not failure,  # A changed request might deserve its refusal.
        )


def broken_rule(reply: Reply, allowed: int) -> tuple[str, str] | None:
    """Says how a reply breaks the API, and names the rule. `allowed` is in tokens, or 0 for any."""
    if reply.malformed and reply.outcome != "error":
        return f"A reply held {reply.malformed}", re.split("[:(]", reply.malformed)[0].strip()
    if reply.outcome == "broken" and reply.status == 200:
        return f"A stream broke off after {reply.generated} tokens: {reply.error}", "stream cut"
    overrun = 1 if reply.output.isascii() else OVERRUN  # One more token may be the last, unshown.
    if allowed and not reply.reasoned and (reply.completion_tokens or 0) > allowed + overrun:
        return (
            f"A reply had {reply.completion_tokens} tokens; {allowed} were allowed.",
            "past max_tokens",
        )
    if reply.outcome != "completed" or reply.finish_reason in ABORTS:
        return None
    if any(choice.finish_reason for choice in reply.other_choices.values()) and not reply.output:
        return None  # The first choice is missing, which the rule for `n` reports.
    tokens = reply.completion_tokens or allowed
    fits = 0 < (reply.prompt_tokens or 0) < SMALLEST_CONTEXT - allowed
    plain = reply.text and reply.text.isascii() and not (reply.reasoned or reply.other_choices)
    if reply.finish_reason == "length" and tokens < allowed - 1 and fits and plain:
        words = f"A reply ended for its length after {tokens} tokens; {allowed} were allowed."
        return words, "short of max_tokens"
    if not (reply.finish_reason or reply.done_marker):
        return f"A stream ended after {reply.generated} tokens with no end marker.", "stream cut"
    if not reply.finish_reason:
        return "A reply had no finish reason, unlike the ones before it.", "no finish reason"
    if not reply.done_marker:
        return "A stream ended without `[DONE]`, unlike the ones before it.", "no [DONE]"
    return None


async def find_broken_rule(server: Server, rules: list[str]) -> str | None:
    def fault_in(request: Json, reply: Reply) -> str | None:
        broken = broken_rule(reply, reply_limit(request["body"]) * choice_count(request["body"]))
        return broken[0] if broken and broken[1] in rules else None

    return await first_fault(server, fault_in)


class ProtocolRules(ReplyCheck):
    """A reply breaks the rules of the API.

    That is a chunk that is not JSON or has the wrong shape, a stream that is cut short or never
    ends, text after the finish reason, the finish reason `length` short of `max_tokens`, more than
    one token past it ({OVERRUN} if the text is not ASCII), or a missing finish reason or `[DONE]`
    from a server that sent them before.

    Legal SSE framing, a reply that is all reasoning, a model's malformed tool call, and Ollama's
    cutting off a reply that repeats one token are no faults.
    """

    name = "protocol"
    kind = FaultKind(
        "protocol",
        rank=80,
        happened="The server broke the protocol",
        grounds="The reply breaks a rule that this server otherwise keeps.",
        severity=Severity.MILD,
        noun="protocol fault",
    )
    needs_traffic = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        # These count, for each endpoint, the replies that had each end marker.
        self._with_reason, self._with_done = Counter[str](), Counter[str]()
        self._longest = 0  # The most tokens that any reply has had.
        extra = info.options.extra_body or {}
        self._own_limit = not {*LENGTH_FIELDS, "n"} & set(extra)

    def judge(self, request: Request, reply: Reply) -> tuple[str, str] | None:
        # A user's own body may name its limit in a way that the server ignores.
        bound = self._own_limit and not (request.verbatim or request.tag == PROBE)
        # Of two limits that disagree, a server may keep either.
        bound &= all(request.params.get(n) in (None, request.max_tokens) for n in LENGTH_FIELDS)
        choices = choice_count(request.params | {"prompt": request.prompt})
        broken = broken_rule(reply, request.max_tokens * choices if bound else 0)
        rule, ended = broken[1] if broken else None, reply.outcome is Outcome.COMPLETED
        # A server may have a limit of its own, which no reply has gone past.
        capped = rule == "short of max_tokens" and (
            choices > 1 or reply.generated + 1 >= self._longest
        )
        if choices == 1 and not reply.reasoned:
            self._longest = max(self._longest, reply.completion_tokens or 0)
        if capped:
            return None
        if ended and rule in (None, *END_RULES) and reply.finish_reason not in ABORTS:
            self._with_reason[request.endpoint] += bool(reply.finish_reason)
            self._with_done[request.endpoint] += reply.done_marker and request.stream
            if self._is_usual_ending(request.endpoint, reply, rule):
                return None
        return broken and (broken[0], generalise(broken[1]))

    def _is_usual_ending(self, endpoint: str, reply: Reply, rule: str | None) -> bool:
        """One end marker is enough from a server that never sends the other."""
        if not reply.finish_reason and named(self.profile.dialect).cuts_off_repeats:
            text = (reply.text or reply.reasoning)[-2000:]
            if not text.strip() or _REPEATING.search(text):
                return True
        seen = {"no finish reason": self._with_reason, "no [DONE]": self._with_done}
        return rule in seen and seen[rule][endpoint] < USUAL_ENDINGS

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause == "a chunk of the wrong shape":
            raise UncheckableError("a short script cannot judge the shape of a chunk")
        if fault.cause not in SCRIPT_RULES:
            return None
        return Reproduction(
            "A reply breaks the rules of the API.",
            partial(find_broken_rule, rules=[fault.cause, *SCRIPT_RULES[fault.cause]]),
            reads=("usage",),
            sees_failures=True,
            needs=("stream", "stream_options", "stop", "response_format"),
        )
