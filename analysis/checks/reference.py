"""`divergence/reference`: another implementation of the model gives our tokens other logprobs.

The runner sends the prompts in `wanted` to the `--reference`, and records its replies as events.
"""

import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

from repro.analysis import thresholds
from repro.analysis.checks.base import Check, Result, Verdict
from repro.analysis.checks.divergence import Divergence
from repro.analysis.checks.reproduction import (
    COMPARED,
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    watched_replies,
)
from repro.analysis.oracles.comparison import quoted
from repro.analysis.oracles.evidence_score import weigh
from repro.analysis.oracles.noise import RECENT_PROMPTS
from repro.analysis.thresholds import OWN_ROUNDING, TIMES_NOISE, Precision, Shifts
from repro.core.events import Event, Scored
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Reply
from repro.workloads.features.trial import what_came
from repro.workloads.kit import probes

SIGNATURE = "reference"
WAITING, KEPT, LONGEST_PROMPT = 3, 256, 4096
UNUSUAL = re.compile(r"\ufffd|^<.*>$|^bytes:|^$")  # Implementations spell these tokens variously.
# The likeliest tokens at each position, and the token that was taken there.
Expected = list[tuple[dict[str, float], str]]


def spelling(token: str) -> str:
    """Some implementations keep a token's leading space, some mark it, and some drop it."""
    return "" if UNUSUAL.search(token) else token.strip(" \t\r\n\u2581\u0120\u010a") or " "


def by_spelling(top: dict[str, float]) -> dict[str, float]:
    ranked = sorted(top, key=top.__getitem__)
    return {spelling(token): top[token] for token in ranked if spelling(token)}


def expected_of(reply: Reply) -> Expected:
    tops = (sorted(by_spelling(top).items(), key=lambda each: -each[1]) for top in reply.top)
    return [(dict(top[:5]), reply.tokens[at]) for at, top in enumerate(tops)]


def shifts_from(reply: Reply, expected: Expected) -> Iterator[float]:
    """The median change of the likeliest tokens, at each position after the same tokens."""
    for at, (theirs, taken) in enumerate(expected[: len(reply.top)]):
        if (ours := by_spelling(reply.top[at])) and len(theirs) >= 3:
            lowest = min(reply.top[at].values())
            yield median(abs(ours.get(t, min(lowest, theirs[t])) - theirs[t]) for t in theirs)
        token = reply.tokens[at]
        if not spelling(taken) or (
            token != taken and (token.strip() != taken.strip() or at or not token.strip())
        ):
            return


def has_each_token(reply: Reply) -> bool:
    """If an entry is missing, the later ones stand at the wrong positions."""
    shown = (reply.completion_tokens or 0) - (reply.finish_reason == "stop")
    return len(reply.tokens) >= max(1, shown)


async def find_other_logprobs(server: Server, expected: Expected, limit: float) -> str | None:
    """`expected` holds the reference's logprobs, so the server must have the same model."""
    async for _, reply, _ in watched_replies(server, False):
        moved = max(shifts_from(reply, expected), default=0)
        if has_each_token(reply) and moved > limit:
            return f"logprobs differ from the reference's by {moved:.3f}"
    return None


class Comparison(NamedTuple):
    subject: Exchange
    scored: Scored
    shifts: Shifts | None  # It is None if our server gives no logprobs.


