"""Asks a server for more of whatever it has just served more of than ever before.

Many bugs lie past a threshold, such as a batch size, a position or a full cache. Small random edits
seldom get that far, so each record is followed by a case of several times its size.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from repro.core.exchange import Exchange
from repro.hunt.cases import LONGEST_PROMPT, LONGEST_REPLY, MOST_COPIES, OWN_TOPIC, Case, Step

FACTOR = 4
RECORD_MARGIN = 1.3  # A peak is a record if it is this many times the last one.
LONGEST_SECONDS = 10  # A case grows by less than the factor if it would then take longer.
OVERLAPPING_REPLY = 64  # Replies of this length still run when the last prompt has been prefilled.
TOKENS_PER_COPY = 200  # To fill a cache, n prompts of n times this many tokens are sent.


def _most_at_once(served: Sequence[Exchange], size: Callable[[Exchange], int]) -> int:
    """A stream counts from its first token, since until then it may only have been in a queue."""
    changes = []
    for each in served:
        waited = each.reply.chunk_ms[0] / 1000 if each.request.stream else 0
        changes += [(each.began + waited, size(each)), (each.ended, -size(each))]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _prompt(exchange: Exchange) -> int:
    return exchange.reply.prompt_tokens or exchange.request.prompt_estimate


def _batch_of(requests: int) -> Step:
    return Step(topic=OWN_TOPIC, copies=min(MOST_COPIES, requests), reply=OVERLAPPING_REPLY)


def _holding(tokens: int) -> Step:
    copies = min(MOST_COPIES, max(3, math.isqrt(tokens // TOKENS_PER_COPY)))
    each = min(LONGEST_PROMPT, math.ceil(tokens / copies))
    return Step(topic=OWN_TOPIC, copies=copies, tokens=each, reply=OVERLAPPING_REPLY, forced=True)


class Dimension(NamedTuple):
    served: Callable[[Sequence[Exchange]], int]  # How much of it the server has served.
    asked: Callable[[Step], int]  # How much of it a step asks for.
    step_for: Callable[[int], Step]  # A plain step that asks for so much.


DIMENSIONS = {
    "batch size": Dimension(
        lambda served: _most_at_once(served, lambda _: 1), lambda step: step.copies, _batch_of
    ),
    "cache use": Dimension(
        lambda served: _most_at_once(served, lambda each: _prompt(each) + each.reply.generated),
        lambda step: step.copies * step.tokens,
        _holding,
    ),
    "prompt length": Dimension(
        lambda served: max(map(_prompt, served), default=0),
        lambda step: step.tokens,
        lambda tokens: Step(tokens=min(LONGEST_PROMPT, tokens)),
    ),
    "reply length": Dimension(
        lambda served: max((each.reply.generated for each in served), default=0),
        lambda step: step.reply,
        lambda tokens: Step(reply=min(LONGEST_REPLY, tokens), forced=True),
    ),
}


class Growth:
    """Keeps one boot's records. It adds a dimension to `ended` once that has stopped growing."""

    def __init__(self, ended: set[str]) -> None:
        self._ended = ended
        self._records = dict.fromkeys(DIMENSIONS, 0)
        self._due: dict[str, tuple[float, Case]] = {}  # Each has the seconds that it may take.

    def next_case(self) -> tuple[str, Case] | None:
        """Returns the quickest case that is due, after the name of its dimension."""
        if not (name := min(self._due, key=lambda each: self._due[each][0], default=None)):
            return None
        # The case may kill the server, and must not come again then. A new record undoes this.
        self._ended.add(name)
        return name, self._due.pop(name)[1]

    def note(self, served: Sequence[Exchange], seconds: float, grown_in: str | None) -> None:
        """Takes the requests of any case that got a token, and the time that the case took."""
        factor = min(FACTOR, LONGEST_SECONDS / max(seconds, 1e-3))
        for name, dimension in DIMENSIONS.items():
            peak = dimension.served(served)
            is_open = name == grown_in or name not in self._ended
            if is_open and factor > RECORD_MARGIN and peak > RECORD_MARGIN * self._records[name]:
                self._records[name] = peak
                self._ended.discard(name)
                self._due[name] = factor * seconds, (dimension.step_for(math.ceil(factor * peak)),)
