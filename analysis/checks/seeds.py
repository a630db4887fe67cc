"""`divergence` of a seeded request: from the same seed and logprobs, another token is drawn.

Two replies split where they draw different tokens after the same ones.
"""

from functools import partial

from msgspec.structs import replace

from repro.analysis.checks.base import CROWDED, Check, Verdict
from repro.analysis.checks.divergence import Divergence
from repro.analysis.checks.reproduction import (
    COMPARED,
    RecordedFault,
    Reproduction,
    Server,
    watched_replies,
)
from repro.analysis.oracles.comparison import (
    compare,
    first_difference,
    quoted,
    shifts,
    side_by_side,
    splits,
    top_logprobs_at,
)
from repro.analysis.oracles.follow_up import FollowUp, Priority, again, ask
from repro.analysis.thresholds import DRAWS_A_SPLIT, SEED_SPLITS, SPLIT_CHANCE, UNLIKELY_DRAWS
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.reply import Reply

MOST_FOLLOW_UPS, LONE_TRIES, LONE_TOKENS = 3, 10, 160


def chance_of_a_split(reply: Reply, earlier: Reply) -> float:
    """A shift of x nats moves the border between two tokens by at most about x."""
    return sum(shifts(reply, earlier))


async def find_other_draw(server: Server) -> str | None:
    async for _, reply, control in watched_replies(server, True):
        if not (control and reply.tokens and control.tokens):
            raise RuntimeError("the server gives no logprobs")
        if splits(reply, control) and chance_of_a_split(reply, control) <= SPLIT_CHANCE:
            at = first_difference(reply.output, control.output) or 0
            return f"a reply goes on with {reply.output[at:]!r:.40} for {control.output[at:]!r:.40}"
    return None


def _is_seeded(seed: object) -> bool:
    """To vLLM, -1 asks for a random seed. So does any number with its last 32 bits to llama.cpp."""
    return isinstance(seed, int) and seed % 2**32 != 2**32 - 1


