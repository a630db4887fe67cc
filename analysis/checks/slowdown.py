"""`slowdown`: the same request under the same load takes much longer than it did.

The canary is timed alone and several at once, from the boot's first seconds to its last.
"""

import asyncio
from collections import defaultdict, deque
from functools import partial
from statistics import median

from msgspec.structs import replace

from repro.analysis.checks.base import CROWDED, Check, FaultKind, Severity, Verdict
from repro.analysis.checks.reproduction import (
    RecordedFault,
    Reproduction,
    Server,
    control_for,
    next_round,
)
from repro.analysis.oracles.follow_up import ControlBatch, FollowUp, Impact, Priority, Scope, again
from repro.analysis.oracles.timing import (
    MEASURES,
    HostContention,
    Suspicion,
    Timing,
    TimingHistory,
    lasting_limit,
    time_of,
)
from repro.analysis.thresholds import (
    LEAST_SPAN,
    LEAST_TIMINGS,
    LEVEL_FACTOR,
    LEVEL_TRIES,
    SLOW_SECONDS,
)
from repro.core.events import Closing, Event, Sample
from repro.core.exchange import Exchange
from repro.core.record import RunInfo
from repro.core.request import CANARY, Json, Request
from repro.workloads.kit import probes

ALONE, UNDER_LOAD, AT_ONE_LEVEL = "alone", "under load", "at one level of concurrency"
# Each retry waits first, so that cancelled requests can end and a slow moment can pass.
PAUSES = (0.5, 1, 2, 3)
LOAD, LIGHT_LOAD, MOST_LOAD = 8, 4, 16  # These are numbers of canaries that are sent at once.
SLOW_DECODE = 50  # A server that decodes fewer tokens a second gets the light load.
# A load that is served this quickly is timed several times at first, and once more at the end.
QUICK_SECONDS, FIRST_LOADS = 1, 3
SMALL_LEVELS = range(2, 9)
GAPS = 24  # This many token gaps are kept for each level of concurrency.


def _seconds(exchange: Exchange) -> float:
    return exchange.reply.chunk_ms[-1] / 1000 if exchange.reply.chunk_ms else 0


def is_slower_than_a_larger_batch(seconds: float, with_one_more: float) -> bool:
    return seconds >= LEVEL_FACTOR * with_one_more + SLOW_SECONDS


async def time_canaries(server: Server, canary: Json, at_once: int, pause: float = 0) -> float:
    async def time_one() -> float:
        began = asyncio.get_running_loop().time()
        await control_for(server, canary)
        return asyncio.get_running_loop().time() - began

    await asyncio.sleep(pause)
    return median(await asyncio.gather(*(time_one() for _ in range(at_once))))


async def find_slowdown(server: Server, canary: Json, at_once: int) -> str | None:
    usual = median([await time_canaries(server, canary, at_once) for _ in range(3)])
    while await next_round(server):
        for pause in (0, 1, 2):
            if (seconds := await time_canaries(server, canary, at_once, pause)) <= lasting_limit(
                usual
            ):
                break
        else:
            return f"the same request takes {seconds:.2f} s, where it took {usual:.2f} s"
    return None


async def find_slow_level(server: Server, canary: Json, level: int) -> str | None:
    while await next_round(server):
        for _ in range(LEVEL_TRIES):
            slow, quick = [await time_canaries(server, canary, n) for n in (level, level + 1)]
            if not is_slower_than_a_larger_batch(slow, quick):
                break
        else:
            return f"with {level} at once a request takes {slow:.2f} s, with one more {quick:.2f} s"
    return None


