"""`acceptance_collapse`: speculative decoding no longer gets its draft tokens accepted.

The acceptance rate depends on the text, so it is measured on the canary, whose text never changes.
Where the server's counters are too slow to show one request, a long stretch of any traffic is used.
"""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from repro.analysis.checks.base import CROWDED, Check, FaultKind, Finding, Verdict
from repro.analysis.checks.reproduction import (
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    control_for,
    next_round,
    read_metric,
    series_pattern,
)
from repro.analysis.oracles.follow_up import FollowUp, Impact, Priority, Scope, again, ask
from repro.analysis.thresholds import (
    COLLAPSE_TRIES,
    COLLAPSED_SHARE,
    LOW_SECONDS,
    LOW_WINDOWS,
    SHARE_WITHOUT_CANARY,
    USEFUL_ACCEPTANCE,
    WINDOW_DRAFTS,
    WINDOW_SHARE,
)
from repro.core.events import Sample
from repro.core.exchange import Exchange
from repro.core.request import CANARY, Json
from repro.workloads.kit import probes

# A possible start of the collapse may fit this much worse than the best one, in log-likelihood. The
# drafts of one text rise and fall together, so this is well above what independent draws would
# need.
MARGIN = 6


class Drafts(NamedTuple):
    """The draft tokens that were counted between two readings."""

    start: float
    end: float
    accepted: float
    drafted: float


def _fit(accepted: float, drafted: float) -> float:
    parts = (accepted, drafted - accepted)
    return sum(part * math.log(part / drafted) for part in parts if part > 1e-9)


def onset(history: Sequence[Drafts]) -> tuple[float, float] | None:
    """The earliest and the latest time at which the fall can have begun."""
    readings = list(history)
    accepted = list(accumulate(reading.accepted for reading in readings))
    drafted = list(accumulate(reading.drafted for reading in readings))
    fits = {}
    for at in range(len(readings) - 1):  # `at` is the last reading before the fall.
        before = accepted[at], drafted[at]
        after = accepted[-1] - accepted[at], drafted[-1] - drafted[at]
        if after[0] / after[1] < before[0] / before[1]:
            fits[at] = _fit(*before) + _fit(*after)
    if not fits:
        return None
    best = max(fits.values())
    likely = [at for at, fit in fits.items() if fit >= best - MARGIN]
    return readings[likely[0]].start, readings[likely[-1] + 1].end


HISTORY = 4096  # The start of a collapse is sought among this many readings.
GAUGE_DRAFTS = 50  # One reading of a gauge counts as this many draft tokens.


COUNTERS = ("drafted", "accepted", "verified")


def acceptance_rate(gains: dict[str, float | None], generated: int) -> float | None:
    """Takes how far the server's counters rose during one reply of so many tokens."""
    drafted, accepted, steps = map(gains.get, COUNTERS)
    if drafted is None and steps:
        # SGLang counts steps. Each gives its accepted drafts and one token, and the prefill one.
        drafted = generated - 1
        accepted = drafted - steps if steps <= drafted else None
    if drafted is None or accepted is None or not 4 <= drafted <= 32 * generated:
        return None
    return accepted / drafted


def has_collapsed(rate: float | None, usual: float) -> bool:
    return rate is not None and usual >= USEFUL_ACCEPTANCE and rate < COLLAPSED_SHARE * usual


async def find_collapse(server: Server, canary: Json, series: dict[str, str]) -> str | None:
    async def measure() -> float | None:
        before = {name: await read_metric(server, series[name]) for name in series}
        reply = await control_for(server, canary)
        await asyncio.sleep(0.2)
        after = {name: await read_metric(server, series[name]) for name in series}
        return acceptance_rate(
            {name: after[name] - before[name] for name in series}, reply.generated
        )

    if (usual := await measure()) is None:
        raise RuntimeError("the metrics show no drafts")
    while await next_round(server):
        if has_collapsed(rate := await measure(), usual):
            return f"{rate:.0%} of the same request's drafts are accepted, where {usual:.0%} were"
    return None


def _rate(exchange: Exchange) -> float | None:
    gains = {name: exchange.gained(name) for name in COUNTERS}
    return None if exchange.foreign_traffic else acceptance_rate(gains, exchange.reply.generated)


