"""`leak`: a reply holds the code word of another conversation."""

import math
from collections import OrderedDict
from functools import partial

from repro.analysis.checks.base import Check, FaultKind, Verdict
from repro.analysis.checks.reproduction import RecordedFault, Reproduction, Server, next_round
from repro.analysis.oracles.comparison import quoted
from repro.analysis.thresholds import LEAK_CHANCE
from repro.core.exchange import Exchange
from repro.core.record import RunInfo, Started
from repro.core.reply import Reply
from repro.workloads.text import codewords
from repro.workloads.text.codewords import CODE_WORD

REMEMBERED = 2000


def foreign_code_words(reply: Reply, asked: object) -> list[str]:
    """The code words in a reply that are not in what it was `asked`."""
    words = dict.fromkeys(CODE_WORD.findall(reply.output))
    return [word for word in words if word not in str(asked)]


async def find_leak(server: Server) -> str | None:
    while replies := await next_round(server):
        planted = str([request for request, _ in replies])
        for request, reply in replies:
            for word in foreign_code_words(reply, request):
                if word in planted:
                    return f"a reply holds {word}, which only another request was told"
    return None


class Leak(Check):
    """A reply holds another conversation's code word, which chance explains less than
    {LEAK_CHANCE:.2%} of the time.

    It passes only if the model has shown that it can recall its own code word.
    """

    name = "leak"
    kind = FaultKind(
        "leak",
        rank=50,
        happened="The server leaked one conversation into another",
        grounds="The code word is one of 2.3 million, and this conversation was never told it.",
    )

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._planted = OrderedDict[str, int]()  # The last request that held each code word.
        # The code words that replies held without being told them.
        self._untold: dict[str, None] = {}
        self._expected = 0.0
        self._leaked: set[str] = set()
        self._judged = 0
        self._recalled = False  # The model has written out a code word of its own conversation.

    def on_start(self, started: Started) -> None:
        if word := started.request.code_word:
            self._planted.pop(word, None)
            self._planted[word] = started.id
            if len(self._planted) > REMEMBERED:
                self._planted.popitem(last=False)

    def _foreign(self, exchange: Exchange) -> list[str]:
        request = exchange.request
        asked = request.code_word, request.messages, request.prompt
        return foreign_code_words(exchange.reply, asked)

    def _shows(self, exchange: Exchange) -> bool:
        return any(word in self._planted for word in self._foreign(exchange))

    def review(self, exchange: Exchange) -> None:
        said = exchange.reply.output
        self._judged += bool(said and len(self._planted) > 1)
        if "-" not in said:
            return
        own = exchange.request.code_word
        self._recalled |= exchange.is_subject and bool(own) and own in said
        for word in self._foreign(exchange):
            if word not in self._untold:
                self._expected += len(self._planted) / codewords.COUNT
                self._untold[word] = None
                if len(self._untold) > REMEMBERED:
                    del self._untold[next(iter(self._untold))]
            if word in self._planted:
                if len(self._leaked) < REMEMBERED:
                    self._leaked.add(word)
                if _at_least(len(self._leaked), self._expected) < LEAK_CHANCE:
                    self._report_fault(exchange, word)

    def _report_fault(self, exchange: Exchange, word: str) -> None:
        said = exchange.reply.output
        words = (
            f"A reply holds {word}, the code word of another conversation (request "
            f"{self._planted[word]}): {quoted(said, max(0, said.find(word) - 60))}."
        )
        self.report(exchange, words, "another's code word", self._shows)

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._judged:
            return Verdict.UNKNOWN, "fewer than two conversations had a code word"
        if self._leaked:
            return Verdict.UNKNOWN, "a reply held another's code word, which may have been a guess"
        if not self._recalled:
            return Verdict.UNKNOWN, "the model never recalled a code word, so it could leak none"
        return Verdict.PASS, f"no other conversation's code word in {self._judged:,} replies"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        return Reproduction("A reply holds the code word of another request.", partial(find_leak))


def _at_least(count: int, expected: float) -> float:
    """Bounds the chance of `count` or more Poisson events, by Chernoff or else by the mean."""
    if count <= expected:
        return 1
    bound = math.exp(count - expected + count * math.log(expected / count))
    return min(bound, expected)
