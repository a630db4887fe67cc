"""Runs the checks over a record, live or read back."""

from analysis.checks.base import Check, Finding, Result, Verdict
from analysis.checks.crash import Crash
from analysis.checks.gpu import Gpu
from analysis.checks.hang import Hang
from analysis.checks.replies import Errors, Protocol
from analysis.record import Item, RunInfo
from monitors.types import Event

CHECKS: tuple[type[Check], ...] = (Crash, Hang, Errors, Protocol, Gpu)


class Judge:
    """Only what happens between readiness and our own stopping of the server is judged."""

    def __init__(self, info: RunInfo, checks: tuple[type[Check], ...] = CHECKS) -> None:
        self._checks = [check(info) for check in checks]
        self._broken: dict[str, str] = {}
        self._judging = False

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self._checks for finding in check.findings]

    def feed(self, item: Item) -> None:
        kind = item.kind if isinstance(item, Event) else None
        self._judging = kind == "ready" or (self._judging and kind != "stopping")
        if not self._judging and kind != "monitor":
            return
        for check in self._checks:
            if check.name not in self._broken:
                try:
                    check.feed(item)
                except Exception as error:  # A broken check knows nothing; the others still do.
                    self._broken[check.name] = f"the check failed: {type(error).__name__}: {error}"

    def results(self) -> list[Result]:
        for check in self._checks:
            check.finish()
        return [
            Result(check.name, Verdict.UNKNOWN, self._broken[check.name])
            if check.name in self._broken and not check.findings
            else check.result()
            for check in self._checks
        ]
