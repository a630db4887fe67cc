"""A neighbour's features must neither change a plain request's text nor starve it.

The plain request is sent beside that neighbour, and beside the same neighbour without its features.
"""

from collections import Counter, deque
from functools import partial
from random import Random

from msgspec.structs import replace

from repro.analysis.checks.base import Check, Verdict
from repro.analysis.checks.divergence import Divergence
from repro.analysis.checks.reproduction import (
    COMPARED,
    RecordedFault,
    Reproduction,
    Server,
    watched_replies,
)
from repro.analysis.oracles.comparison import quoted, side_by_side
from repro.analysis.oracles.follow_up import (
    MAX_WAITING,
    ControlBatch,
    FollowUp,
    Priority,
    Steps,
    UnansweredError,
    again,
    ask,
)
from repro.analysis.thresholds import (
    NEIGHBOUR_CASES,
    NEIGHBOUR_PROMPTS,
    STARVED_FACTOR,
    STARVED_SECONDS,
    STARVED_TRIES,
    STEADY_REPLIES,
    STEADY_SHARE,
)
from repro.core.exchange import Exchange
from repro.core.record import RunInfo, Started
from repro.core.request import NEIGHBOUR, Request, choice_count
from repro.workloads.features import used_in
from repro.workloads.features.disconnects import seconds_of
from repro.workloads.features.trial import differ
from repro.workloads.kit import probes

BESIDE = "beside "
RECENT, EARLIER = 32, 8  # A neighbour began at most that many requests before the plain one.


def is_starved(seconds: float, usual: float) -> bool:
    return seconds > STARVED_FACTOR * usual + STARVED_SECONDS


async def find_changed_text(server: Server) -> str | None:
    async for _, reply, alone in watched_replies(server, True):
        if alone and differ(reply, alone):
            return f"a reply is {reply.output!r:.80}. Alone, it is {alone.output!r:.80}"
    return None


async def find_starvation(server: Server) -> str | None:
    async for _, reply, alone in watched_replies(server, True):
        if alone and is_starved(seconds_of(reply), seconds_of(alone)):
            return f"a reply takes {seconds_of(reply):.1f} s, and {seconds_of(alone):.1f} s alone"
    return None


