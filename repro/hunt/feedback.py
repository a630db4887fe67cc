"""Gathers the signals that a case draws from a server. All of them are seen from outside it.

A signal is a kind, a colon and a digest. It keeps no text, since a log may quote a prompt.
"""

import math
import re
from collections import Counter, deque
from collections.abc import Container, Iterator
from itertools import combinations
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from repro.analysis.checks.base import Check
from repro.analysis.oracles.follow_up import Priority
from repro.analysis.signatures import generalise
from repro.core.events import Sample
from repro.core.exchange import Exchange
from repro.core.record import Item
from repro.core.reply import Outcome
from repro.monitors.logs.lines import QUOTES_A_REQUEST
from repro.runner.run import Run

# What a new signal of each kind is worth. Those that the server itself gave away count the most.
WORTH = {
    "suspicion": 20.0,  # A check asked for controls.
    "nearness": 6.0,  # How near a check came to failing.
    "log": 6.0,  # A log template.
    "error": 4.0,  # An error's text.
    "scheduler": 3.0,  # Preemptions, accepted drafts, the queue and the cache's use.
    "shape": 1.0,  # The cached share, the batch's size, the lengths and the finish reason.
    "feature": 0.5,  # A feature in one such situation.
    "pair": 0.2,  # Two features in one request, or in flight together.
}
AFTER_A_DISCONNECT = "after a disconnect"
EDGES = ("tiny", "boundary")  # These tags mark prompts of a telling length.
TEMPLATE_WORDS, MOST_LINES, MOST_TEMPLATES = 5, 400, 4
MOST_EXCHANGES, MOST_PAIRED, NEAR_AN_EDGE = 1024, 96, 9
_WORD = re.compile(r"(?<![\w'\"-])[A-Za-z_]{3,}(?![\w'\"-])")


def kind_of(signal: str) -> str:
    return signal.partition(":")[0]


def _signal(kind: str, *facts: object) -> str:
    return f"{kind}:{xxh3_64_hexdigest(repr(facts).encode())[:10]}"


def _size(number: float) -> int:
    """Puts small numbers in classes of their own, and larger ones by their power of two."""
    return int(number) if number <= 4 else 2 + int(number).bit_length()


class Observation(NamedTuple):
    """What one case drew from the server."""

    new: set[str]  # The signals that no case had drawn.
    served: list[Exchange]  # Its requests that got a token.
    seconds: float  # The time for which any of its requests was in flight.
    # Its traffic of each kind in which a rare fault could show, such as seeded repeats.
    exposure: dict[str, int]


