"""Counts how much a run asked of the server, which says how much `clean` is worth."""

import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from repro.analysis.accuracy import is_right
from repro.core.events import Event, Ready, Sample, Stopping
from repro.core.record import Ended, Item, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import HARNESS_WORKLOADS, OVERLONG, PROBE

# With no fault in n trials, rates above this over n are ruled out at 95%.
RULE_OF_THREE = -math.log(0.05)
TURNED_AWAY = (Outcome.REFUSED, Outcome.TOO_LONG, Outcome.BUSY)
SATURATED = 0.85  # A harness that is busy for this share of the time keeps replies waiting.


class WorkloadExposure(Struct, kw_only=True):
    name: str
    requests: int = 0
    completed: int = 0
    cancelled: int = 0  # The harness disconnected.
    refused: int = 0
    generated_tokens: int = 0
    longest_context: int = 0
    peak_concurrency: int = 0  # It counts other workloads' requests that were in flight too.

    def count(self, reply: Reply, prompt: int) -> None:
        self.completed += reply.outcome is Outcome.COMPLETED
        self.cancelled += reply.outcome is Outcome.CANCELLED
        self.refused += reply.outcome in TURNED_AWAY
        self.generated_tokens += reply.generated
        if reply.generated:
            self.longest_context = max(self.longest_context, prompt + reply.generated)


class Exposure(Struct, kw_only=True):
    seconds: float = 0
    requests: int = 0
    outcomes: dict[str, int] = {}
    generated_tokens: int = 0
    prompt_tokens: int = 0
    longest_context: int = 0
    peak_concurrency: int = 0
    cache_hits: int | None = None  # It counts requests, and is None if the server does not say.
    cached_tokens: int | None = None
    cancels: int = 0
    compactions: int = 0
    tool_calls: int = 0
    boots: int = 0
    controls: int = 0  # Requests that the checks asked for.
    bottleneck_seconds: float = 0  # For this long the harness, and not the server, set the pace.
    preemptions: int | None = None
    draft_acceptance: float | None = None
    workloads: list[WorkloadExposure] = []  # The harness's own requests are left out.
    # These count the `--prompts` that have an expected answer.
    answers_scored: int = 0
    answers_right: int = 0
    # For a run with no fault: one fault in this many or fewer is ruled out at 95%.
    rules_out_one_in_tokens: int | None = None
    rules_out_one_in_requests: int | None = None

    @property
    def completed(self) -> int:
        return self.outcomes.get(Outcome.COMPLETED, 0)

    @property
    def held_back(self) -> bool:
        """Whether the harness set the pace for long enough to spoil the speeds."""
        return self.bottleneck_seconds >= max(2, self.seconds / 10)

    @property
    def refused(self) -> int:
        """Overload does not count, since such a request is sent again."""
        return self.outcomes.get(Outcome.REFUSED, 0) + self.outcomes.get(Outcome.TOO_LONG, 0)


@dataclass
class WorkloadTraffic:
    """How one workload's requests fared."""

    first_sent: float
    exposure: WorkloadExposure
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    last_refusal: str = ""

    @property
    def served(self) -> int:
        return self.outcomes[Outcome.COMPLETED] + self.outcomes[Outcome.CANCELLED]

    @property
    def refused(self) -> int:
        return self.outcomes[Outcome.REFUSED] + self.outcomes[Outcome.TOO_LONG]


