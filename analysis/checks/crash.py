"""`crash`: any exit or restart that we did not ask for, whatever its status."""

import re

from analysis.checks.base import Check, Finding, Verdict, generalise
from analysis.record import Ended, Item, RunInfo
from monitors.logs.fatal_rules import ANNOUNCEMENTS, CUDA_CAUSES
from monitors.ownership import OURS
from monitors.types import Event
from workloads.types import Outcome, Reply

# What names a crash, from the least telling to the most.
PORT, EXIT, ANNOUNCED, SIGNAL_LOGGED, SIGNAL_SEEN, KERNEL, LOGGED = range(7)
RESTART_ECHO = 15  # Seconds after a known restart in which the metrics will show it too.
_ORIGIN = re.compile(r"^\S*/([\w.-]+):\d+:")


def fatal_signature(event: Event) -> str:
    cause = str(event.data.get("cause"))
    if cause in ("illegal_memory", "device_assert", "out_of_memory", "nccl", "watchdog"):
        return cause  # The frame is only where the error surfaced.
    if cause in CUDA_CAUSES:
        return f"{cause}:{generalise(event.text.rpartition('rror: ')[2])}"
    text = generalise(_ORIGIN.sub(r"\1:", event.text))
    return ":".join(filter(None, [cause, str(event.data.get("frame", "")), text]))


class Crash(Check):
    name = "crash"

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._watched = False

    def boot(self) -> None:
        self._restart_known_until = 0.0
        self._cause: Event | None = None  # An error in the log that may or may not prove fatal.

    def feed(self, item: Item) -> None:
        if isinstance(item, Ended):
            self._feed_reply(item.t, item.reply)
        elif isinstance(item, Event):
            self._feed_event(item)

    def _feed_reply(self, t: float, reply: Reply) -> None:
        said = reply.error or ""
        if reply.outcome is Outcome.UNREACHABLE:
            self._add(t, "The server's port refused a connection.", "port closed", PORT)
        elif reply.outcome is Outcome.ERROR and ANNOUNCEMENTS.pattern.search(said):
            # Ollama restarts a dead runner by itself, so its port never closes.
            self._add(t, f"The server says: {said[:300]}", "engine died", EXIT)

    def _feed_event(self, item: Event) -> None:
        if item.kind == "monitor" and item.data.get("name") in (
            "endpoint",
            "processes",
            "engine log",
        ):
            self._watched |= bool(item.data.get("working"))
        elif item.kind == "exit":
            how = str(item.data.get("how", "exit"))
            self._add(item.t, item.text, how, SIGNAL_SEEN if how.startswith("SIG") else EXIT)
        elif item.kind == "down":
            self._add(item.t, item.text, "port closed", PORT)
            self._restart_known_until = float("inf")
        elif item.kind == "up":
            self._restart_known_until = item.t + RESTART_ECHO
        elif item.kind == "restart" and item.t > self._restart_known_until:
            self._add(item.t, f"The server restarted. {item.text}", "restart", PORT)
        elif item.kind in ("oom_kill", "segfault") and item.data.get("owner") == OURS:
            self._add(item.t, str(item.data.get("meaning")), item.kind, KERNEL)
        elif item.kind == "fatal":
            self._cause = item
            if item.data.get("deadly"):
                self._add_cause()

    def _add(self, t: float, summary: str, signature: str, weight: int) -> None:
        if self._cause and t - self._cause.t < 30:
            self._add_cause()
        self.findings.append(
            Finding(kind="crash", t=t, summary=summary, signature=signature, weight=weight)
        )

    def _add_cause(self) -> None:
        assert self._cause
        event, self._cause = self._cause, None
        rank = int(event.data.get("rank", 0))
        weight = SIGNAL_LOGGED if event.data.get("cause") == "signal" else LOGGED + rank
        self.findings.append(
            Finding(
                kind="crash",
                t=event.t,
                summary=f"The server logged: {event.text}",
                signature=fatal_signature(event) if rank else "engine died",
                weight=weight if rank else ANNOUNCED,
            )
        )

    def otherwise(self) -> tuple[Verdict, str]:
        if not self._watched:
            return Verdict.UNKNOWN, "neither the server's port, processes nor log were watched"
        return Verdict.PASS, "no exit, restart or fatal error was seen"
