"""`resource_leak`: what the server holds while idle keeps growing."""

from collections import deque
from itertools import pairwise
from random import Random

from msgspec.structs import replace

from analysis.aftermath import Aftermath, Scope
from analysis.checks.base import CROWDED, Check, Verdict
from analysis.exchanges import Exchange
from analysis.inquiry import Inquiry, Probe, Steps, Urgency, again, ask
from analysis.record import Item
from monitors.types import Event
from workloads import probes
from workloads.types import CANARY, Profile, Request

RISES = 3
GAUGES = {
    "kv_usage": "KV cache in use",
    "running": "requests counted as running",
    "waiting": "requests counted as waiting",
}
SETTLE_SECONDS = 3
WARM_UP = 1 / 3  # Of the run.
LEAST_MIB, LEAST_SHARE = 32, 0.05  # Of growth after the warm-up.
ROUNDS, BATCHES, AT_ONCE = 4, 4, 4
KEEPS_PACE = 0.25  # Of the run's own growth for the same work.
TRIAL_EVERY = 600


def _traffic(profile: Profile, seed: str) -> list[Request]:
    """New prompts, since a leak may be of one entry for each; and half of them are abandoned."""
    rng = Random(seed)
    requests = [probes.essay(profile, rng, "leak_trial", 24, 24) for _ in range(AT_ONCE)]
    return [
        replace(request, logprobs=0, max_tokens=64, hang_up_chunks=1)
        if number % 2
        else replace(request, logprobs=0, max_tokens=24)
        for number, request in enumerate(requests)
    ]


def _is_idle_reading(exchange: Exchange) -> bool:
    return exchange.request.tag == CANARY and exchange.completed and exchange.alone


class Gauges(Check):
    """Cache use and request counts return to where they were when nothing runs.

    They are read after a canary, as some servers update them only in a step. Blocks that are only
    kept for the prefix cache do not count as in use.
    """

    name = "resource_leak/gauges"

    def boot(self) -> None:
        # By gauge: its idle readings since it last fell, each above the one before.
        self._rising: dict[str, deque[float]] = {}
        self._readings = 0
        self._crowded = self._reported = False
        self._tried_at: dict[str, float] = {}

    def review(self, exchange: Exchange) -> None:
        if not _is_idle_reading(exchange) or not GAUGES.keys() & exchange.after.keys():
            return
        self._crowded |= exchange.crowded
        self._readings += 1
        for gauge in GAUGES.keys() & exchange.after.keys():
            level, rising = exchange.after[gauge], self._rising.setdefault(gauge, deque(maxlen=64))
            if exchange.crowded or (rising and level < rising[-1]):
                rising.clear()
            if not rising or level > rising[-1]:
                rising.append(level)
        grown = [gauge for gauge in GAUGES if len(self._rising.get(gauge, ())) > 1]
        if grown and not (exchange.control or self.docket.cases or self._reported):
            if self._tried_at.get(grown[0]) != self._rising[grown[0]][-1]:
                self.docket.open(
                    self.name, exchange, self._inquire(exchange, grown[0]), Urgency.SUSPECT
                )

    def _inquire(self, canary: Exchange, gauge: str) -> Inquiry:
        rising = self._rising[gauge]
        for number in range(1, RISES + 1):
            if len(rising) > RISES or len(rising) < 2:
                break
            yield Probe(f"traffic, {number}", _traffic(self.profile, f"{canary.id}/{number}"))
            yield from ask(f"idle, {number}", replace(again(canary), wait=0.3))
        if len(rising) > RISES:
            yield from ask("settled", replace(again(canary), wait=SETTLE_SECONDS))
        self._tried_at[gauge] = rising[-1]
        if len(rising) > RISES:
            self._reported = True
            shown = (f"{n:.2%}" if gauge == "kv_usage" else f"{n:.0f}" for n in list(rising)[-5:])
            words = f"With nothing running, the {GAUGES[gauge]} only grew: {', '.join(shown)}."
            self.report(canary, words, gauge, aftermath=Aftermath(Scope.EVERYONE))

    def otherwise(self) -> tuple[Verdict, str]:
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        if self._readings <= RISES:
            return Verdict.UNKNOWN, "the metrics gave too few readings of cache use or requests"
        if any(len(rising) > 1 for rising in self._rising.values()):
            return Verdict.UNKNOWN, "an idle reading rose, but did not keep rising"
        return Verdict.PASS, f"the gauges drained at each of {self._readings} idle readings"