class ExposureCounter:
    def __init__(self) -> None:
        self._total = Exposure()
        self._outcomes: Counter[Outcome] = Counter()
        self._open: dict[int, Started] = {}
        self._ready: float | None = None
        self._stopped = False
        self._ticked, self._tick = 0, 0.0
        self._metrics: dict[str, float] = {}
        self._gains: Counter[str] = Counter()
        self._logged: Counter[str] = Counter()
        self.workloads: dict[str, WorkloadTraffic] = {}  # The harness's own requests are left out.
        self.last_refusal: str | None = None
        self.refused_at_end = 0  # The refusals since the last reply that had tokens.
        self.silence_at_end = 0.0
        self.endpoint_answered = False

    def feed(self, item: Item) -> None:
        total = self._total
        if self._ready is not None and not self._stopped:
            total.seconds = item.t - self._ready
        if isinstance(item, Started):
            self._open[item.id] = item
            if item.workload not in self.workloads and item.workload not in HARNESS_WORKLOADS:
                self.workloads[item.workload] = WorkloadTraffic(
                    item.t, WorkloadExposure(name=item.workload)
                )
            if traffic := self.workloads.get(item.workload):
                row = traffic.exposure
                row.requests += 1
                row.peak_concurrency = max(row.peak_concurrency, len(self._open))
            total.requests += 1
            total.controls += item.control is not None
            total.compactions += item.request.tag == "compaction"
            if len(self._open) > total.peak_concurrency:
                total.peak_concurrency = len(self._open)
        elif isinstance(item, Ended):
            self._count(item)
        elif isinstance(item, Event):
            self._ready = item.t if isinstance(item, Ready) and self._ready is None else self._ready
            self._stopped = isinstance(item, Stopping) or (
                self._stopped and not isinstance(item, Ready)
            )
            total.boots += isinstance(item, Ready)
        else:
            self._read(item)

    def _count(self, ended: Ended) -> None:
        total, reply, started = self._total, ended.reply, self._open.pop(ended.id, None)
        optional = started and (
            started.request.tag in (PROBE, OVERLONG) or started.request.features
        )
        if not (optional and reply.error):
            self._outcomes[reply.outcome] += 1
            if reply.outcome in TURNED_AWAY:
                self.refused_at_end += 1
                self.last_refusal = f"HTTP {reply.status}: {(reply.error or '')[:200]}"
            if started and (traffic := self.workloads.get(started.workload)):
                traffic.outcomes[reply.outcome] += 1
                if reply.outcome in TURNED_AWAY:
                    traffic.last_refusal = self.last_refusal or ""
        asked = started.request if started and not started.control else None
        if asked and asked.expect and not asked.code_word and reply.outcome is Outcome.COMPLETED:
            total.answers_scored += 1
            total.answers_right += is_right(reply, asked.expect)
        total.generated_tokens += (generated := reply.generated)
        total.cancels += reply.outcome is Outcome.CANCELLED
        total.tool_calls += len(reply.tool_calls)
        prompt = reply.prompt_tokens or (started.request.prompt_estimate if started else 0)
        if started and (traffic := self.workloads.get(started.workload)):
            traffic.exposure.count(reply, prompt)
        if generated:
            self.refused_at_end = 0
            total.prompt_tokens += prompt
            total.longest_context = max(total.longest_context, prompt + generated)
        if reply.cached_tokens is not None:
            total.cache_hits = (total.cache_hits or 0) + (reply.cached_tokens > 0)
            total.cached_tokens = (total.cached_tokens or 0) + reply.cached_tokens

    def _read(self, sample: Sample) -> None:
        if sample.source == "traffic":
            self._ticked = int(sample.values.get("generated", 0))
            self.silence_at_end = sample.values.get("silence", 0)
            then, self._tick = self._tick or sample.t, sample.t
            if sample.values.get("busy", 0) >= SATURATED:
                self._total.bottleneck_seconds += min(sample.t - then, 2)
        elif sample.source == "endpoint":
            self.endpoint_answered |= bool(sample.values.get("answered"))
        elif sample.source == "acceptance":
            self._logged.update({k: int(sample.values.get(k, 0)) for k in ("accepted", "drafted")})
        elif sample.source == "metrics":
            for name in ("accepted", "drafted", "cache_hits", "preemptions"):
                if name in sample.values:
                    now = sample.values[name]
                    self._gains[name] += int(max(0, now - self._metrics.get(name, now)))
                    self._metrics[name] = now

    def exposure(self, clean: bool) -> Exposure:
        total = self._total
        total.seconds = round(total.seconds, 1)
        total.bottleneck_seconds = round(total.bottleneck_seconds, 1)
        total.workloads = [traffic.exposure for traffic in self.workloads.values()]
        total.outcomes = {outcome.value: count for outcome, count in self._outcomes.items()}
        # Streams that were open when the harness died are only in the ticks.
        total.generated_tokens = max(total.generated_tokens, self._ticked)
        if total.cached_tokens is None and "cache_hits" in self._metrics:
            total.cached_tokens = self._gains["cache_hits"]
        if "preemptions" in self._metrics:
            total.preemptions = self._gains["preemptions"]
        drafts = self._gains if self._gains["drafted"] else self._logged
        if drafts["drafted"]:
            total.draft_acceptance = round(drafts["accepted"] / drafts["drafted"], 3)
        if clean and total.completed:
            total.rules_out_one_in_tokens = int(total.generated_tokens / RULE_OF_THREE)
            total.rules_out_one_in_requests = int(total.completed / RULE_OF_THREE)
        return total