class Observer:
    """Listens to a run. `take` returns what it has seen since the last call."""

    def __init__(self, run: Run, workloads: Container[str]) -> None:
        """Only the requests of these workloads belong to a case."""
        self._run, self._workloads = run, workloads
        self._signals: set[str] = set()
        self._exchanges = deque[Exchange](maxlen=MOST_EXCHANGES)
        self._comparisons: list[tuple[Exchange, str]] = []
        self._lines: list[str] = []
        self._metrics: dict[str, float] = {}

    def attach(self) -> None:
        run = self._run
        run.on_log = self._note_lines
        run.listeners.append(self._note)
        run.on_exchange.append(self._note_exchange)
        for check in run.checks.checks:
            check.on_nearness = self._note_nearness

    def _note(self, item: Item) -> None:
        if isinstance(item, Sample) and item.source == "metrics":
            self._signals.update(self._of_metrics(item.values))
            self._metrics = item.values

    def _note_exchange(self, exchange: Exchange) -> None:
        if exchange.control:
            return
        self._signals.update(self._of_exchange(exchange))
        if exchange.workload in self._workloads:
            self._exchanges.append(exchange)

    def _seconds_in_flight(self) -> float:
        seconds, reached = 0.0, float("-inf")
        for exchange in sorted(self._exchanges, key=lambda each: each.began):
            seconds += max(0, exchange.ended - max(reached, exchange.began))
            reached = max(reached, exchange.ended)
        return seconds

    def _exposure(self) -> dict[str, int]:
        """A reply counts with its tokens for each comparison of it, and for its circumstances."""
        own, found = set(self._exchanges), Counter[str]()
        left = min((e.ended for e in own if e.reply.outcome is Outcome.CANCELLED), default=math.inf)
        for subject, what in self._comparisons:
            circumstances = {
                AFTER_A_DISCONNECT: left <= subject.ended,
                "with a feature": bool(subject.request.features),
                f"tagged {subject.request.tag}": subject.request.tag in EDGES,
            }
            kinds = [str(what), *(name for name, holds in circumstances.items() if holds)]
            found.update(dict.fromkeys(kinds if subject in own else (), subject.reply.generated))
        # A crash or a hang needs no comparison, and is likeliest where a server has to clean up.
        found[AFTER_A_DISCONNECT] += sum(left <= each.began for each in own)
        found["failed beside others"] = sum(
            e.reply.outcome is Outcome.ERROR and not e.alone for e in own
        )
        return dict(+found)

    def take(self, seen: set[str]) -> Observation:
        signals, self._signals = self._signals, set()
        signals.update(self._of_overlaps())
        templates = {_signal("log", *_WORD.findall(line)[:TEMPLATE_WORDS]) for line in self._lines}
        # A line that quotes made-up text has a new template each time, so a case gets only a few.
        new = signals - seen | set(sorted(templates - seen)[:MOST_TEMPLATES])
        served = [exchange for exchange in self._exchanges if exchange.reply.chunk_ms]
        observation = Observation(new, served, self._seconds_in_flight(), self._exposure())
        for gathered in (self._exchanges, self._comparisons, self._lines):
            gathered.clear()
        return observation

    def _note_lines(self, lines: list[str]) -> None:
        room = max(0, MOST_LINES - len(self._lines))
        self._lines += [line[:300] for line in lines[:room] if not QUOTES_A_REQUEST.search(line)]

    def _note_nearness(self, check: Check, subject: Exchange, what: str, shift: float) -> None:
        if subject.workload in self._workloads:
            self._comparisons.append((subject, what))
        level = round(math.log(max(shift, 1e-4), 3))
        self._signals.add(_signal("nearness", check.name, what, level, subject.request.tag))

    def _of_exchange(self, exchange: Exchange) -> Iterator[str]:
        request, reply, profile = exchange.request, exchange.reply, self._run.info.profile
        prompt, cached = reply.prompt_tokens or 0, reply.cached_tokens or 0
        ending, batch = (reply.outcome, reply.finish_reason), _size(exchange.company)
        share = math.ceil(4 * cached / max(1, prompt)) if exchange.hit else 0
        computed = prompt - cached
        block = (profile and profile.cache_block) or 1
        crossed = (prompt + reply.generated) // block > prompt // block
        yield _signal("shape", request.tag, ending, share, min(batch, 3), request.stream)
        yield _signal("shape", _size(prompt), batch)
        yield _signal("shape", "computed", min(computed, NEAR_AN_EDGE), bool(share), exchange.alone)
        yield _signal("shape", "edge", min(prompt % block, NEAR_AN_EDGE), crossed, bool(share))
        yield _signal("shape", "reply", _size(reply.generated), ending, bool(reply.text))
        if said := reply.error or reply.malformed:
            yield _signal("error", reply.status, *_WORD.findall(generalise(said))[:8])
        for name in request.features:
            yield _signal("feature", name, ending, bool(share), exchange.alone)
        for pair in combinations(sorted(request.features), 2):
            yield _signal("pair", *pair)
        for follow_up in self._run.checks.pending:
            if follow_up.subject == exchange.id and follow_up.priority > Priority.ROUTINE:
                yield _signal("suspicion", follow_up.name, request.tag, share, batch)

    def _of_overlaps(self) -> Iterator[str]:
        using = [each for each in self._exchanges if each.request.features]
        for one, other in combinations(using[-MOST_PAIRED:], 2):
            if one.began < other.ended and other.began < one.ended:
                names = sorted((one.request.features[0], other.request.features[0]))
                yield _signal("pair", "in flight", *names)

    def _of_metrics(self, now: dict[str, float]) -> Iterator[str]:
        gains = {name: value - self._metrics.get(name, value) for name, value in now.items()}
        if (preempted := gains.get("preemptions", 0)) > 0:
            yield _signal("scheduler", "preempted", _size(preempted), _size(now.get("running", 0)))
        if gains.get("drafted", 0) > 0:
            yield _signal(
                "scheduler", "accepted", round(8 * gains.get("accepted", 0) / gains["drafted"])
            )
        load = _size(now.get("running", 0)), now.get("waiting", 0) > 0
        yield _signal("scheduler", *load, int(4 * now.get("kv_usage", 0)))
