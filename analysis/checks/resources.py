"""`resource_leak`: an idle server's cache use or request count keeps growing."""

import asyncio
from collections import deque
from functools import partial
from random import Random

from msgspec.structs import replace

from repro.analysis.checks.base import CROWDED, Check, FaultKind, Verdict
from repro.analysis.checks.reproduction import (
    RecordedFault,
    Reproduction,
    Server,
    control_for,
    next_round,
    read_metric,
    series_pattern,
)
from repro.analysis.durations import format_duration
from repro.analysis.oracles.follow_up import (
    ControlBatch,
    FollowUp,
    Impact,
    Priority,
    Scope,
    again,
    ask,
)
from repro.analysis.thresholds import (
    RISES,
)
from repro.core.exchange import Exchange
from repro.core.profile import Profile
from repro.core.request import CANARY, Json, Request
from repro.workloads.kit import probes

GAUGES = {
    "kv_usage": "KV cache in use",
    "running": "requests counted as running",
    "waiting": "requests counted as waiting",
}
SETTLE_SECONDS = 3
AT_ONCE = 4


def constant_traffic(profile: Profile, seed: str) -> list[Request]:
    """The prompts are new, since each prompt may leak one entry. Half of them are cancelled."""
    rng = Random(seed)
    requests = [probes.long_reply(profile, rng, "leak_trial", 24, 24) for _ in range(AT_ONCE)]
    return [
        replace(request, logprobs=0, max_tokens=64, hang_up_chunks=1)
        if number % 2
        else replace(request, logprobs=0, max_tokens=24)
        for number, request in enumerate(requests)
    ]


def is_idle_reading(exchange: Exchange) -> bool:
    return exchange.request.tag == CANARY and exchange.completed and exchange.alone


def note_level(rising: deque[float], level: float) -> None:
    """Keeps a gauge's idle readings since it last fell, each above the one before."""
    if rising and level < rising[-1]:
        rising.clear()
    if not rising or level > rising[-1]:
        rising.append(level)


async def find_growth(server: Server, canary: Json, series: str, settle: float) -> str | None:
    async def read_idle(pause: float) -> None:
        await asyncio.sleep(pause)
        await control_for(server, canary)  # Some servers update their metrics only in a step.
        note_level(rising, await read_metric(server, series))

    rising: deque[float] = deque()
    while await next_round(server):
        await read_idle(0.2)
        if len(rising) > RISES:
            await read_idle(settle)
        if len(rising) > RISES:
            return f"with nothing running, the reading only grew: {list(rising)}"
    return None


class Gauges(Check):
    """On an idle server, the cache's use or a count of requests rises {RISES} times and never
    falls.

    They are read after a canary, as some servers update them only in a step. Blocks that are only
    kept for the prefix cache do not count as in use.
    """

    name = "resource_leak/gauges"
    kind = FaultKind(
        "resource_leak",
        rank=130,
        happened="The server leaked resources",
        grounds="The reading was taken while idle, and rose again under test traffic.",
        seen_late=True,
    )

    def boot(self) -> None:
        # Each gauge's idle readings since it last fell.
        self._rising: dict[str, deque[float]] = {}
        self._rose_from: dict[
            str, float
        ] = {}  # The time of each gauge's last reading before it rose.
        self._readings = 0
        self._crowded = self._reported = False
        self._tried_at: dict[str, float] = {}

    def review(self, exchange: Exchange) -> None:
        if not is_idle_reading(exchange) or not GAUGES.keys() & exchange.after.keys():
            return
        self._crowded |= exchange.foreign_traffic
        self._readings += 1
        for gauge in GAUGES.keys() & exchange.after.keys():
            level, rising = exchange.after[gauge], self._rising.setdefault(gauge, deque(maxlen=64))
            if exchange.foreign_traffic:
                rising.clear()
            note_level(rising, level)
            if len(rising) == 1:
                self._rose_from[gauge] = self.now
        grown = [gauge for gauge in GAUGES if len(self._rising.get(gauge, ())) > 1]
        new = [gauge for gauge in grown if self._tried_at.get(gauge) != self._rising[gauge][-1]]
        if new and not (exchange.control or self.follow_ups.pending or self._reported):
            self.follow_ups.open(
                self.name, exchange, self._follow_up(exchange, new[0]), Priority.SUSPECT
            )

    def _follow_up(self, canary: Exchange, gauge: str) -> FollowUp:
        rising = self._rising[gauge]
        for number in range(1, RISES + 1):
            if len(rising) > RISES or len(rising) < 2:
                break
            yield ControlBatch(
                f"traffic, {number}", constant_traffic(self.profile, f"{canary.id}/{number}")
            )
            yield from ask(f"idle, {number}", replace(again(canary), wait=0.3))
        if len(rising) > RISES:
            yield from ask("settled", replace(again(canary), wait=SETTLE_SECONDS))
        self._tried_at[gauge] = rising[-1]
        if len(rising) > RISES:
            self._reported = True
            shown = (f"{n:.2%}" if gauge == "kv_usage" else f"{n:.0f}" for n in list(rising)[-5:])
            words = f"With nothing running, the {GAUGES[gauge]} only grew: {', '.join(shown)}."
            words += self._outlook(gauge)
            self.report(canary, words, gauge, impact=Impact(Scope.EVERYONE))

    def _outlook(self, gauge: str) -> str:
        rising, minutes = self._rising[gauge], max(1, self.now - self._rose_from[gauge]) / 60
        rate = (rising[-1] - rising[0]) / minutes
        if gauge != "kv_usage":
            return f" That is {rate:.2g} more each minute."
        full = format_duration(60 * max(0, 1 - rising[-1]) / rate)
        return f" That is {rate:.2%} of the cache each minute, which fills it in about {full}."

    def otherwise(self) -> tuple[Verdict, str]:
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        if self._readings <= RISES:
            return Verdict.UNKNOWN, "the metrics gave too few readings of cache use or requests"
        if any(len(rising) > 1 for rising in self._rising.values()):
            return Verdict.UNKNOWN, "an idle reading rose, but did not keep rising"
        return Verdict.PASS, f"the gauges drained at each of {self._readings} idle readings"

    @classmethod
    def can_repeat(cls, cause: str) -> bool:
        return cause in GAUGES

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause not in GAUGES:
            return None
        canary = fault.canary(probes.chat(fault.profile, "Hi", "", 1))
        detector = partial(find_growth, canary=canary, series=series_pattern(fault.cause))
        return Reproduction(
            "With each round of these requests, the idle server holds more.",
            partial(detector, settle=SETTLE_SECONDS),
            search_detector=partial(detector, settle=1),
            controls=1,
            rounds_to_show=RISES + 1,
        )
