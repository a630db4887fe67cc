"""`resource_leak`: an idle server's memory keeps growing, on the host or on its GPUs."""

import glob
import math
import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from repro.analysis.checks.base import CROWDED, Check, Verdict
from repro.analysis.checks.reproduction import (
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    next_round,
)
from repro.analysis.checks.resources import Gauges, constant_traffic, is_idle_reading
from repro.analysis.durations import format_duration
from repro.analysis.oracles.follow_up import (
    ControlBatch,
    FollowUp,
    Impact,
    Priority,
    Scope,
    Steps,
    again,
    ask,
)
from repro.analysis.thresholds import (
    KEEPS_PACE,
    LEAK_SECONDS,
    LEAST_GROWTH_MIB,
    LEAST_GROWTH_SHARE,
    WARM_UP,
)
from repro.core.events import Closing, Event
from repro.core.exchange import Exchange

ROUNDS, BATCHES = 5, 3
LEAST_READINGS, MOST_READINGS = 6, 2048
SECONDS_BETWEEN_TESTS = 600
LEVELLING = 0.5  # Growth is levelling off once its pace has fallen to this share.
# A script wants the memory to grow in this many steps of this size. The first is the warm-up.
STEPS, STEP_MIB = 5, 8
LEAST_SCRIPT_ROUNDS, MOST_SCRIPT_ROUNDS = 20, 5000


def read_proc(path: str, link: bool = False) -> str:
    """A process may end while it is being read."""
    try:
        return os.readlink(path) if link else Path(path).read_text(errors="replace")  # noqa: PTH115
    except OSError:
        return ""


def listening_at(url: str) -> list[str]:
    """Returns the ids of the processes that listen at the URL."""
    address = urlsplit(url if "//" in url else f"//{url}")
    rows = map(str.split, (read_proc("/proc/net/tcp") + read_proc("/proc/net/tcp6")).splitlines())
    port = f":{address.port or 80:04X}"
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(port) and row[3] == "0A"}
    files = glob.glob("/proc/[0-9]*/fd/*")  # noqa: PTH207
    found = list({file.split("/")[2] for file in files if read_proc(file, True) in sockets})
    is_proxy = any(re.match("docker|ssh|rootless", read_proc(f"/proc/{p}/comm")) for p in found)
    if is_proxy or not found or address.hostname not in ("localhost", "127.0.0.1", "::1"):
        raise LookupError("run this beside the server, as its user, so that /proc shows its memory")
    return found


def memory_mib(listeners: list[str]) -> tuple[float, float]:
    """Returns what is in use and what is allocated, with the workers that have started since."""
    files = glob.glob("/proc/[0-9]*/status")  # noqa: PTH207
    status, pids = {file.split("/")[2]: read_proc(file) for file in files}, list(listeners)
    for pid in pids:
        pids += [p for p in status if f"PPid:\t{pid}\n" in status[p] and p not in pids]
    text = "".join(status.get(pid, "") for pid in pids)
    used, allocated = (
        sum(map(int, re.findall(rf"(?:{fields}):\s+(\d+)", text))) / 1024
        for fields in ("RssAnon|VmSwap", "VmData")
    )
    return used, allocated


async def find_memory_growth(server: Server, steps: int, step_mib: float) -> str | None:
    """Memory must be both allocated and used, and its last step may not come much more slowly."""
    listeners, rounds = listening_at(server.url), 0
    marks = [(0, *memory_mib(listeners))]
    while await next_round(server):
        rounds, (used, allocated) = rounds + 1, memory_mib(listeners)
        _, used_then, allocated_then = marks[-1]
        if min(used - used_then, allocated - allocated_then) >= step_mib:
            marks.append((rounds, used, allocated))
        if len(marks) > steps and rounds - marks[-2][0] <= 3 * (marks[2][0] - marks[1][0]):
            return f"the server's memory keeps growing, in MiB: {[round(m[1]) for m in marks]}"
    return None


