"""Runs the checks over a record, live or read back."""

from collections.abc import Callable, Sequence

from repro.analysis.checks.base import Check, Finding, Moment, Result, Verdict
from repro.analysis.checks.registry import CHECKS
from repro.analysis.checks.user import RecordedUserChecks
from repro.analysis.oracles.follow_up import PendingFollowUp
from repro.core.events import Event, MonitorStatus, Ready, Sample, Stopping
from repro.core.exchange import Exchange, Exchanges
from repro.core.record import Item, RunInfo, Started


class CheckRunner:
    """Judges what happens between the server's readiness and our own stopping of it."""

    def __init__(
        self, info: RunInfo, checks: Sequence[Callable[[RunInfo], Check]] | None = None
    ) -> None:
        if checks is None:
            watching = [check for check in CHECKS if not check.needs_traffic]
            checks = watching if info.command == "watch" else [*CHECKS, RecordedUserChecks]
        self.checks = [check(info) for check in checks]
        self._working = self.checks  # A check that raises is left out from then on.
        self._errors: dict[Check, str] = {}
        self._exchanges = Exchanges(info.options.extra_body or {})
        self._judging, self._moment = False, Moment()
        for check in self.checks:
            check.moment, check.peers = self._moment, self.checks

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self.checks for finding in check.findings]

    @property
    def pending(self) -> list[PendingFollowUp]:
        """The follow-ups that wait for their next control requests."""
        return [each for check in self._working for each in check.follow_ups.pending.values()]

    def feed(self, item: Item) -> Exchange | None:
        """Returns the exchange that this item ends, if any."""
        self._moment.t = item.t
        if isinstance(item, Ready | Stopping):
            self._judging = isinstance(item, Ready)
        if not (self._judging or isinstance(item, MonitorStatus)):
            return None
        exchange = self._exchanges.feed(item)
        if isinstance(item, Started):
            self._each(lambda check: check.on_start(item))
        elif isinstance(item, Sample):
            self._each(lambda check: check.on_sample(item))
        elif isinstance(item, Event):
            self._each(lambda check: check.feed_event(item))
        elif exchange:
            if exchange.lost_to_a_stall:
                self._each(lambda check: check.on_lost(exchange))
            else:
                self._each(lambda check: check.review(exchange))
            if exchange.control:
                self._each(lambda check: check.follow_ups.answer(exchange))
        return exchange

    def results(self) -> list[Result]:
        results: list[Result] = []
        for check in self.checks:
            try:
                check.finish()
                if check.findings or check not in self._errors:
                    results += check.results()
                    continue
            except Exception as error:
                self._give_up(check, error)
            results.append(Result(check.name, Verdict.UNKNOWN, self._errors[check]))
        return results

    def _each(self, call: Callable[[Check], None]) -> None:
        for check in self._working:
            try:
                call(check)
            except Exception as error:
                self._give_up(check, error)

    def _give_up(self, check: Check, error: Exception) -> None:
        self._errors.setdefault(check, f"the check failed: {type(error).__name__}: {error}")
        self._working = [each for each in self._working if each is not check]
