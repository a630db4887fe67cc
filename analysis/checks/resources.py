"""`resource_leak`: what the server holds while idle keeps growing."""

from collections import deque
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from analysis.checks.base import CROWDED, Check, Verdict
from analysis.exchanges import Exchange
from analysis.weighing.aftermath import Aftermath, Scope
from analysis.weighing.inquiry import Inquiry, Probe, Steps, Urgency, again, ask
from monitors.types import Event
from workloads.kit import probes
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
ROUNDS, BATCHES, AT_ONCE = 5, 3, 4
KEEPS_PACE = 0.25  # Of the run's own growth for the same work.
MARKS, MAX_MARKS = 6, 2048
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
        new = [gauge for gauge in grown if self._tried_at.get(gauge) != self._rising[gauge][-1]]
        if new and not (exchange.control or self.docket.cases or self._reported):
            self.docket.open(self.name, exchange, self._inquire(exchange, new[0]), Urgency.SUSPECT)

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


class Mark(NamedTuple):
    """An idle reading of the server's memory, with the work done by then."""

    t: float
    used: float
    allocated: float
    requests: int
    tokens: int

    def grown(self, since: "Mark") -> float:
        """In MiB. A pool that was allocated at boot and is only now being touched is bounded."""
        return min(self.used - since.used, self.allocated - since.allocated)


class Memory(Check):
    """The server's memory grew long after its warm-up, and goes on growing under even traffic."""

    name = "resource_leak/memory"

    def boot(self) -> None:
        self._marks: list[Mark] = []
        self._requests = self._tokens = 0
        self._canary: Exchange | None = None
        self._tried = self.now
        self._crowded = self._reported = False

    def on_event(self, event: Event) -> None:
        if event.kind == "closing":
            self._try()

    def _mark(self, idle: Exchange) -> Mark:
        used, allocated = idle.after["memory_mib"], idle.after["allocated_mib"]
        return Mark(self.now, used, allocated, self._requests, self._tokens)

    def review(self, exchange: Exchange) -> None:
        self._requests += 1
        self._tokens += exchange.reply.generated + (exchange.reply.prompt_tokens or 0)
        if _is_idle_reading(exchange) and "memory_mib" in exchange.after and not exchange.control:
            self._canary, self._crowded = exchange, self._crowded or exchange.crowded
            self._marks.append(self._mark(exchange))
            if len(self._marks) > MAX_MARKS:
                self._marks = self._marks[::2]
            if self.now > self._tried + TRIAL_EVERY:
                self._try()

    @property
    def _warm(self) -> Mark:
        first, last = self._marks[0].t, self._marks[-1].t
        return max(mark for mark in self._marks if mark.t <= first + WARM_UP * (last - first))

    @property
    def _has_grown(self) -> bool:
        return self._marks[-1].grown(self._warm) > max(LEAST_MIB, LEAST_SHARE * self._warm.used)

    @property
    def _fits_its_cache(self) -> bool:
        return self._marks[-1].grown(self._marks[0]) <= 1.25 * self.profile.prompt_cache_mib

    def _try(self) -> None:
        self._tried = self.now
        if self._canary is None or self._crowded or self._reported or len(self._marks) < MARKS:
            return
        if self._has_grown and not self._fits_its_cache:
            steps = self._inquire(self._canary, self._warm, self._marks[-1])
            self.docket.open(self.name, self._canary, steps, Urgency.SUSPECT)

    def _round(self, canary: Exchange, number: int) -> Steps[Mark]:
        for batch in range(1, BATCHES + 1):
            seed = f"{canary.id}/{number}/{batch}"
            yield Probe(f"traffic, {number}.{batch}", _traffic(self.profile, seed))
        return self._mark((yield from ask(f"idle, {number}", replace(again(canary), max_tokens=1))))

    def _inquire(self, canary: Exchange, warm: Mark, last: Mark) -> Inquiry:
        def keeps_pace(then: Mark, now: Mark, growth: float) -> bool:
            """With the run's own growth, be that by the request or by the token."""
            share = min(
                (now.requests - then.requests) / max(1, last.requests - warm.requests),
                (now.tokens - then.tokens) / max(1, last.tokens - warm.tokens),
            )
            return growth >= max(0.5, KEEPS_PACE * share * last.grown(warm))

        first = then = now = yield from self._round(canary, 1)  # This one warms the allocator.
        unallocated = 0  # An allocator asks for memory in steps, so one round may show none.
        for number in range(2, ROUNDS + 1):
            then, now = now, (yield from self._round(canary, number))
            unallocated += not keeps_pace(then, now, now.grown(then))
            if unallocated > 1 or not keeps_pace(then, now, now.used - then.used):
                return
        if keeps_pace(first, now, now.grown(first)):
            self._reported = True
            words = (
                f"The server's memory grew from {warm.used:,.0f} to {now.used:,.0f} MiB in the "
                f"{now.t - warm.t:,.0f} s after its warm-up, and still grows by "
                f"{now.grown(first) / (now.requests - first.requests):.2f} MiB with each "
                "short request."
            )
            self.report(canary, words, "memory", aftermath=Aftermath(Scope.EVERYONE))

    def otherwise(self) -> tuple[Verdict, str]:
        if len(self._marks) < MARKS:
            return Verdict.UNKNOWN, "the server's memory was read too few times, or not at all"
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        words = f"memory changed by {self._marks[-1].grown(self._warm):+,.0f} MiB after the warm-up"
        if not self._has_grown:
            return Verdict.PASS, words
        if self._fits_its_cache:
            return Verdict.UNKNOWN, f"{words}, which its prompt cache may explain"
        if self.docket.cases:
            return Verdict.UNKNOWN, f"{words}, and the run ended before that could be tested"
        return Verdict.PASS, f"{words}, but did not keep growing under even traffic"
