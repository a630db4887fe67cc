"""The live view: a status that updates in place on a terminal, and plain lines anywhere else."""

import contextlib
import time
from collections.abc import Iterator

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from repro.analysis import wording
from repro.analysis.faults.evidence import EVIDENCE
from repro.cli.printing import one_line
from repro.core.events import (
    Event,
    Launched,
    Leftover,
    MonitorStatus,
    PhaseBegan,
    ProfileLearned,
    Ready,
    Resumed,
    Sample,
    Stopping,
    Waiting,
)
from repro.core.profile import Profile
from repro.core.record import Ended, Item
from repro.runner.run import Run

PLAIN_EVERY = 10.0
LOADING_EVERY = 30.0
LINE_CHARS = 400


class View:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._began = self._printed = time.monotonic()
        self._stage = "starting"
        self._latest: dict[str, dict[str, float]] = {}
        self._before: Sample | None = None
        self._rate = 0.0
        self._longest = 0
        self._introduced: set[str | None] = set()  # Each workload is announced only once.

    @contextlib.contextmanager
    def showing(self, run: Run) -> Iterator[None]:
        seed = "" if run.info.seed is None else f", seed {run.info.seed}"
        self._print(f"Recording to {run.folder}{seed}.")
        if not self._console.is_terminal:
            yield
            return
        live = Live(get_renderable=self._status, console=self._console, transient=True)
        with contextlib.suppress(OSError), live:
            yield

    def feed(self, item: Item) -> None:
        if isinstance(item, Ended):
            reply = item.reply
            self._longest = max(self._longest, (reply.prompt_tokens or 0) + reply.generated)
        elif isinstance(item, Sample):
            self._take(item)
        elif isinstance(item, Event):
            self._tell(item)

    def _take(self, sample: Sample) -> None:
        self._latest[sample.source] = sample.values
        if sample.source == "traffic":
            if self._before and sample.t > self._before.t + 0.5:
                gained = sample.values["generated"] - self._before.values["generated"]
                self._rate = gained / (sample.t - self._before.t)
            self._before = sample
        every = PLAIN_EVERY if "traffic" in self._latest else LOADING_EVERY
        if not self._console.is_terminal and sample.t > self._printed + every:
            self._printed = sample.t
            self._print(self._figures())

    def _tell(self, event: Event) -> None:
        stages = {Launched: "loading", Ready: "ready", Stopping: "stopping"}
        workload = event.workload if isinstance(event, PhaseBegan) else None
        self._stage = workload or stages.get(type(event), self._stage)
        if isinstance(event, MonitorStatus) and not event.working:
            self._print(f"No {event.name} monitor: {event.text}")
        elif isinstance(event, ProfileLearned) and event.settled and event.profile.prefill_rate:
            self._print(_describe(event.profile))
        elif isinstance(event, Launched | Waiting | Ready | Resumed):
            self._print(event.text)
        elif isinstance(event, PhaseBegan) and workload not in self._introduced:
            self._introduced.add(workload)
            self._print(event.text)
        elif isinstance(event, EVIDENCE) and (
            self._stage != "stopping" or isinstance(event, Leftover)
        ):
            self._print(f"{event.source}: {event.text}", "yellow")

    def _figures(self) -> str:
        parts = [self._stage]
        if traffic := self._latest.get("traffic"):
            parts += [
                f"{traffic['generated']:,.0f} tokens ({self._rate:,.0f}/s)",
                f"{traffic['completed']:,.0f} requests done",
                f"{traffic['in_flight']:.0f} in flight",
                f"context {self._longest:,}",
            ]
            if traffic["silence"] > 3:
                parts.append(f"silent for {traffic['silence']:.0f} s")
        elif "running" in (metrics := self._latest.get("metrics", {})):
            parts.append(f"{metrics['running']:.0f} requests running")
        if "utilisation" in (gpu := self._latest.get("gpu", {})):
            parts.append(f"GPU {gpu['utilisation']:.0f}%")
        return " | ".join(parts)

    def _status(self) -> Text:
        return Text(f"{self._clock()} {self._figures()}", "bold")

    def _clock(self) -> str:
        return f"[{time.monotonic() - self._began:6.1f}s]"

    def _print(self, text: str, style: str = "") -> None:
        line = f"{self._clock()} {one_line(text)[:LINE_CHARS]}"
        with contextlib.suppress(OSError):  # A closed pipe must not end the run.
            if self._console.is_terminal:
                self._console.print(Text(line, style))
            else:
                print(line, flush=True)


def _describe(learned: Profile) -> str:
    profile = msgspec.structs.asdict(learned) | {"logprobs": bool(learned.logprobs)}
    features = ", ".join(
        f"{wording.label(name)} {wording.setting(profile[name])}"
        for name in ("context_limit", "cache_block", "tools", "logprobs", "reasons_first")
    )
    return (
        f"{profile['model']} ({profile['dialect']} dialect): {features}; "
        f"{profile['prefill_rate']:,.0f} prompt and {profile['decode_rate']:,.0f} output tokens/s"
    )