class SeededSampling(Check):
    """More than {SEED_SPLITS} seeded repeats draw another token from the same probabilities.

    One of them must have run in isolation, and the server must have shown that it honours seeds.
    """

    name = "divergence/seed"
    kind = Divergence.kind

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._pairs = self._splits = self._unexplained = 0
        self._lone_splits = self._unlikely_draws = 0  # These count only pairs that both ran alone.
        self._expected = 0.0  # The number of splits that rounding alone would cause.
        # The last unexplained split between two isolated runs.
        self._lone: tuple[Exchange, Exchange, int] | None = None
        self._crowded = False
        self._follow_ups_opened = 0

    def review(self, exchange: Exchange) -> None:
        request, earlier = exchange.request, exchange.first_run
        if not (exchange.is_subject and request.logprobs) or request.greedy:
            return
        if exchange.parent and exchange.parent.key == exchange.key and exchange.parent.alone:
            earlier = exchange.parent  # Without a cold switch, it was cached alike.
        if earlier and _is_seeded(request.params.get("seed")):
            self._crowded |= exchange.foreign_traffic
            split = self._add_pair(exchange, earlier)
            # With speculative decoding, a batch may use the random numbers differently. So at least
            # one split must happen alone.
            due = self._follow_ups_opened < MOST_FOLLOW_UPS and not (
                self.follow_ups.pending or self._ignores_seeds
            )
            if split and due:
                self._follow_ups_opened += 1
                self.follow_ups.open(
                    self.name, exchange, self._follow_up(exchange), Priority.SUSPECT
                )

    def _add_pair(self, exchange: Exchange, earlier: Exchange) -> bool:
        """Counts the pair, and returns whether it is an unexplained split not yet reported."""
        found = compare(exchange.reply, earlier.reply)
        if exchange.foreign_traffic or not found.positions or not exchange.reply.output:
            return False
        split, chance = (
            splits(exchange.reply, earlier.reply),
            chance_of_a_split(exchange.reply, earlier.reply),
        )
        self.on_nearness(self, exchange, "seed", chance)
        self._pairs += 1
        self._splits += split
        if alone := exchange.alone and earlier.alone:
            agreed = range(len(found.positions) - 1)
            self._unlikely_draws += sum(_is_unlikely(earlier, at) for at in agreed)
            self._lone_splits += split
        if chance > SPLIT_CHANCE:
            return False
        self._expected += chance
        self._unexplained += split
        if split and alone:
            self._lone = exchange, earlier, len(found.positions)
        if self._lone and self._is_proven:
            lone, self._lone = self._lone, None
            self._report_fault(*lone)
            return False
        return split

    @property
    def _honours_seeds(self) -> bool:
        return self._unlikely_draws >= UNLIKELY_DRAWS + DRAWS_A_SPLIT * self._lone_splits

    @property
    def _ignores_seeds(self) -> bool:
        return self._lone_splits >= 4 and self._unlikely_draws < self._lone_splits

    @property
    def _is_proven(self) -> bool:
        return self._honours_seeds and self._unexplained > SEED_SPLITS + 10 * self._expected

    def _follow_up(self, subject: Exchange) -> FollowUp:
        request = replace(again(subject), max_tokens=LONE_TOKENS + self.profile.reasoning_tokens)
        known, earlier = len(self.findings), (yield from ask("alone", request))
        for attempt in range(1, LONE_TRIES + 1):
            later = yield from ask(f"alone again, {attempt}", request)
            self._add_pair(later, earlier)
            if len(self.findings) > known or self._ignores_seeds:
                return
            earlier = later

    def _report_fault(self, exchange: Exchange, earlier: Exchange, token: int) -> None:
        ours, theirs = exchange.reply.output, earlier.reply.output
        start = max(0, (first_difference(ours, theirs) or 0) - 30)
        words = (
            f"At token {token}, a seeded request drew another token than in its run before, from "
            f"the same probabilities: {quoted(ours, start)} in place of {quoted(theirs, start)}. "
            f"{self._splits} of {self._pairs} repeats split, on a server that honours seeds."
        )

        def shows(other: Exchange) -> bool:
            """Either of the two may be the wrong one, so another reply must differ from both."""
            pair = exchange, earlier
            return all(other.key == e.key and splits(other.reply, e.reply) for e in pair)

        reply_diff = side_by_side(exchange, earlier, ("with the same seed", "its run before"))
        self.report(exchange, words, "seed", shows, reply_diff=reply_diff)

    def otherwise(self) -> tuple[Verdict, str]:
        if not self.profile.logprobs:
            return Verdict.UNKNOWN, "the server gives no logprobs"
        if not self._pairs:
            return Verdict.UNKNOWN, CROWDED if self._crowded else "no seeded request was repeated"
        count = f"{self._splits} of {self._pairs} seeded repeats split"
        if self._lone_splits and not self._honours_seeds:
            return Verdict.UNKNOWN, f"{count}, so the server may ignore seeds"
        if not self._honours_seeds:
            return Verdict.UNKNOWN, "the seeded repeats were too few, or their draws too certain"
        if self._unexplained:
            return Verdict.UNKNOWN, f"{count}, too few of them alone to judge by"
        return Verdict.PASS, count + ", each where rounding explains it" * bool(self._splits)

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause != "seed":
            return None
        key = fault.subject.key
        return Reproduction(
            "From the same seed and the same probabilities, another token is drawn.",
            partial(find_other_draw),
            reads=("logprobs",),
            watches=lambda exchange: exchange.key == key,
            controls_per_watched=1,
            needs=COMPARED,
            keeps_sampling=True,
        )


def _is_unlikely(exchange: Exchange, at: int) -> bool:
    top = top_logprobs_at(exchange.reply, at)
    return bool(top) and top[exchange.reply.tokens[at]] < max(top.values())
