"""`protocol/unstreamed`: a greedy reply says something else streamed than whole."""

import json
from functools import partial

from msgspec.structs import replace

from repro.analysis.checks.base import Check, Verdict
from repro.analysis.checks.replies import ProtocolRules
from repro.analysis.checks.reproduction import (
    COMPARED,
    RecordedFault,
    Reproduction,
    Server,
    control_for,
    next_round,
)
from repro.analysis.oracles.comparison import first_difference, quoted, side_by_side
from repro.analysis.oracles.follow_up import FollowUp, Priority, again, ask
from repro.analysis.thresholds import STREAM_TRIES
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Reply
from repro.workloads.kit import probes

MAX_BROKEN_CALLS = 4


def parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def content_of(reply: Reply) -> str:
    """The reply's content, without what a parser may rightly treat differently in a stream."""
    calls = (
        f"{call.name}{json.dumps(parsed(call.arguments) or call.arguments or {}, sort_keys=True)}"
        for call in reply.tool_calls
    )
    text = f"{reply.reasoning}{reply.text}{''.join(calls)}"
    return "".join(text.replace("<think>", "").replace("</think>", "").split()).rstrip("\ufffd")


def replies_differ(streamed: Reply, whole: Reply, has_tools: bool) -> bool:
    if "length" in (streamed.finish_reason, whole.finish_reason):
        if has_tools:
            return False  # Half a tool call has no agreed form.
        if streamed.reasoned or whole.reasoned:
            return first_difference(content_of(streamed), content_of(whole)) is not None
    return "\ufffd" not in content_of(whole) and content_of(streamed) != content_of(whole)


def _differ(one: Exchange, other: Exchange) -> bool:
    streamed, whole = (one, other) if one.request.stream else (other, one)
    return replies_differ(streamed.reply, whole.reply, bool(one.request.tools))


async def find_stream_difference(server: Server) -> str | None:
    while await next_round(server):
        for request in server.watched:
            body = {k: v for k, v in request["body"].items() if not k.startswith("stream")}
            both = [dict(request, body=dict(body, stream=True)), dict(request, body=body)]
            streamed, whole, *repeats = [await control_for(server, each) for each in both * 2]
            steady = [content_of(streamed), content_of(whole)] == list(map(content_of, repeats))
            if steady and replies_differ(streamed, whole, "tools" in body):
                return (
                    f"streamed, a reply is {streamed.output:.100}; whole, it is {whole.output:.100}"
                )
    return None


class Unstreamed(Check):
    """A greedy reply differs with and without streaming, in {STREAM_TRIES} tries of each."""

    name = "protocol/unstreamed"
    kind = ProtocolRules.kind

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._agreed = self._unsteady = self._differed = self._broken_calls = 0

    def review(self, exchange: Exchange) -> None:
        request, reply, parent = exchange.request, exchange.reply, exchange.parent
        if not exchange.completed or exchange.control or request.is_trial or self._unsteady > 2:
            return
        paired = parent and parent.completed and parent.request.stream != request.stream
        if parent and paired and request.greedy and parent.key == exchange.key:
            if _differ(parent, exchange):
                self.follow_ups.open(self.name, parent, self._follow_up(parent), Priority.SUSPECT)
            else:
                self._agreed += 1
        elif request.stream and reply.finish_reason == "tool_calls":
            broken = any(c.arguments and parsed(c.arguments) is None for c in reply.tool_calls)
            if broken and self._broken_calls < MAX_BROKEN_CALLS:
                self._broken_calls += 1
                self.follow_ups.open(
                    self.name, exchange, self._follow_up(exchange), Priority.SUSPECT
                )

    def _follow_up(self, subject: Exchange) -> FollowUp:
        request = replace(probes.with_params(again(subject), {"temperature": 0}), cold=True)
        runs: dict[bool, list[Exchange]] = {True: [], False: []}
        for turn in range(1, STREAM_TRIES + 1):
            for stream, done in runs.items():
                purpose = f"{'streamed' if stream else 'whole'}, {turn}"
                done.append((yield from ask(purpose, replace(request, stream=stream))))
                if content_of(done[-1].reply) != content_of(done[0].reply):
                    self._unsteady += 1
                    return
            if not _differ(runs[True][-1], runs[False][-1]):
                self._agreed += 1
                return
        self._differed += 1
        if self._differed > 2 * self._unsteady:
            streamed, whole = runs[True][0], runs[False][0]
            start = max(0, (first_difference(streamed.reply.output, whole.reply.output) or 0) - 30)
            words = (
                f"Streamed, a greedy reply says {quoted(streamed.reply.output, start)}; whole, it "
                f"says {quoted(whole.reply.output, start)}. "
                f"That held in {STREAM_TRIES} of {STREAM_TRIES} tries."
            )
            reply_diff = side_by_side(streamed, whole, ("streamed", "whole"))
            self.report(streamed, words, "streamed unlike whole", reply_diff=reply_diff)

    def otherwise(self) -> tuple[Verdict, str]:
        if self._unsteady:
            return Verdict.UNKNOWN, "the server does not repeat a greedy reply word for word"
        if not self._agreed or self.follow_ups.pending:
            return Verdict.UNKNOWN, "too few replies were had both streamed and whole"
        return Verdict.PASS, f"{self._agreed} replies were the same streamed and whole"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause != "streamed unlike whole":
            return None
        subject = fault.subject
        return Reproduction(
            "A greedy reply differs streamed and whole.",
            partial(find_stream_difference),
            watches=lambda exchange: exchange is subject,
            controls_per_watched=4,
            needs=("stream", *COMPARED),
            keeps_length=True,  # Only a control could tell that a shorter reply may differ.
        )
