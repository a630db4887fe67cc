"""`divergence/greedy`: from the same logprobs, a greedy reply takes another token than alone.

Logprobs come from before the sampler. So they do not move if a penalty, a bias or a temperature is
applied to the wrong request, or is not applied to the right one.
"""

from functools import partial

from repro.analysis.checks.base import Check, Verdict
from repro.analysis.checks.divergence import Divergence
from repro.analysis.checks.reproduction import (
    COMPARED,
    RecordedFault,
    Reproduction,
    Server,
    watched_replies,
)
from repro.analysis.oracles.comparison import aligned, is_plain, shifts, side_by_side
from repro.analysis.thresholds import FLOAT32_NOISE, GREEDY_CASES, GREEDY_LEAD, GREEDY_POSITIONS
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Reply
from repro.workloads.features import used_in
from repro.workloads.kit import probes

SIGNATURE = "greedy choice"


def lead_over(reply: Reply, at: int, token: str) -> float:
    """How much likelier than the token that it took the reply itself finds that one."""
    return reply.top[at].get(token, -99) - (reply.logprobs[at] or 0)


def other_choice(reply: Reply, alone: Reply, steered: bool) -> str | None:
    """A penalty hides how close a call was, so a steered reply must have the very same logprobs."""
    for at, there in aligned(reply, alone):
        ours, theirs = reply.tokens[at], alone.tokens[there]
        if ours != theirs and is_plain(ours) and is_plain(theirs) and reply.top[at]:
            exact = max(shifts(reply, alone), default=1) < FLOAT32_NOISE / 20
            lead = lead_over(reply, at, theirs)
            if abs(lead) > GREEDY_LEAD and exact if steered else lead > GREEDY_LEAD:
                return f"Token {at + 1} of a greedy reply is {ours!r}, and alone it is {theirs!r}"
    return None


async def find_other_choice(server: Server, steered: bool) -> str | None:
    async for _, reply, control in watched_replies(server, True):
        if not (control and reply.tokens and control.tokens):
            raise RuntimeError("the server gives no logprobs")
        if found := other_choice(reply, control, steered):
            return found
    return None


class GreedyChoice(Check):
    """Of the greedy replies, {GREEDY_CASES} pass over a token that leads by {GREEDY_LEAD} nats.

    The server must otherwise take the likeliest token. This finds a penalty or a bias that is
    applied to the wrong request, which logprobs do not show.
    """

    name = "divergence/greedy"
    kind = Divergence.kind

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        # These count the positions of plain requests that had no earlier run to differ from.
        self._likeliest = self._others = 0
        self._compared = self._cases = 0

    @property
    def _takes_the_likeliest(self) -> bool:
        """Some servers apply a penalty of their own to every request."""
        return self._likeliest >= GREEDY_POSITIONS and self._others <= self._likeliest / 200

    def review(self, exchange: Exchange) -> None:
        reply, first = exchange.reply, exchange.first_run
        if not (exchange.is_subject and exchange.request.greedy and reply.tokens):
            return
        steered = not probes.is_plain(exchange.request)
        if (
            first is None
            and exchange.alone
            and not steered
            and self._likeliest < 10 * GREEDY_POSITIONS
        ):
            for value, top in zip(reply.logprobs, reply.top, strict=True):
                passed_over = bool(top) and max(top.values()) - (value or 0) > GREEDY_LEAD
                self._others += passed_over
                self._likeliest += bool(top) and not passed_over
        if (
            first is None
            or not self._takes_the_likeliest
            or not all(f.cacheable for f in used_in(exchange.request))
        ):
            return
        self._compared += 1
        if words := other_choice(reply, first.reply, steered):
            self._cases += 1
            if self._cases >= GREEDY_CASES:
                diff = side_by_side(exchange, first, ("this time", "alone"))
                self.report(
                    exchange, f"{words}, from the same logprobs.", SIGNATURE, reply_diff=diff
                )

    def otherwise(self) -> tuple[Verdict, str]:
        if self._others > self._likeliest / 200:
            return Verdict.UNKNOWN, "the server passes over the likeliest token even in isolation"
        if not self._compared:
            return Verdict.UNKNOWN, "too few greedy replies had logprobs"
        if self._cases:
            return Verdict.UNKNOWN, "one reply took another token, which is too few to judge by"
        return Verdict.PASS, f"{self._compared:,} greedy repeats took the tokens that they should"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause != SIGNATURE:
            return None
        subject = fault.subject
        return Reproduction(
            "From the same logprobs, a greedy reply takes another token than it does alone.",
            partial(find_other_choice, steered=not probes.is_plain(subject.request)),
            reads=("logprobs",),
            watches=lambda exchange: exchange.key == subject.key,
            controls_per_watched=1,
            needs=(*COMPARED, *subject.request.params),
        )