class Memory(Check):
    """The server's memory grew long after its warm-up, and goes on growing under even traffic."""

    name = "resource_leak/memory"

    def boot(self) -> None:
        self._marks: list[tuple[float, float, int, int]] = []  # Time, MiB, requests and tokens.
        self._requests = self._tokens = 0
        self._canary: Exchange | None = None
        self._tried = self.now
        self._crowded = self._reported = False

    def feed(self, item: Item) -> None:
        if isinstance(item, Event) and item.kind == "closing":
            self._try()

    def review(self, exchange: Exchange) -> None:
        self._requests += 1
        self._tokens += exchange.reply.generated + (exchange.reply.prompt_tokens or 0)
        if _is_idle_reading(exchange) and "memory_mib" in exchange.after and not exchange.control:
            self._canary, self._crowded = exchange, self._crowded or exchange.crowded
            self._marks.append(
                (self.now, exchange.after["memory_mib"], self._requests, self._tokens)
            )
            if len(self._marks) > 2048:
                self._marks = self._marks[::2]
            if self.now > self._tried + TRIAL_EVERY:
                self._try()

    def _warm(self) -> list[tuple[float, float, int, int]]:
        start = self._marks[0][0] + WARM_UP * (self._marks[-1][0] - self._marks[0][0])
        at = max(n for n, mark in enumerate(self._marks) if mark[0] <= start)
        return self._marks[at:]

    def _try(self) -> None:
        self._tried = self.now
        if self._canary is None or self._crowded or self._reported or len(self._marks) < 6:
            return
        warm = self._warm()
        (_, before, requests, tokens), (_, now, *_) = warm[0], warm[-1]
        grown = now - before
        beyond_cache = now - self._marks[0][1] > 1.25 * self.profile.prompt_cache_mib
        if beyond_cache and grown > max(LEAST_MIB, LEAST_SHARE * before):
            costs = grown / max(1, self._requests - requests), grown / max(1, self._tokens - tokens)
            steps = self._inquire(self._canary, before, self.now - warm[0][0], costs)
            self.docket.open(self.name, self._canary, steps, Urgency.SUSPECT)

    def _round(self, canary: Exchange, number: int) -> Steps[tuple[float, int, int]]:
        for batch in range(1, BATCHES + 1):
            seed = f"{canary.id}/{number}/{batch}"
            yield Probe(f"traffic, {number}.{batch}", _traffic(self.profile, seed))
        idle = yield from ask(f"idle, {number}", replace(again(canary), max_tokens=1))
        return idle.after.get("memory_mib", 0), self._requests, self._tokens

    def _inquire(
        self, canary: Exchange, before: float, seconds: float, costs: tuple[float, float]
    ) -> Inquiry:
        readings = []
        for number in range(ROUNDS):
            readings.append((yield from self._round(canary, number)))
            for (then, requests, tokens), (now, *_) in pairwise(readings[-2:]):
                owed = min(
                    costs[0] * (self._requests - requests), costs[1] * (self._tokens - tokens)
                )
                if now - then < max(0.5, KEEPS_PACE * owed):
                    return
        self._reported = True
        first, last = readings[0], readings[-1]
        words = (
            f"The server's memory grew from {before:,.0f} to {last[0]:,.0f} MiB in the "
            f"{seconds:,.0f} s after its warm-up, and still grows by "
            f"{(last[0] - first[0]) / (last[1] - first[1]):.2f} MiB with each short request."
        )
        self.report(canary, words, "memory", aftermath=Aftermath(Scope.EVERYONE))

    def otherwise(self) -> tuple[Verdict, str]:
        if len(self._marks) < 6:
            return Verdict.UNKNOWN, "the server's memory was read too few times, or not at all"
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        warm = self._warm()
        grown, total = warm[-1][1] - warm[0][1], warm[-1][1] - self._marks[0][1]
        words = f"memory changed by {grown:+,.0f} MiB after the warm-up"
        if grown <= max(LEAST_MIB, LEAST_SHARE * warm[0][1]):
            return Verdict.PASS, words
        if total <= 1.25 * self.profile.prompt_cache_mib:
            return Verdict.UNKNOWN, f"{words}, which its prompt cache may explain"
        if self.docket.cases:
            return Verdict.UNKNOWN, f"{words}, and the run ended before that could be tested"
        return Verdict.PASS, f"{words}, but did not keep growing under even traffic"
