"""`crash`: any exit or restart that we did not ask for, whatever its status."""

import asyncio
import re
from collections import deque
from functools import partial

from repro.analysis.checks.base import Check, FaultKind, Finding, Severity, Verdict
from repro.analysis.checks.reproduction import (
    FAILURES,
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    next_round,
)
from repro.analysis.signatures import generalise, message_pattern
from repro.analysis.thresholds import (
    HELPER_SECONDS,
    RESIDENT_SECONDS,
    RETIRING_SECONDS,
    UNLOADING_SECONDS,
    WORKER_MEMORY_SHARE,
)
from repro.core.events import (
    EndpointDown,
    EndpointUp,
    Event,
    FatalLine,
    MonitorStatus,
    OomKill,
    Probed,
    ProcessEnded,
    ProcessReplaced,
    Restarted,
    Segfault,
    ServerExited,
    WorkerRetiring,
)
from repro.core.exchange import Exchange
from repro.core.record import RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.monitors.logs.fatal_rules import ANNOUNCEMENTS, CUDA_CAUSES
from repro.monitors.logs.lines import without_source_folder
from repro.monitors.ownership import OURS
from repro.servers import named

LOGGED_LEAD = "The server logged: "
ORDERLY = ("exit status 0", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
FAULT_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


class WorkerDeaths:
    """Tells a worker that died from a process that ended in an orderly way."""

    def __init__(self) -> None:
        self._open = 0
        # The moments at which no request was left open.
        self._idle_moments = deque[float](maxlen=256)
        self._sent = self._retirement_announced = float("-inf")
        # These count as deaths if a replacement appears.
        self._possible_deaths = deque[ProcessEnded](maxlen=64)

    def request_began(self) -> None:
        self._open += 1

    def request_ended(self, t: float) -> None:
        self._open, self._sent, moments = max(0, self._open - 1), t, self._idle_moments
        if not self._open and (not moments or t > moments[-1] + RESIDENT_SECONDS / 5):
            moments.append(t)

    def death_in(self, event: Event) -> Event | None:
        """Returns the end of a worker, if this event shows that it was a death."""
        if isinstance(event, WorkerRetiring):
            self._retirement_announced = event.t
        elif isinstance(event, ProcessEnded) and self._was_a_worker(event):
            return self._judge(event)
        elif isinstance(event, ProcessReplaced):
            pid = event.pid
            return next((end for end in self._possible_deaths if end.pid == pid), None)
        return None

    def _was_a_worker(self, end: ProcessEnded) -> bool:
        """A worker holds a port or a good share of the memory, and is not made for one request."""
        if not (end.listened or end.memory_share >= WORKER_MEMORY_SHARE):
            return False
        ended = end.t - end.ended_ago
        born, latest = ended - end.seconds, ended - RESIDENT_SECONDS
        return bool(end.from_boot) or any(born < t < latest for t in self._idle_moments)

    def _judge(self, end: ProcessEnded) -> Event | None:
        how = end.how
        retired = how is None and end.t < self._retirement_announced + RETIRING_SECONDS
        if how in ORDERLY or retired:
            return None
        idle = not self._open and end.t > self._sent + UNLOADING_SECONDS
        resident = end.from_boot
        served = end.listened or (resident and how is not None)
        if how in FAULT_SIGNALS or (served and not idle):
            return end
        if not (resident or how == "SIGKILL" or end.seconds > HELPER_SECONDS):
            return None
        # It may have been a compiler, or an idle model's runner. Neither is replaced at once.
        self._possible_deaths.append(end)
        return None


# The weights of the findings that can name a crash, from the least informative to the most.
WORKER, PORT, EXIT, ANNOUNCED, SIGNAL_LOGGED, SIGNAL_SEEN, KERNEL, LOGGED = range(8)
WORKER_DIED = "worker died"
CRASH_MONITORS = ("endpoint", "processes", "engine log")
RESTART_LAG = 15  # The metrics may show a known restart for this many seconds more.
_ORIGIN = re.compile(r"^\S*/([\w.-]+):\d+:")


def fatal_signature(event: FatalLine) -> str:
    cause = event.cause
    if cause in ("illegal_memory", "device_assert", "out_of_memory", "nccl", "watchdog"):
        return cause  # The frame is only where the error surfaced.
    if cause in CUDA_CAUSES:
        return f"{cause}:{generalise(event.text.rpartition('rror: ')[2])}"
    text = generalise(_ORIGIN.sub(r"\1:", event.text))
    return ":".join(filter(None, [cause, event.frame, text]))


def announces_death(reply: Reply, pattern: str | re.Pattern[str]) -> bool:
    return reply.outcome == "error" and bool(pattern and re.search(pattern, reply.error or ""))


async def find_crash(server: Server, restarts: bool, message: str, wait: float) -> str | None:
    """A server that `restarts` its runner shows the crash only to the requests in flight."""
    if await is_gone(server, 0.1):
        raise RuntimeError("the server is not up")
    while replies := await next_round(server, *FAILURES):
        for _, reply in replies:
            unended = reply.outcome == "completed" and not (
                reply.finish_reason or reply.done_marker
            )
            cut_off = unended or reply.outcome in ("broken", "unreachable")
            if restarts and (cut_off or announces_death(reply, message)):
                return f"the server died in a request: {reply.error or 'the stream just ended'}"
            failed = cut_off or reply.outcome in FAILURES or reply.finish_reason == "abort"
            if failed and await is_gone(server, 20):
                return "the server failed a request, and is gone"
            if cut_off:
                raise RuntimeError("a request was cut off, yet the server answers")
            if failed:
                break
    return "the server is gone" if await is_gone(server, wait) else None


async def is_gone(server: Server, within_seconds: float) -> bool:
    for _ in range(int(10 * within_seconds)):
        await asyncio.sleep(0.1)
        if (await server.page("/health"))[0] in (0, 500, 502, 503):
            return True
    return False


class Crash(Check):
    """The server's process or port is lost, or it restarts, although `repro` did not ask for that.

    Even exit status 0 counts, as do an OOM kill, a segfault, and a message that the engine died.

    A supervisor can hide a dead worker from every client, so the server's processes are watched
    too. A worker holds the port or {WORKER_MEMORY_SHARE:.0%} of the memory, and was not started for
    one request. Its end is `crash:worker died` if a fault signal killed it, it had run since the
    boot and failed under traffic, another process replaced it within a minute, or the supervisor
    logged its death. Status 0, SIGTERM, an announced restart and a helper that lives under
    {HELPER_SECONDS} s are no faults. Reading the status of a process that is not our child takes
    Linux 6.15.
    """

    name = "crash"
    kind = FaultKind(
        "crash",
        rank=10,
        happened="The server crashed",
        grounds="The server ended or restarted, and nothing of ours asked it to.",
        severity=Severity.FATAL,
        lasting=True,
    )
    needs_traffic = False

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._watched = False

    def boot(self) -> None:
        self._restart_known_until = 0.0
        self._cause: FatalLine | None = None  # An error in the log that may or may not prove fatal.
        self._workers = WorkerDeaths()

    def on_start(self, started: Started) -> None:
        self._workers.request_began()

    def review(self, exchange: Exchange) -> None:
        self._workers.request_ended(exchange.ended)
        if exchange.completed:
            return
        t, reply = exchange.ended, exchange.reply
        said = reply.error or ""
        if reply.outcome is Outcome.UNREACHABLE:
            self._add(t, "The server's port refused a connection.", "port closed", PORT)
        elif announces_death(reply, ANNOUNCEMENTS.pattern):
            # Ollama restarts a dead runner by itself, so its port never closes.
            self._add(t, f"The server says: {said[:300]}", "engine died", EXIT)

    def on_event(self, event: Event) -> None:
        if isinstance(event, MonitorStatus) and event.name in CRASH_MONITORS:
            self._watched |= event.working
        elif isinstance(event, ServerExited):
            how = event.how
            self._add(event.t, event.text, how, SIGNAL_SEEN if how.startswith("SIG") else EXIT)
        elif isinstance(event, EndpointDown):
            self._add(event.t, event.text, "port closed", PORT)
            self._restart_known_until = float("inf")
        elif isinstance(event, EndpointUp):
            self._restart_known_until = event.t + RESTART_LAG
        elif isinstance(event, Restarted) and event.t > self._restart_known_until:
            self._add(event.t, f"The server restarted. {event.text}", "restart", PORT)
        elif isinstance(event, OomKill | Segfault) and event.owner == OURS:
            self._add(event.t, event.meaning, event.kind, KERNEL)
        elif isinstance(event, FatalLine):
            self._cause = event
            if event.deadly:
                self._add_cause()
        elif not named(self.profile.dialect).kills_its_runners and (
            end := self._workers.death_in(event)
        ):
            self._add(end.t, f"A worker of the server died. {end.text}", WORKER_DIED, WORKER)

    def _add(self, t: float, summary: str, signature: str, weight: int) -> None:
        if self._cause and t - self._cause.t < 30:
            self._add_cause()
        self.findings.append(
            Finding(kind="crash", t=t, summary=summary, signature=signature, weight=weight)
        )

    def _add_cause(self) -> None:
        assert self._cause
        event, self._cause = self._cause, None
        rank = event.rank
        weight = SIGNAL_LOGGED if event.cause == "signal" else LOGGED + rank
        self.findings.append(
            Finding(
                kind="crash",
                t=event.t,
                summary=LOGGED_LEAD + without_source_folder(event.text),
                signature=fatal_signature(event) if rank else "engine died",
                weight=weight if rank else ANNOUNCED,
            )
        )

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._watched:
            return Verdict.UNKNOWN, "neither the server's port, processes nor log were watched"
        return Verdict.PASS, "no exit, restart or fatal error was seen"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        if fault.cause == WORKER_DIED:
            raise UncheckableError("the server hides its worker's death from every client")
        served = any(isinstance(event, Probed) and event.served for event in fault.events)
        gone = not served and any(isinstance(e, ServerExited | EndpointDown) for e in fault.events)
        errors = (exchange.reply.error or "" for exchange in fault.past[::-1][:64])
        said = next(filter(None, map(ANNOUNCEMENTS.pattern.search, errors)), None)
        # The server may die a while after its last request.
        idle = fault.t - max((exchange.ended for exchange in fault.past), default=fault.t)
        detector = partial(
            find_crash,
            restarts=not gone,
            message=message_pattern(said[0]) if said and not gone else "",
            wait=round(min(30, max(0.5, 2 * idle)), 1),
        )
        return Reproduction("These requests kill the server.", detector, sees_failures=True)