class Neighbours(Check):
    """A feature in another request changes {NEIGHBOUR_CASES} of {NEIGHBOUR_PROMPTS} plain replies,
    and a plain neighbour none.

    It needs no logprobs, if batches leave the server's text unchanged. It is a `slowdown` if a
    plain request takes {STARVED_FACTOR} times as long and {STARVED_SECONDS} s more beside that
    feature, in {STARVED_TRIES} tries.
    """

    name = "divergence/neighbour"
    kind = Divergence.kind
    other_kinds = ("slowdown",)

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._featured = deque[Started](maxlen=RECENT)  # The latest requests with one feature.
        # These count the greedy replies, and apart the seeded ones, that had only plain neighbours.
        self._batched, self._changed = Counter[bool](), Counter[bool]()
        self._beside = 0
        self._tried: set[tuple[str, bool]] = set()

    def _is_steady(self, greedy: bool) -> bool:
        batched = self._batched[greedy]
        return batched >= STEADY_REPLIES and self._changed[greedy] <= STEADY_SHARE * batched

    def on_start(self, started: Started) -> None:
        request = started.request
        if len(request.features) == 1 and not (
            request.is_trial or started.kept or started.same_tools or started.control
        ):
            self._featured.append(started)

    def review(self, exchange: Exchange) -> None:
        request, first = exchange.request, exchange.first_run
        repeatable = request.greedy or "seed" in request.params
        if not (exchange.is_subject and first and repeatable) or exchange.foreign_traffic:
            return
        changed = differ(exchange.reply, first.reply)
        if request.tag != NEIGHBOUR:
            if not (exchange.alone or self._featured):
                self._batched[request.greedy] += 1
                self._changed[request.greedy] += changed
            return
        near = [each.request for each in self._featured if each.id >= exchange.id - EARLIER]
        if not near:
            return
        self._beside += 1
        # Other checks judge a greedy reply that has logprobs.
        changed &= self._is_steady(request.greedy) and not (
            request.greedy and exchange.reply.tokens
        )
        slow = exchange.company <= 3 and is_starved(
            seconds_of(exchange.reply), seconds_of(first.reply)
        )
        untried = [each for each in near if (each.features[0], changed) not in self._tried]
        if not changed:
            untried = [each for each in untried if not any(f.costly for f in used_in(each))]
        if (changed or slow) and untried and self.follow_ups.count(Priority.SUSPECT) < MAX_WAITING:
            neighbour = replace(untried[-1], hang_up_chunks=None, wait=0)
            self._tried.add((neighbour.features[0], changed))
            steps = (self._compare_texts if changed else self._compare_times)(exchange, neighbour)
            self.follow_ups.open(self.name, exchange, steps, Priority.SUSPECT)

    def _twin(self, neighbour: Request) -> Request:
        """A plain request that makes as much work as the neighbour does."""
        tokens = neighbour.max_tokens * choice_count(
            neighbour.params | {"prompt": neighbour.prompt}
        )
        plain = probes.long_reply(
            self.profile, Random(0), "twin", max(1, tokens), neighbour.prompt_estimate
        )
        return replace(plain, logprobs=0)

    def _send_with(self, neighbour: Request, request: Request, together: bool) -> Steps[Exchange]:
        if not together:
            yield ControlBatch("the neighbour", [neighbour])
            return (yield from ask("after it", request))
        both = yield ControlBatch("with a neighbour", [neighbour, request])
        if not (own := max(both, key=lambda each: each.request.tag == NEIGHBOUR)).completed:
            raise UnansweredError
        return own

    def _compare_texts(self, subject: Exchange, neighbour: Request) -> FollowUp:
        rng, together, cases = Random(subject.id), not subject.alone, []
        make = probes.long_reply if subject.request.greedy else probes.seeded
        others = (make(self.profile, rng, NEIGHBOUR, 24) for _ in range(1, NEIGHBOUR_PROMPTS))
        for request in (replace(each, cold=True, logprobs=0) for each in (again(subject), *others)):
            yield from self._send_with(self._twin(neighbour), request, False)
            alone = yield from ask("alone", request)
            plain = yield from self._send_with(self._twin(neighbour), request, together)
            featured = yield from self._send_with(neighbour, request, together)
            cases += [(featured, alone)] * differ(featured.reply, alone.reply)
            if not cases or differ(plain.reply, alone.reply):
                return
        if len(cases) >= NEIGHBOUR_CASES:
            name, (featured, alone) = neighbour.features[0], cases[0]
            words = (
                f"{'Beside' if together else 'After'} a request with `{name}`, {len(cases)} of "
                f"{NEIGHBOUR_PROMPTS} plain replies changed, and with a plain one none did: "
                f"{quoted(featured.reply.output)} in place of {quoted(alone.reply.output)}."
            )
            diff = side_by_side(featured, alone, ("with that neighbour", "alone"))
            self.report(featured, words, BESIDE + name, reply_diff=diff)

    def _compare_times(self, subject: Exchange, neighbour: Request) -> FollowUp:
        for _ in range(STARVED_TRIES):
            featured = yield from self._send_with(neighbour, again(subject), True)
            plain = yield from self._send_with(self._twin(neighbour), again(subject), True)
            slow, usual = seconds_of(featured.reply), seconds_of(plain.reply)
            if not is_starved(slow - featured.lag, usual):
                return
        name = neighbour.features[0]
        words = (
            f"Beside a request with `{name}`, a plain one takes {slow:.1f} s, and beside another "
            f"plain one {usual:.1f} s. That held in {STARVED_TRIES} of {STARVED_TRIES} tries."
        )
        self.report(featured, words, BESIDE + name, kind="slowdown")

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._beside:
            return Verdict.UNKNOWN, "no plain request ran beside one with a feature"
        if not (self._is_steady(greedy=True) or self.profile.logprobs):
            return Verdict.UNKNOWN, "the server is not known to give the same text in a batch"
        return Verdict.PASS, f"{self._beside:,} plain replies were unharmed by their neighbours"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if not fault.cause.startswith(BESIDE):
            return None
        subject, words = fault.subject, "A plain request {} by its neighbour's features."
        return Reproduction(
            words.format("is changed" if fault.diff else "is starved"),
            partial(find_changed_text if fault.diff else find_starvation),
            watches=lambda exchange: exchange.key == subject.key,
            controls_per_watched=1,
            needs=COMPARED,
            keeps_sampling=True,
            keeps_text=True,
        )
