"""`slo`: a percentile of a latency is above the limit that `--slo` gave.

The requests that meet a deliberate overload are left out, since their wait is the harness's doing.
"""

import numpy as np

from repro.analysis.checks.base import Check, FaultKind, Finding, Result, Severity, Verdict
from repro.analysis.durations import format_ms
from repro.analysis.latency import Timings
from repro.core import objectives
from repro.core.exchange import Exchange
from repro.core.objectives import LATENCIES, Objective
from repro.core.record import RunInfo, Started

OVERLOADING = ("load", "pressure")  # These workloads saturate the server, and overfill its cache.
USUAL_CONCURRENCY = 8  # Without `--concurrency`, only a burst has more requests in flight.
LEAST_REQUESTS = 20


class Slo(Check):
    """A percentile of a latency, over the whole run, is above the limit that `--slo` gave.

    The canaries are left out, and so is every request in flight during a deliberate overload. Those
    are `load`, `pressure`, and a built-in burst above `--concurrency`, or above 8 without it. With
    fewer than 20 requests to judge, the run is inconclusive.
    """

    name = "slo"
    kind = FaultKind(
        "slo",
        rank=145,
        happened="The server missed a latency objective",
        grounds="The times were taken at the client, and deliberate overload was left out.",
        severity=Severity.STANDING,
        noun="missed objective",
    )

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        options = info.options
        self._objectives = [objectives.parse(text) for text in dict.fromkeys(options.slo)]
        self._most_at_once = max(options.levels, default=options.concurrency or USUAL_CONCURRENCY)
        self._timings, self._left_out = Timings(), 0
        self._results: list[Result] = []

    def boot(self) -> None:
        # The requests in flight, by whether they have met an overload.
        self._calm, self._overloaded = set[int](), set[int]()

    def on_start(self, started: Started) -> None:
        if not self._objectives:
            return
        self._calm.add(started.id)
        ours = started.workload not in self.info.users_workloads
        burst = ours and len(self._calm) > self._most_at_once
        if burst or self._overloaded or started.workload in OVERLOADING:
            self._overloaded |= self._calm
            self._calm.clear()

    def review(self, exchange: Exchange) -> None:
        # A canary is short and cached, and would flatter the user's own traffic.
        if exchange.id in self._calm and exchange.workload != "canary":
            self._timings.add(exchange)
        self._left_out += exchange.id in self._overloaded and exchange.is_subject
        self.on_lost(exchange)

    def on_lost(self, exchange: Exchange) -> None:
        self._calm.discard(exchange.id)
        self._overloaded.discard(exchange.id)

    def finish(self) -> None:
        self._results = self._results or list(map(self._judge, self._objectives))

    def _judge(self, objective: Objective) -> Result:
        name, title = f"{self.name}/{objective.text}", LATENCIES[objective.latency]
        rows = self._timings.known(objective.latency)
        if len(rows) < LEAST_REQUESTS:
            words = f"only {len(rows)} requests outside an overload showed their {title}"
            return Result(name, Verdict.UNKNOWN, f"{words}, and it takes {LEAST_REQUESTS}")
        values = rows[objective.latency]
        measured = float(np.percentile(values, objective.percentile))
        left_out = f" ({self._left_out:,} more met a deliberate overload)" * bool(self._left_out)
        words = (
            f"p{objective.percentile:g} of the {title} is {format_ms(measured)}, against a limit "
            f"of {format_ms(objective.limit_ms)}, over {len(rows):,} requests{left_out}"
        )
        if measured < objective.limit_ms or (measured == objective.limit_ms and "=" in name):
            return Result(name, Verdict.PASS, words, {"ms": measured})
        slow = rows[values >= objective.limit_ms]
        workloads = list(self._timings.workloads)
        worst = workloads[np.bincount(slow["workload"].astype(int)).argmax()]
        words = f"The {words}. {len(slow):,} were slower than that, most often in `{worst}`."
        self.hold(
            Finding(
                kind=self.name, t=float(slow["ended"][0]), summary=words, signature=objective.text
            )
        )
        return Result(name, Verdict.FAIL, words, {"ms": measured})

    def results(self) -> list[Result]:
        return self._results
