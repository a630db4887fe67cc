"""`divergence` of a seeded request: with the same seed and the same odds, another token is drawn."""

import math

from analysis.checks.base import CROWDED, Check, Verdict, quoted
from analysis.comparison import compare, odds_at, parting
from analysis.exchanges import Exchange
from analysis.record import RunInfo

CHANCE = 0.01  # A pair counts if its rounding noise would flip a draw less often than this.
CASES = 2  # More than this are needed.
# A server that ignores seeds agrees on about one nat of chance before each split.
HONOURED_NATS, NATS_A_SPLIT = 15, 5


class Seeds(Check):
    name = "divergence/seed"

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._pairs = self._splits = self._excused = 0
        self._agreed_nats = self._expected = 0.0
        self._unexplained = 0
        self._crowded = False

    def review(self, exchange: Exchange) -> None:
        request, earlier = exchange.request, exchange.parent
        if not (exchange.is_subject and earlier and "seed" in request.params) or request.greedy:
            return
        if not (
            exchange.alone and earlier.alone and request.logprobs and earlier.key == exchange.key
        ):
            return
        self._crowded |= exchange.crowded
        found = compare(exchange.reply, earlier.reply)
        if exchange.crowded or not found.positions:
            return
        # A shift of x nats moves the border between two tokens by at most about x.
        chance = sum(position.shift for position in found.positions)
        self._pairs += 1
        self._splits += found.split
        self._agreed_nats += sum(_doubt(earlier, at) for at in range(len(found.positions) - 1))
        if chance > CHANCE:
            self._excused += found.split
            return
        self._expected += chance
        self._unexplained += found.split
        if found.split and self._honoured and self._unexplained > CASES + 10 * self._expected:
            self._accuse(exchange, earlier, len(found.positions))

    @property
    def _honoured(self) -> bool:
        return self._agreed_nats > max(HONOURED_NATS, NATS_A_SPLIT * self._splits)

    def _accuse(self, exchange: Exchange, earlier: Exchange, token: int) -> None:
        ours, theirs = exchange.reply.said, earlier.reply.said
        start = max(0, (parting(ours, theirs) or 0) - 30)
        words = (
            f"A seeded request drew another token than its first run at token {token}, from the "
            f"same probabilities: {quoted(ours, start)} in place of {quoted(theirs, start)}. "
            f"{self._splits} of {self._pairs} repeats split, on a server that honours seeds."
        )

        def shows(other: Exchange) -> bool:
            return other.key == earlier.key and compare(other.reply, earlier.reply).split

        self.report(exchange, words, "seed", shows)

    def otherwise(self) -> tuple[Verdict, str]:
        if not self.profile.logprobs:
            return Verdict.UNKNOWN, "the server gives no logprobs"
        if not self._pairs:
            return Verdict.UNKNOWN, CROWDED if self._crowded else "no seeded request was repeated"
        if self._splits:
            count = f"{self._splits} of {self._pairs} seeded repeats split"
            if self._excused == self._splits:
                return Verdict.UNKNOWN, f"{count}, which the server's rounding may explain"
            why = "too few to judge by" if self._honoured else "so the server may ignore seeds"
            return Verdict.UNKNOWN, f"{count}, {why}"
        return Verdict.PASS, f"{self._pairs} seeded requests repeated their first run"


def _doubt(exchange: Exchange, at: int) -> float:
    """The surprise of drawing this token again by chance. Top-k and top-p may cut the tail."""
    odds = odds_at(exchange.reply, at)
    return min(math.log(4), -(odds.get(exchange.reply.tokens[at]) or 0))