class Reference(Check):
    """The implementation given as `--reference` gives a greedy reply's tokens other logprobs.

    The shift is here the median change of the reference's five likeliest tokens, over up to 32
    tokens of a reply. It is a fault if {REFERENCE_OUTLIERS} prompts have a peak beyond
    {AGAINST_A_REFERENCE.peak} nats, or most of {DRIFTING_PROMPTS} or more have a mean beyond
    {AGAINST_A_REFERENCE.mean}. Two sides that agree like float32, and a quantised server, get the
    floors of `divergence`. It is `unknown` if the two count a prompt's tokens differently, and
    cannot tell which side is wrong.
    """

    name = "divergence/reference"
    kind = Divergence.kind

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._seen = OrderedDict[bytes, None]()
        self._comparisons = deque[Comparison](maxlen=KEPT)
        self._obstacle = "the reference scored too few replies"

    def boot(self) -> None:
        self.wanted: dict[int, Exchange] = {}

    def review(self, exchange: Exchange) -> None:
        request, reply = exchange.request, exchange.reply
        if not self.info.options.reference or len(self.wanted) >= WAITING or self.findings:
            return
        plain = (
            request.greedy
            and probes.is_plain(request)
            and not (request.features or request.verbatim)
        )
        usable = has_each_token(reply) or not (self.profile.logprobs or self.profile.raw_logprobs)
        short = (reply.prompt_tokens or 0) <= LONGEST_PROMPT and not isinstance(
            request.prompt, list
        )
        if exchange.is_subject and plain and usable and short and exchange.key not in self._seen:
            self.wanted[exchange.id], self._seen[exchange.key] = exchange, None
            if len(self._seen) > KEPT:
                self._seen.popitem(last=False)

    def on_event(self, event: Event) -> None:
        if not (isinstance(event, Scored) and (subject := self.wanted.pop(event.request, None))):
            return
        ours, theirs = subject.reply, event.reply
        if not any(theirs.top):
            self._obstacle = f"the reference gave no logprobs: {what_came(theirs)}"
        elif ours.prompt_tokens != theirs.prompt_tokens:
            self._obstacle = (
                f"a prompt has {ours.prompt_tokens} tokens here and {theirs.prompt_tokens} in the "
                "reference, so their tokenizers or chat templates differ"
            )
        elif (found := list(shifts_from(ours, expected_of(theirs)))) or not ours.tokens:
            shifts = Shifts(max(found), fmean(found)) if found else None
            self._comparisons.append(Comparison(subject, event, shifts))
            self._decide()

    def _limits(self) -> Shifts:
        noise = self.peer(Divergence).noise
        floor = thresholds.AGAINST_A_REFERENCE
        if noise.is_exact and self._comparisons[-1].scored.exact:
            floor = OWN_ROUNDING[Precision.EXACT]
        elif self.info.server.get("quantization"):
            floor = OWN_ROUNDING[Precision.UNMEASURED]
        pairs = zip(floor, TIMES_NOISE, noise.overall, strict=True)
        return Shifts(*(max(least, times * usual) for least, times, usual in pairs))

    def _decide(self) -> None:
        limits, every = self._limits(), list(self._comparisons)
        recent = every[-RECENT_PROMPTS:]

        def drifts(each: Comparison) -> bool:
            if each.shifts:
                return each.shifts.mean > limits.mean
            judged = Exchange(0, "", each.subject.request, each.scored.reply, 0)
            return weigh(each.subject, judged).firm

        wrong = [each for each in every if each.shifts and each.shifts.peak > limits.peak]
        if len(wrong) < thresholds.REFERENCE_OUTLIERS:
            wrong = list(filter(drifts, recent))
            if len(recent) < thresholds.DRIFTING_PROMPTS or 2 * len(wrong) <= len(recent):
                return
        worst = max(wrong, key=lambda each: each.shifts or Shifts(0, 0))
        ours, theirs = worst.subject.reply, worst.scored.reply
        how = (
            f"logprobs differ by up to {worst.shifts.peak:.2g} nats, where rounding explains "
            f"{limits.peak:.2g}"
            if worst.shifts
            else f"one says {quoted(ours.output)}, and the reference {quoted(theirs.output)}"
        )
        words = f"{len(wrong)} of {len(every)} replies disagree with the reference: {how}."
        self.report(worst.subject, f"{words} Either of the two may be the wrong one.", SIGNATURE)

    def results(self) -> list[Result]:
        return super().results() if self.info.options.reference else []

    def otherwise(self) -> tuple[Verdict, str]:
        if (count := len(self._comparisons)) < thresholds.DRIFTING_PROMPTS:
            return Verdict.UNKNOWN, self._obstacle
        if not (peaks := [each.shifts.peak for each in self._comparisons if each.shifts]):
            return Verdict.PASS, f"the reference finds the tokens of {count} replies likely"
        limit = self._limits().peak
        if max(peaks) > limit:
            return Verdict.UNKNOWN, "a reply stood out, too few to tell a fault from rounding"
        return (
            Verdict.PASS,
            f"{count} replies agree to {max(peaks):.2g} nats; {limit:.2g} are allowed",
        )

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause != SIGNATURE:
            return None
        subject = fault.subject
        scores = (
            e.reply for e in fault.events if isinstance(e, Scored) and e.request == subject.id
        )
        expected = expected_of(score) if (score := next(scores, None)) else []
        if not (peak := max(shifts_from(subject.reply, expected), default=0)):
            raise UncheckableError("there are no logprobs to hold against the reference's")
        return Reproduction(
            "A reply's logprobs differ from those of another implementation of the model.",
            partial(find_other_logprobs, expected=expected, limit=float(f"{peak / 2:.2g}")),
            reads=("logprobs", "usage"),
            watches=lambda exchange: exchange.key == subject.key,
            needs=(*COMPARED, "stream_options"),
            keeps_text=True,
        )