class Slowdown(Check):
    """The canary takes much longer than in its fastest period, alone or at a concurrency of 4 or 8.

    That is {SLOW_FACTOR} times as long plus {SLOW_SECONDS} s, or {LASTING_FACTOR} times for
    {LASTING_SECONDS} s with no other client, or {CREEP_FACTOR} times after a rise in each third of
    the boot. Four more tries must be slow too. The total time, TTFT and the time between the first
    and the last token each count. It is also a fault if one concurrency is {LEVEL_FACTOR} times
    slower than the next higher.

    It is `unknown` until both series span {LEAST_SPAN} s, and if other processes took the server's
    cores or kept its GPU busy.
    """

    name = "slowdown"
    kind = FaultKind(
        "slowdown",
        rank=140,
        happened="The server slowed down",
        grounds="The same request was timed several times, against the same boot's earlier speed.",
        severity=Severity.MILD,
        seen_late=True,
    )

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        options = info.options
        self._gentle = bool(options.url and not (options.launch or options.stress))

    def boot(self) -> None:
        self._canary: Exchange | None = None  # The boot's first canary.
        self._latest: Exchange | None = None
        # There is one for each number of canaries at once.
        self._histories: defaultdict[int, TimingHistory] = defaultdict(TimingHistory)
        self._contention = HostContention()
        self._doubt: str | None = None
        self._reported = False
        self._gaps: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=GAPS))
        self._tried_levels: set[int] = set()

    @property
    def _load(self) -> int:
        light = self._gentle or (self.profile.decode_rate or 0) < SLOW_DECODE
        return min(MOST_LOAD, self.info.options.concurrency or (LIGHT_LOAD if light else LOAD))

    def on_sample(self, sample: Sample) -> None:
        if not self.info.remote:
            self._contention.feed(sample)

    def on_event(self, event: Event) -> None:
        usual = self._histories[self._load].usual
        if isinstance(event, Closing) and self._latest and usual and usual[0] < QUICK_SECONDS:
            self._time_under_load("slowdown/last load", self._latest, Priority.SUSPECT)

    def review(self, exchange: Exchange) -> None:
        request = exchange.request
        if (
            not (exchange.is_subject and exchange.reply.chunk_ms)
            or exchange.stalled
            or request.features
        ):
            return
        if exchange.foreign_traffic:
            self._doubt = CROWDED
        elif request.tag == CANARY and not request.expect and exchange.alone:
            self._canary, self._latest = self._canary or exchange, exchange
            self._note([exchange])
            self._time_under_load("slowdown/load", exchange, Priority.ROUTINE)
        elif exchange.company in SMALL_LEVELS or exchange.company == SMALL_LEVELS.stop:
            self._review_level(exchange)

    def _copies(self, count: int, wait: float = 0) -> list[Request]:
        assert self._canary
        request = replace(again(self._canary), wait=wait)
        # The metrics are read around a canary, which would pull a group's starts apart.
        return [request] if count == 1 else [replace(request, tag="load", logprobs=0)] * count

    def _timing(self, group: list[Exchange]) -> Timing | None:
        assert self._canary
        crowded = any(exchange.foreign_traffic for exchange in group)
        return None if crowded else time_of(group, self._canary.reply.generated)

    def _time_under_load(self, name: str, canary: Exchange, priority: Priority) -> None:
        if self._load > 1 and not (self._reported or self.follow_ups.has(name)):
            self.follow_ups.open(name, canary, self._send_load(), priority)

    def _send_load(self) -> FollowUp:
        history = self._histories[self._load]
        for _ in range(1 if history.readings else FIRST_LOADS):
            self._note((yield ControlBatch(f"{self._load} at once", self._copies(self._load))))
            if not history.usual or history.usual[0] > QUICK_SECONDS:
                return

    def _note(self, group: list[Exchange]) -> None:
        if (timing := self._timing(group)) is None:
            return
        history, subject = self._histories[len(group)], group[0]
        history.add(timing)
        if self._reported or self.follow_ups.has(self.name):
            return
        # Without a way past the cache, its prompt may have been cached then and not now.
        uncertain = 0 if self.profile.cold_switch else len(group) * subject.request.prompt_estimate
        prefill = 2 * uncertain / (self.profile.prefill_rate or 100)
        # The metrics would have shown other clients.
        only_client = not self._gentle or bool(
            self._latest and "generated_tokens" in self._latest.after
        )
        if suspicion := history.suspicion(prefill, only_client):
            steps = self._confirm(subject, len(group), suspicion)
            self.follow_ups.open(self.name, subject, steps, Priority.SUSPECT)

    def _confirm(self, subject: Exchange, load: int, suspicion: Suspicion) -> FollowUp:
        times, totals = [], []
        for attempt, pause in enumerate(PAUSES, 1):
            group = yield ControlBatch(f"{load} at once, {attempt}", self._copies(load, pause))
            if (timing := self._timing(group)) is None or not suspicion.holds_for(timing):
                return
            if attempt == 1:  # Contention from before this try may have been our own traffic.
                self._contention.reset()
            else:
                totals.append(timing.seconds[0])
            times.append(timing.seconds[suspicion.measure])
        if not self._is_excused(sum(totals), len(totals) * self._histories[load].usual[0]):
            self._report_decay(subject, load, suspicion, median(times))

    def _is_excused(self, seconds: float, usual: float) -> bool:
        # Where the pauses were most of the time, a GPU that stayed busy was busy with other work.
        if 2 * seconds < sum(PAUSES[1:]) and self._contention.kept_a_gpu_busy:
            self._doubt = "it was slow while its GPU was busy between our requests"
        elif self._contention.took_the_cores(seconds, usual):
            self._doubt = "it was slow while other processes took the machine's cores"
        else:
            return False
        return True

    def _report_decay(self, subject: Exchange, load: int, found: Suspicion, seconds: float) -> None:
        self._reported, lone = True, self._histories[1]
        now, then = lone.readings[-1].seconds[found.measure], lone.usual[found.measure]
        how = ALONE if load == 1 else f"{load} at once"
        words = (
            f"The same request, {how}, now takes {seconds:.2f} s {MEASURES[found.measure]}, where "
            f"it took {found.usual:.2f} s: {seconds / max(found.usual, 0.001):.1f} times as long."
        )
        if load > 1:
            words += f" Alone it takes {now:.2f} s, and took {then:.2f} s."
        needs_load = load > 1 and now < 1.5 * then + 0.02
        lone_tries = len(PAUSES) if load == 1 else 0
        impact = Impact(Scope.EVERYONE, lone_tries, lone_tries)
        self.report(subject, words, UNDER_LOAD if needs_load else ALONE, impact=impact)

    def _review_level(self, exchange: Exchange) -> None:
        """More requests at once should never make each of them quicker."""
        times, tokens = exchange.reply.chunk_ms, exchange.reply.generated
        if tokens < 8 or len(times) < 3 or exchange.request.prompt_estimate > 256:
            return
        self._gaps[exchange.company].append((times[-1] - times[0]) / tokens)
        for level in (exchange.company - 1, exchange.company):
            here, above = self._gaps[level], self._gaps[level + 1]
            untried = level in SMALL_LEVELS and level not in self._tried_levels
            # Now and then is enough, once the levels are well known.
            due = len(here) < GAPS or exchange.number % 8 == 0
            known = untried and due and min(len(here), len(above)) >= 3
            if known and self._canary and median(here) > LEVEL_FACTOR * median(above) + 1:
                self._tried_levels.add(level)
                steps = self._follow_up_level(self._canary, level)
                self.follow_ups.open(f"{self.name}: level", exchange, steps, Priority.SUSPECT)

    def _follow_up_level(self, canary: Exchange, level: int) -> FollowUp:
        self._contention.reset()
        for attempt in range(1, LEVEL_TRIES + 1):
            here = yield ControlBatch(f"{level} at once, {attempt}", [again(canary)] * level)
            above = yield ControlBatch(
                f"{level + 1} at once, {attempt}", [again(canary)] * (level + 1)
            )
            slow, quick = (median(map(_seconds, group)) for group in (here, above))
            whole = all(each.completed and not each.foreign_traffic for each in (*here, *above))
            ours = max(each.lag for each in here)
            if not whole or not is_slower_than_a_larger_batch(slow - ours, quick):
                return
        if self._contention.took_the_cores(LEVEL_TRIES * slow, LEVEL_TRIES * quick):
            self._doubt = "it was slow while other processes took the machine's cores"
            return
        words = (
            f"With {level} at once a request takes {slow:.2f} s, but with {level + 1} at once "
            f"only {quick:.2f} s. That held in {LEVEL_TRIES} of {LEVEL_TRIES} tries."
        )
        self.report(here[0], words, AT_ONE_LEVEL)

    def otherwise(self) -> tuple[Verdict, str]:
        lone, loaded = self._histories[1], self._histories[self._load]
        if self._doubt:
            return Verdict.UNKNOWN, self._doubt
        if len(lone.readings) < LEAST_TIMINGS or lone.span < LEAST_SPAN:
            return Verdict.UNKNOWN, "the canary was not timed both early and late"
        if self.follow_ups.has(self.name) or self.follow_ups.has(f"{self.name}: level"):
            return Verdict.UNKNOWN, "the run ended before a slow request could be tried again"
        words = f"the canary stayed near {lone.usual[0]:.2f} s in {len(lone.readings)} runs"
        if self._load == 1:
            return Verdict.PASS, words
        if loaded.span < LEAST_SPAN:
            return (
                Verdict.UNKNOWN,
                f"{words} alone, but was not timed both early and late under load",
            )
        return Verdict.PASS, f"{words}, and near {loaded.usual[0]:.2f} s with {self._load} at once"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause not in (ALONE, UNDER_LOAD, AT_ONE_LEVEL):
            return None
        canary = fault.canary(probes.canaries(fault.profile)[0])
        level = 1 if fault.cause == ALONE else fault.subject.company
        if fault.cause in (ALONE, UNDER_LOAD):
            return Reproduction(
                "After these requests, the server is several times as slow.",
                partial(find_slowdown, canary=canary, at_once=level),
                controls=6 * level,
            )
        return Reproduction(
            "Requests are slower at one concurrency than with one more beside them.",
            partial(find_slow_level, canary=canary, level=level),
            controls=LEVEL_TRIES * (2 * level + 1),
        )
