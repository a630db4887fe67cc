"""`slowdown`: the same request under the same load takes several times as long as it did."""

from collections import defaultdict, deque
from statistics import median

from msgspec.structs import replace

from analysis.checks.base import CROWDED, Check, Verdict
from analysis.exchanges import Exchange
from analysis.weighing.aftermath import Aftermath, Scope
from analysis.weighing.inquiry import Inquiry, Probe, Urgency, again, ask
from monitors.types import Sample
from workloads.types import CANARY

FACTOR = 3  # Shared machines vary by up to half of this.
LEAST_SECONDS = 0.15
PAUSES = (0.5, 1, 2, 3)  # Before each retry, for what we abandoned to end and for a blip to pass.
SMALL_LEVELS = range(2, 9)
GAPS = 24  # That are kept of each level.
LEVEL_FACTOR, LEVEL_TRIES = 2.5, 3


def _seconds(exchange: Exchange) -> float:
    return exchange.reply.chunk_ms[-1] / 1000 if exchange.reply.chunk_ms else 0


class Slowdown(Check):
    name = "slowdown"

    def boot(self) -> None:
        self._canary: Exchange | None = None  # The first.
        self._recent: deque[float] = deque(maxlen=3)
        self._usual: float | None = None  # The best median of three runs in a row.
        self._runs = 0
        self._doubt: str | None = None
        self._contended: deque[bool] = deque(maxlen=64)
        self._gpu_loads: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=64))
        self._gaps: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=GAPS))
        self._tried: set[int] = set()  # Levels of concurrency; 1 once a slowdown is reported.

    def on_sample(self, sample: Sample) -> None:
        if sample.source == "process" and "host_busy" in sample.values:
            values = sample.values
            taken = values["host_busy"] > 0.9 and values["host_others"] > 0.4
            self._contended.append(taken and values.get("starved", 1) > 0.3)
        elif sample.source == "gpu" and not self.info.remote:
            self._gpu_loads[sample.device].append(sample.values.get("utilisation", 0))

    def review(self, exchange: Exchange) -> None:
        request = exchange.request
        if not exchange.is_subject or not exchange.reply.chunk_ms or exchange.stalled:
            return
        if exchange.crowded:
            self._doubt = CROWDED
        elif request.tag == CANARY and not request.expect and exchange.alone:
            self._review_canary(exchange)
        elif exchange.company in SMALL_LEVELS or exchange.company == SMALL_LEVELS.stop:
            self._review_level(exchange)

    def _scaled(self, exchange: Exchange) -> float:
        """To the first run's length, should rounding have changed where the reply ends."""
        assert self._canary
        return _seconds(exchange) * min(1, self._canary.reply.generated / exchange.reply.generated)

    def _is_slow(self, exchange: Exchange) -> bool:
        if self._usual is None or not exchange.reply.generated:
            return False
        # Without a way past the cache, its prompt may have been cached then and not now.
        unknown = 0 if self.profile.cold_switch else exchange.request.prompt_estimate
        prefill = 2 * unknown / (self.profile.prefill_rate or 100)
        excess = self._scaled(exchange) - (FACTOR * self._usual + LEAST_SECONDS + prefill)
        return excess > exchange.lag  # What the harness itself lost is not the server's.

    def _review_canary(self, exchange: Exchange) -> None:
        self._canary = self._canary or exchange
        self._runs += 1
        if self._is_slow(exchange):
            if not self.docket.cases and 1 not in self._tried:
                self.docket.open(self.name, exchange, self._inquire(exchange), Urgency.SUSPECT)
        elif exchange.reply.generated >= 0.8 * self._canary.reply.generated:
            self._recent.append(self._scaled(exchange))
            if len(self._recent) == self._recent.maxlen:
                self._usual = min(median(self._recent), self._usual or float("inf"))

    def _inquire(self, subject: Exchange) -> Inquiry:
        self._contended.clear()
        self._gpu_loads.clear()
        times = []
        for attempt, pause in enumerate(PAUSES, 1):
            retry = yield from ask(f"canary, {attempt}", replace(again(subject), wait=pause))
            if retry.crowded or not self._is_slow(retry):
                return
            times.append(self._scaled(retry))
        # Where the pauses were most of the time, a GPU that stayed busy was busy with other work.
        if 2 * sum(times) < sum(PAUSES) and any(median(v) > 50 for v in self._gpu_loads.values()):
            self._doubt = "it was slow while a GPU was busy between our requests"
            return
        if self._is_contended():
            return
        self._tried.add(1)
        assert self._usual
        words = (
            f"The same request, alone, now takes {median(times):.2f} s where it took "
            f"{self._usual:.2f} s: {median(times) / self._usual:.1f} times as long."
        )
        aftermath = Aftermath(Scope.EVERYONE, len(times), len(times))
        self.report(subject, words, "alone", aftermath=aftermath)

    def _is_contended(self) -> bool:
        if sum(self._contended) >= 2:  # It idles through the pauses, so most readings say nothing.
            self._doubt = "it was slow while other processes took the machine's cores"
            return True
        return False

    def _review_level(self, exchange: Exchange) -> None:
        """More requests at once should never make each of them quicker."""
        times, tokens = exchange.reply.chunk_ms, exchange.reply.generated
        if tokens < 8 or len(times) < 3 or exchange.request.prompt_estimate > 256:
            return
        self._gaps[exchange.company].append((times[-1] - times[0]) / tokens)
        for level in (exchange.company - 1, exchange.company):
            here, above = self._gaps[level], self._gaps[level + 1]
            untried = level in SMALL_LEVELS and level not in self._tried
            # Now and then is enough, once the levels are well known.
            due = len(here) < GAPS or exchange.number % 8 == 0
            known = untried and due and min(len(here), len(above)) >= 3
            if known and self._canary and median(here) > LEVEL_FACTOR * median(above) + 1:
                self._tried.add(level)
                steps = self._inquire_level(self._canary, level)
                self.docket.open(f"{self.name}: level", exchange, steps, Urgency.SUSPECT)

    def _inquire_level(self, canary: Exchange, level: int) -> Inquiry:
        self._contended.clear()
        for attempt in range(1, LEVEL_TRIES + 1):
            here = yield Probe(f"{level} at once, {attempt}", [again(canary)] * level)
            above = yield Probe(f"{level + 1} at once, {attempt}", [again(canary)] * (level + 1))
            slow, quick = (median(map(_seconds, group)) for group in (here, above))
            whole = all(each.completed and not each.crowded for each in (*here, *above))
            ours = max(each.lag for each in here)
            if not whole or slow - ours < LEVEL_FACTOR * quick + LEAST_SECONDS:
                return
        if not self._is_contended():
            words = (
                f"With {level} at once a request takes {slow:.2f} s, but with {level + 1} at once "
                f"only {quick:.2f} s. So it was in {LEVEL_TRIES} of {LEVEL_TRIES} tries."
            )
            self.report(here[0], words, "at one level of concurrency")

    def otherwise(self) -> tuple[Verdict, str]:
        if self._doubt:
            return Verdict.UNKNOWN, self._doubt
        if self._usual is None or self._runs < 5:
            return Verdict.UNKNOWN, "the canary was timed too few times"
        if self.docket.cases:
            return Verdict.UNKNOWN, "the run ended before a slow request could be tried again"
        return Verdict.PASS, f"the canary stayed near {self._usual:.2f} s in {self._runs} runs"
