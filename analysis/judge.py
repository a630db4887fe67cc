"""Runs the checks over a record, live or read back."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from analysis.checks.acceptance import Acceptance
from analysis.checks.answers import Degenerate, Empty, WrongAnswer
from analysis.checks.base import Check, Finding, Result, Verdict
from analysis.checks.cache_miss import CacheMiss
from analysis.checks.crash import Crash
from analysis.checks.divergence import Divergence
from analysis.checks.features import Stops, Structured, Unstreamed
from analysis.checks.gpu import Gpu
from analysis.checks.hang import Hang
from analysis.checks.leak import Leak
from analysis.checks.recorded import Recorded
from analysis.checks.replies import Errors, Protocol
from analysis.checks.resources import Gauges, Memory
from analysis.checks.seeds import Seeds
from analysis.checks.slowdown import Slowdown
from analysis.exchanges import Exchange, Exchanges
from analysis.weighing.inquiry import Case, Docket
from analysis.weighing.noise import Way
from analysis.record import Item, RunInfo
from monitors.types import Event
from workloads.types import Profile

WATCHING: tuple[type[Check], ...] = (Crash, Hang, Errors, Protocol, Gpu)
CHECKS: tuple[type[Check], ...] = (
    *WATCHING, Unstreamed, Stops, Structured, Leak, Empty, Degenerate, WrongAnswer, Divergence,
    Seeds, Acceptance, CacheMiss, Slowdown, Gauges, Memory, Recorded,
)  # fmt: skip

RESULT_NAMES = (
    *(check.name for check in CHECKS if check not in (Divergence, Recorded)),
    *(f"divergence/{way}" for way in Way if way is not Way.STEADY),
)


class Judge:
    """Only what happens between readiness and our own stopping of the server is judged."""

    def __init__(self, info: RunInfo, checks: Sequence[type[Check]] | None = None) -> None:
        if checks is None:
            checks = WATCHING if info.command == "watch" else CHECKS
        self.checks = [check(info) for check in checks]
        self._exchanges = Exchanges(info.options.get("extra_body") or {})
        self._broken: dict[Check, str] = {}
        self._judging = False

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self.checks for finding in check.findings]

    @property
    def cases(self) -> list[Case]:
        """The inquiries that wait for a probe to be sent."""
        sound = (check for check in self.checks if check not in self._broken)
        return [case for check in sound for case in check.docket.cases.values()]

    def feed(self, item: Item) -> Exchange | None:
        """Returns the exchange that this item ends, if any."""
        kind = item.kind if isinstance(item, Event) else None
        self._judging = kind == "ready" or (self._judging and kind != "stopping")
        if not self._judging and kind != "monitor":
            return None
        exchange, profile = self._exchanges.feed(item), None
        if isinstance(item, Event) and kind == "profile":
            with suppress(msgspec.ValidationError):
                profile = msgspec.convert(item.data, Profile)
        for check in self.checks:
            if check in self._broken:
                continue
            check.now = item.t
            try:
                if kind == "ready":
                    check.docket = Docket()
                    check.boot()
                check.profile = profile or check.profile
                check.feed(item)
                if exchange is not None:
                    check.review(exchange)
                    if exchange.control:
                        check.docket.answer(exchange)
            except Exception as error:  # A broken check knows nothing; the others still do.
                self._broken[check] = _failure(error)
        return exchange

    def results(self) -> list[Result]:
        results = []
        for check in self.checks:
            try:
                check.finish()
                if check.findings or check not in self._broken:
                    results += check.results()
                    continue
            except Exception as error:
                self._broken.setdefault(check, _failure(error))
            results.append(Result(check.name, Verdict.UNKNOWN, self._broken[check]))
        return results


def _failure(error: Exception) -> str:
    return f"the check failed: {type(error).__name__}: {error}"