class Acceptance(Check):
    """Speculative decoding no longer gets its draft tokens accepted.

    The canary's rate is below {COLLAPSED_SHARE:.0%} of its rate at boot, {COLLAPSE_TRIES} times in
    a row. Or all traffic's rate is below {WINDOW_SHARE:.0%} of the usual for {LOW_SECONDS} s, or
    below {SHARE_WITHOUT_CANARY:.0%} if the canary's own cannot be read.
    """

    name = "acceptance_collapse"
    kind = FaultKind(
        "acceptance_collapse",
        rank=110,
        happened="The server's draft acceptance collapsed",
        grounds="Acceptance was compared with the same boot's earlier rate.",
        lasting=True,
        seen_late=True,
    )

    def boot(self) -> None:
        self._canary: Exchange | None = None
        self._canary_rates: list[float] = []
        self._usual: list[float] = []  # The rates of the boot's first windows.
        # The time and rate of each low window in a row.
        self._low: deque[tuple[float, float]] = deque(maxlen=64)
        self._counters: tuple[float, float] | None = None
        self._window = [0.0, 0.0]
        self._history: deque[Drafts] = deque(maxlen=HISTORY)
        self._read_at = self.now
        self._generated = 0.0
        self._canaries = 0  # The canaries whose acceptance rate could be read.
        self._collapsed = self._crowded = False

    def review(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.tag != CANARY or request.expect or not (exchange.completed and exchange.alone):
            return
        self._canary, self._crowded = exchange, self._crowded or exchange.foreign_traffic
        if exchange.control or (rate := _rate(exchange)) is None:
            return
        self._canaries += 1
        if len(self._canary_rates) < COLLAPSE_TRIES:
            self._canary_rates.append(rate)
        elif self._is_low(rate):
            self._suspect()

    def _is_low(self, rate: float | None) -> bool:
        # The lowest rate counts as usual, since a drafter that looks up earlier replies does better
        # from the second canary on.
        return has_collapsed(rate, min(self._canary_rates, default=0))

    def _suspect(self) -> None:
        if (
            self._canary
            and self._canary_rates
            and not self.follow_ups.pending
            and not self._collapsed
        ):
            self.follow_ups.open(
                self.name, self._canary, self._follow_up(self._canary), Priority.SUSPECT
            )

    def _follow_up(self, canary: Exchange) -> FollowUp:
        for attempt in range(1, COLLAPSE_TRIES + 1):
            rate = _rate((yield from ask(f"canary, {attempt}", again(canary))))
            if not self._is_low(rate):
                return
        self._collapse(
            f"The same request now has {rate:.0%} of its drafts accepted, where it had "
            f"{min(self._canary_rates):.0%} at boot.",
            Impact(Scope.EVERYONE, COLLAPSE_TRIES, COLLAPSE_TRIES),
        )

    def on_sample(self, sample: Sample) -> None:
        if sample.source not in ("metrics", "acceptance"):
            return
        values, counted = sample.values, {"accepted", "drafted"} <= sample.values.keys()
        if sample.source == "metrics" and counted:
            now = values["accepted"], values["drafted"]
            last, self._counters = self._counters or now, now
            self._add(now[0] - last[0], now[1] - last[1])
        elif self._counters is not None:
            return  # The log would count the same drafts again.
        elif counted:
            self._add(values["accepted"], values["drafted"])
        elif sample.source == "acceptance":
            self._add_gauge(values.get("mean_length"), values.get("rate"))
        # A gauge is stale while the server is idle.
        elif values.get("generated_tokens", 0) >= self._generated + 50:
            self._generated = values["generated_tokens"]
            self._add_gauge(values.get("accept_length"), None)
        else:
            return
        self._read_at = sample.t

    def _add_gauge(self, length: float | None, rate: float | None) -> None:
        """A mean length includes the token that needs no draft, and is 0 before any has run."""
        if length is not None:
            rate = (length - 1) / length if length >= 1 else None
        if rate is not None:
            self._history.append(Drafts(self._read_at, self.now, rate * GAUGE_DRAFTS, GAUGE_DRAFTS))
            self._close_window(rate)

    def _add(self, accepted: float, drafted: float) -> None:
        if drafted > 0 and accepted >= 0:
            self._history.append(Drafts(self._read_at, self.now, min(accepted, drafted), drafted))
            self._window = [self._window[0] + accepted, self._window[1] + drafted]
        if self._window[1] >= WINDOW_DRAFTS:
            (accepted, drafted), self._window = self._window, [0, 0]
            self._close_window(accepted / drafted)

    def _close_window(self, rate: float) -> None:
        usual = median(self._usual or [0])
        share = WINDOW_SHARE if self._canary_rates else SHARE_WITHOUT_CANARY
        if has_collapsed(rate, usual):
            self._suspect()
        if usual < USEFUL_ACCEPTANCE or rate >= share * usual:
            self._low.clear()
            if len(self._usual) < 64:
                self._usual.append(rate)
            return
        self._low.append((self.now, rate))
        seconds = self.now - self._low[0][0]
        if len(self._low) >= LOW_WINDOWS and seconds >= LOW_SECONDS and not self._crowded:
            self._collapse(
                f"Draft acceptance has been at {median(r for _, r in self._low):.0%} for "
                f"{seconds:.0f} s, where it was {usual:.0%} before.",
                Impact(),
            )

    def _collapse(self, words: str, impact: Impact) -> None:
        if not self._collapsed:
            self._collapsed = True
            earliest, latest = onset(self._history) or (None, None)
            self.findings.append(
                Finding(
                    kind=self.name,
                    t=self.now,
                    since=self._low[0][0] if self._low else None,
                    not_before=earliest,
                    happened=latest,
                    summary=words,
                    signature="drafts rejected",
                    impact=impact,
                )
            )

    def otherwise(self) -> tuple[Verdict, str]:
        usual = min(self._canary_rates) if self._canary_rates else median(self._usual or [-1])
        if usual < 0:
            return Verdict.UNKNOWN, "the server's metrics and log show no speculative decoding"
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        if usual < USEFUL_ACCEPTANCE or self._low or self.follow_ups.pending:
            return Verdict.UNKNOWN, "acceptance was low, but not shown to have collapsed"
        if self._canaries <= COLLAPSE_TRIES and len(self._usual) <= LOW_WINDOWS:
            return Verdict.UNKNOWN, "acceptance was read too few times to show a change"
        return Verdict.PASS, f"acceptance held, from {usual:.0%} at first"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        if not fault.metrics & {"drafted", "verified"}:
            raise UncheckableError("only the log shows its drafts; /metrics does not count them")
        names = ("drafted", "accepted") if "drafted" in fault.metrics else ("verified",)
        canary = fault.canary(probes.canaries(fault.profile)[0])
        return Reproduction(
            "After these requests, the server's drafts are no longer accepted.",
            partial(
                find_collapse, canary=canary, series={name: series_pattern(name) for name in names}
            ),
            reads=("usage",),
            controls=2,
        )