class MemoryReading(NamedTuple):
    """An idle reading of the server's memory, with the work done by then."""

    t: float
    used: float
    allocated: float
    requests: int
    tokens: int

    def grown(self, since: "MemoryReading") -> float:
        """Returns MiB. Touching a pool that was allocated at boot does not count as growth."""
        return min(self.used - since.used, self.allocated - since.allocated)


class Memory(Check):
    """Host memory grows by {LEAST_GROWTH_MIB} MiB and {LEAST_GROWTH_SHARE:.0%} after a run's first
    third, and keeps growing.

    It must do so through five further rounds of identical traffic, which are sent every ten minutes
    and at the end. A pass takes {LEAK_SECONDS} s. Only memory that is both in use and newly
    allocated counts. llama.cpp, and Ollama after 0.24, may first fill their prompt cache, which is
    8 GiB unless the log states its size.

    The verdict gives the rate, and how long the machine's free memory lasts. A container's own
    limit is not read. A leak is levelling off if its growth for each request has halved.
    """

    name, what, signature = "resource_leak/memory", "memory", "memory"
    kind = Gauges.kind
    readings = "memory_mib", "allocated_mib"  # The names of what is in use, and what is allocated.
    free = "free_mib"
    least_share = LEAST_GROWTH_SHARE

    def boot(self) -> None:
        self._history: list[MemoryReading] = []
        self._requests = self._tokens = 0
        self._canary: Exchange | None = None
        self._tried = self.now
        self._crowded = self._reported = False

    def on_event(self, event: Event) -> None:
        if isinstance(event, Closing):
            self._test_if_grown()

    def _reading(self, idle: Exchange) -> MemoryReading:
        used, allocated = (idle.after[name] for name in self.readings)
        return MemoryReading(self.now, used, allocated, self._requests, self._tokens)

    def review(self, exchange: Exchange) -> None:
        self._requests += 1
        self._tokens += exchange.reply.generated + (exchange.reply.prompt_tokens or 0)
        if (
            is_idle_reading(exchange)
            and self.readings[0] in exchange.after
            and not exchange.control
        ):
            self._canary, self._crowded = exchange, self._crowded or exchange.foreign_traffic
            self._history.append(self._reading(exchange))
            if len(self._history) > MOST_READINGS:
                self._history = self._history[::2]
            if self.now > self._tried + SECONDS_BETWEEN_TESTS:
                self._test_if_grown()

    @property
    def _warm(self) -> MemoryReading:
        first, last = self._history[0].t, self._history[-1].t
        return max(each for each in self._history if each.t <= first + WARM_UP * (last - first))

    @property
    def _has_grown(self) -> bool:
        return self._history[-1].grown(self._warm) > max(
            LEAST_GROWTH_MIB, self.least_share * self._warm.used
        )

    @property
    def _fits_its_cache(self) -> bool:
        return self._history[-1].grown(self._history[0]) <= 1.25 * self.profile.prompt_cache_mib

    def _test_if_grown(self) -> None:
        self._tried = self.now
        if (
            self._canary is None
            or self._crowded
            or self._reported
            or len(self._history) < LEAST_READINGS
        ):
            return
        if self._has_grown and not self._fits_its_cache:
            steps = self._follow_up(self._canary, self._warm, self._history[-1])
            self.follow_ups.open(self.name, self._canary, steps, Priority.SUSPECT)

    def _round(self, canary: Exchange, number: int) -> Steps[MemoryReading]:
        for batch in range(1, BATCHES + 1):
            seed = f"{canary.id}/{number}/{batch}"
            yield ControlBatch(f"traffic, {number}.{batch}", constant_traffic(self.profile, seed))
        return self._reading(
            (yield from ask(f"idle, {number}", replace(again(canary), max_tokens=1)))
        )

    def _follow_up(self, canary: Exchange, warm: MemoryReading, last: MemoryReading) -> FollowUp:
        def keeps_pace(then: MemoryReading, now: MemoryReading, growth: float) -> bool:
            """Compares it with the run's own growth, for each request or for each token."""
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
                f"The server's {self.what} grew from {warm.used:,.0f} to {now.used:,.0f} MiB in "
                f"the {now.t - warm.t:,.0f} s after its warm-up, and still grows by "
                f"{now.grown(first) / (now.requests - first.requests):.2f} MiB with each "
                f"short request. {self._outlook(canary, warm, last)}"
            )
            self.report(canary, words, self.signature, impact=Impact(Scope.EVERYONE))

    def _outlook(self, canary: Exchange, warm: MemoryReading, last: MemoryReading) -> str:
        """Holds the growth for each request in the run's last part against that before it."""
        halfway = (warm.requests + last.requests) / 2
        middle = min(self._history, key=lambda each: abs(each.requests - halfway))
        early, late = (
            end.grown(start) / max(1, end.requests - start.requests)
            for start, end in ((warm, middle), (middle, last))
        )
        rate = 60 * last.grown(warm) / max(1, last.t - warm.t)
        words = f"That was {rate:,.1f} MiB a minute, and it is "
        if late < LEVELLING * early:
            words += f"levelling off: the pace has fallen to {max(0, late) / early:.0%}."
        else:
            words += "not levelling off."
        if free := canary.after.get(self.free):
            left = format_duration(60 * free / rate)
            words += f" At that rate, the {free:,.0f} MiB that are free run out in about {left}."
        return words

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction | None:
        if fault.cause != cls.signature:
            return None
        if cls is not Memory or not fault.memory_mib:
            raise UncheckableError(f"a short script cannot read a server's {cls.what}")
        (since, before), (_, after) = (
            fault.memory_mib[i] for i in (len(fault.memory_mib) // 2, -1)
        )
        requests = sum(exchange.began >= since for exchange in fault.past)
        # A round may be shrunk to one request, and that may leak only half as much as the usual.
        rounds = math.ceil(2 * STEPS * STEP_MIB * requests / max(1, after - before))
        return Reproduction(
            "With each round of these requests, the server's memory grows. Run it on that machine.",
            partial(find_memory_growth, steps=STEPS, step_mib=STEP_MIB),
            rounds_to_show=min(MOST_SCRIPT_ROUNDS, max(LEAST_SCRIPT_ROUNDS, rounds)),
        )

    def otherwise(self) -> tuple[Verdict, str]:
        if len(self._history) < LEAST_READINGS:
            return (
                Verdict.UNKNOWN,
                f"the server's {self.what} was read too seldom, or not at all",
            )
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        first, last = self._history[0], self._history[-1]
        words = f"{self.what} changed by {last.grown(self._warm):+,.0f} MiB after the warm-up"
        if last.t < first.t + LEAK_SECONDS:
            return Verdict.UNKNOWN, f"a slow leak takes {LEAK_SECONDS // 60} minutes to rule out"
        if not self._has_grown:
            return Verdict.PASS, words
        if self._fits_its_cache:
            return Verdict.UNKNOWN, f"{words}, which its prompt cache may explain"
        if self.follow_ups.pending:
            return Verdict.UNKNOWN, f"{words}, and the run ended before that could be tested"
        return Verdict.PASS, f"{words}, but did not keep growing under even traffic"


class GpuMemory(Memory):
    """The server's own GPU memory grows by {LEAST_GROWTH_MIB} MiB, and keeps growing as host memory
    would.

    PyTorch keeps what it has allocated, so its memory grows until the largest batch has come. The
    test traffic has no larger batch, so only a leak goes on growing under it.
    """

    name, what, signature = "resource_leak/gpu_memory", "GPU memory", "GPU memory"
    readings = "gpu_memory_mib", "gpu_memory_mib"
    free = "gpu_free_mib"
    least_share = 0  # A server takes most of its GPU at boot, and a leak has little room to fill.

    @property
    def _fits_its_cache(self) -> bool:
        return False  # The prompt cache lies in host memory.
