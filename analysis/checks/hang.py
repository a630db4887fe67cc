"""`hang`: no token arrives, whatever `/health` says.

Prefill and queueing are silent too, so the deadline grows with the work that the server was given.
"""

import asyncio
from functools import partial

from repro.analysis.checks.base import Check, FaultKind, Finding, Severity, Verdict
from repro.analysis.checks.reproduction import RecordedFault, Reproduction, Server, next_round
from repro.analysis.thresholds import (
    ALLOCATING_MIB,
    ANNOUNCED_SECONDS,
    ATTENTION_TOKENS,
    BEHIND_OTHERS,
    COMPILE_SECONDS,
    FIRST_REPLY_SECONDS,
    HANG_SECONDS,
    SLOWEST_DECODE,
    SLOWEST_PREFILL,
    STOPPED_SECONDS,
    UNLOADED_SECONDS,
    WATCH_SECONDS,
)
from repro.core.events import Compiling, Event, MonitorStatus, Sample, Stalled
from repro.core.exchange import Exchange
from repro.core.record import RunInfo, Started
from repro.servers import named

LEAST_PREFILL_TOKENS = 4096  # A shorter prefill says little about a long one.


class PrefillCost:
    """A prompt token's cost at a given length. It is a cautious guess until replies show less."""

    def __init__(self) -> None:
        # The lowest cost seen, as a share of the guess. Queueing only adds to it.
        self._best_share = 1.0

    def seconds_a_token(self, length: float, rate: float) -> float:
        return max(1, self._best_share * (1 + length / ATTENTION_TOKENS)) / rate

    def learn(self, exchange: Exchange, rate: float | None) -> None:
        reply, parent = exchange.reply, exchange.parent
        if not (rate and reply.prompt_tokens and reply.chunk_ms):
            return
        added = exchange.request.prompt_estimate - parent.request.prompt_estimate if parent else 0
        if reply.cached_tokens is not None:
            added = reply.prompt_tokens - reply.cached_tokens
        if added >= LEAST_PREFILL_TOKENS:
            guess = added * (1 + reply.prompt_tokens / ATTENTION_TOKENS) / rate
            self._best_share = min(self._best_share, reply.chunk_ms[0] / 1000 / guess)


SEARCH_SECONDS = 3  # The shrinker's search waits only this long, beyond the prefill.
COUNTERS = ("generated_tokens", "prompt_tokens", "steps")


def ends_in_silence(seconds: float, info: RunInfo) -> bool:
    """Whether a run that was cut off this far into a silence may have been cut off in a hang."""
    return bool(seconds > (info.options.hang_after or HANG_SECONDS) / 2)


def prefill_allowance(longest: float, total: float) -> float:
    """The number of prompt tokens whose prefill may explain a silence."""
    return max(3 * longest, 1.25 * total)


async def find_hang(server: Server, patience: float) -> str | None:
    async def send_all_rounds() -> None:
        while await next_round(server, "error", "busy"):
            pass

    sending, patience = asyncio.ensure_future(send_all_rounds()), patience + server.prefill_seconds
    try:
        while not (await asyncio.wait([sending], timeout=0.05))[0]:
            if server.silence() > patience:
                return f"no token came for {patience:.0f} s"
        sending.result()
        return None
    finally:
        sending.cancel()


class Hang(Check):
    """No token arrives on any stream for longer than the deadline, whatever `/health` says.

    SSE comments and empty chunks are not tokens. One stuck request is found once those beside it
    have ended. The deadline is the sum of three parts, with the rates that the preflight measured:

    - A base: `--hang-after`, or else the default below or twice the longest pause survived.
    - Prefill: `max(3 * longest, 1.25 * total) * (1 + longest / {ATTENTION_TOKENS}) / prefill rate`,
      over the prompts that have no token yet. The middle factor falls if long prefills prove
      faster.
    - Buffered output: `2 * tokens / decode rate`, for the largest `max_tokens` that is not streamed
      or has tools, and the rest of cancelled replies.

    The default base is {HANG_SECONDS:.0f} s for llama.cpp and Ollama while their CPU is idle, and
    otherwise twice that. Other servers may be silent while they compile a kernel. They get
    {COMPILE_SECONDS:.0f} s if their processes cannot be seen or are allocating memory, or if the
    log of vLLM or SGLang cannot be read. So does any server whose log announces a compile.

    The first reply gets {FIRST_REPLY_SECONDS:.0f} s, as does the first after {UNLOADED_SECONDS}
    idle seconds, since a model may have to load. A stopped process gets {STOPPED_SECONDS:.0f} s.
    While the metrics show that other clients get tokens, the deadline is {BEHIND_OTHERS} times as
    long.
    """

    name = "hang"
    kind = FaultKind(
        "hang",
        rank=20,
        happened="The server hung",
        grounds="No token moved for longer than the open prompts can explain.",
        severity=Severity.FATAL,
        lasting=True,
    )
    needs_traffic = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._base: float | None = info.options.hang_after
        self._watched = self._log_is_read = False

    def boot(self) -> None:
        self._answered = self._hung = False
        self._last_request = self.now
        self._busy = self._stopped = False
        self._process_seen = self._allocated = self._compiling_until = float("-inf")
        self._compile_seen = float("-inf")
        self._footprint = (0.0, 0.0)  # The memory and the number of processes at their last change.
        self._counters: list[float | None] = []
        self._counters_moved = self._scraped = 0.0
        self._longest = self._last = 0.0
        self._endpoint_heard: float | None = None
        self._prefill = PrefillCost()

    def on_start(self, started: Started) -> None:
        if started.t > self._last_request + UNLOADED_SECONDS and not self._last:
            self._answered = False
        self._last_request = started.t

    def review(self, exchange: Exchange) -> None:
        self._prefill.learn(exchange, self.profile.prefill_rate)
        self._answered |= exchange.completed
        self._last_request = exchange.ended

    def on_event(self, event: Event) -> None:
        # The harness was not listening, so the silence proves nothing.
        if isinstance(event, Stalled):
            self._counters_moved = event.t
            self._endpoint_heard = self._endpoint_heard and event.t
        elif isinstance(event, MonitorStatus) and event.name == "engine log":
            self._log_is_read = event.working
        elif isinstance(event, Compiling):
            self._compile_seen = event.t
            seconds = max(COMPILE_SECONDS, event.seconds)
            self._compiling_until = max(self._compiling_until, event.t + seconds)

    def on_sample(self, sample: Sample) -> None:
        if sample.source == "process":
            self._feed_process(sample)
        elif sample.source == "metrics":
            self._feed_metrics(sample)
        elif sample.source == "traffic":
            self._feed_traffic(sample)
        elif sample.source == "endpoint":
            self._feed_endpoint(sample)

    def deadline(self, load: dict[str, float]) -> float:
        if self._stopped:  # A process that is not running is not prefilling.
            return min(self._base or STOPPED_SECONDS, STOPPED_SECONDS)
        if self._base is None and not self._answered:
            return FIRST_REPLY_SECONDS
        # A server that came back from a silence before may do so again.
        base = self._base or max(self._compile_allowance(load.get("silence", 0)), 2 * self._longest)
        longest, total = load.get("prefill_longest", 0), load.get("prefill_total", 0)
        cost = self._prefill.seconds_a_token(longest, self.profile.prefill_rate or SLOWEST_PREFILL)
        prefill = prefill_allowance(longest, total) * cost
        held = 2 * load.get("held_tokens", 0) / (self.profile.decode_rate or SLOWEST_DECODE)
        return base + prefill + held

    def _compile_allowance(self, silence: float) -> float:
        """A kernel is compiled at its first use, and no token moves meanwhile."""
        compiles = named(self.profile.dialect).compiles_kernels
        announced = self._compiling_until - (self.now - silence)
        if self._compile_seen >= self.now - silence - ANNOUNCED_SECONDS:
            return max(COMPILE_SECONDS, announced)
        if compiles is not False:
            # A container hides its processes.
            unseen = self.now > self._process_seen + HANG_SECONDS
            unlogged = compiles and not self._log_is_read
            if unseen or unlogged or (self._busy and self.now < self._allocated + HANG_SECONDS):
                return COMPILE_SECONDS
        # Even an idle process may be waiting for another's compile, or for a download of kernels.
        return HANG_SECONDS * (2 if self._busy or compiles is not False else 1)

    def _feed_process(self, sample: Sample) -> None:
        values, self._process_seen = sample.values, sample.t
        self._busy, self._stopped = values.get("cpu_percent", 0) > 50, values.get("stopped", 0) > 0
        memory, count = values.get("memory_mib", 0), values.get("count", 0)
        if abs(memory - self._footprint[0]) > ALLOCATING_MIB or count != self._footprint[1]:
            self._footprint, self._allocated = (memory, count), sample.t

    def _feed_traffic(self, sample: Sample) -> None:
        silence = sample.values.get("silence", 0)
        self._watched |= sample.values.get("generated", 0) > 0
        if silence < self._last and self._answered and self.profile.prefill_rate:
            self._longest = max(self._longest, self._last)
        self._last, deadline = silence, self.deadline(sample.values)
        everyone = min(silence, sample.t - self._counters_moved)
        waiting = int(sample.values.get("in_flight", 0))
        self._judge(
            everyone > deadline or silence > BEHIND_OTHERS * deadline,
            sample.t,
            silence,
            f"No token came for {silence:.0f} s with {waiting} of our requests open; "
            f"{deadline:.0f} s were allowed{', as a process is stopped' * self._stopped}.",
        )

    def _feed_metrics(self, sample: Sample) -> None:
        counters = [sample.values.get(name) for name in COUNTERS]
        open_requests = sample.values.get("running", 0) + sample.values.get("waiting", 0)
        watching = self.info.command == "watch" and any(c is not None for c in counters)
        # Across a gap in the scrapes, a standstill is not known to have lasted.
        gap, self._scraped = sample.t - self._scraped > 30, sample.t
        if counters != self._counters or (watching and (gap or not open_requests)):
            self._counters, self._counters_moved = counters, sample.t
        if watching:
            self._watched = True
            still = sample.t - self._counters_moved
            self._longest = max(self._longest, still)
            words = f"No counter moved for {still:.0f} s with {open_requests:.0f} requests open."
            allowed = self._base or max(WATCH_SECONDS, self._compiling_until - (sample.t - still))
            self._judge(still > allowed, sample.t, still, words)

    def _feed_endpoint(self, sample: Sample) -> None:
        """A frozen server gives no metrics at all, so only its port can show the hang."""
        if sample.values.get("answered"):
            self._endpoint_heard = sample.t
        elif self.info.command == "watch" and self._endpoint_heard is not None:
            still = sample.t - self._endpoint_heard
            allowed = STOPPED_SECONDS if self._stopped else WATCH_SECONDS
            words = f"The server's port was open but answered nothing for {still:.0f} s."
            self._judge(still > min(allowed, self._base or allowed), sample.t, still, words)

    def _judge(self, hung: bool, t: float, silence: float, summary: str) -> None:
        if hung and not self._hung:
            self.findings.append(
                Finding(kind="hang", t=t, since=t - silence, summary=summary, signature="no tokens")
            )
        self._hung = hung

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._watched:
            return Verdict.UNKNOWN, "no token was seen to move, in replies or in metrics"
        if ends_in_silence(self._last, self.info):
            return Verdict.UNKNOWN, f"the run ended {self._last:.0f} s into a silence"
        return Verdict.PASS, f"the longest silence was {max(self._longest, self._last):.1f} s"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        patience = fault.options.hang_after or HANG_SECONDS
        return Reproduction(
            "After these requests, no token comes.",
            partial(find_hang, patience=patience),
            search_detector=partial(find_hang, patience=min(patience, SEARCH_SECONDS)),
            extra_seconds=max(0, patience - SEARCH_SECONDS),
            silent_seconds=patience,
            sees_failures=True,
            needs=("stream",),
        )
