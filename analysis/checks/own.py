"""A user's own checks.

Nothing named in a run folder is ever executed, so they run live, and what they say is recorded.
"""

import msgspec

from analysis.checks import base
from analysis.checks.base import Finding, Result, Verdict
from analysis.exchanges import Exchange
from analysis.record import RunInfo
from monitors.types import Event

SOURCE = "check"


class Check:
    """Subclass it, and give it a `name`, which is also the kind of its faults."""

    name: str
    _repro_host: base.Check

    def review(self, exchange: Exchange) -> None:
        """A request has ended, however it did."""

    def otherwise(self) -> tuple[Verdict, str]:
        """The result, and its reason, when nothing was reported."""
        return Verdict.UNKNOWN, "the check does not say what it looked at"

    def report(self, exchange: Exchange, summary: str, signature: str = "fault") -> None:
        """A fault. Those with one signature are the same fault."""
        self._repro_host.report(exchange, str(summary), str(signature))


class Host(base.Check):
    """Keeps a user's check apart from our own names, which may change between releases."""

    def __init__(self, guest: Check, info: RunInfo) -> None:
        super().__init__(info)
        self.name, self._guest, guest._repro_host = guest.name, guest, self

    def review(self, exchange: Exchange) -> None:
        self._guest.review(exchange)

    def hold(self, finding: Finding) -> None:
        self.findings.append(finding)  # Each is recorded at once, so none can count later ones.

    def otherwise(self) -> tuple[Verdict, str]:
        verdict, reason = self._guest.otherwise()
        if Verdict(verdict) is Verdict.FAIL:
            kind = self.name.partition("/")[0]
            self.findings.append(Finding(kind=kind, t=self.now, summary=reason, signature="fault"))
        return Verdict(verdict), str(reason)


def finding_event(finding: Finding) -> Event:
    data = {"kind": finding.kind, "signature": finding.signature, "request": finding.request}
    return Event(SOURCE, "finding", str(finding.summary), data)


def result_event(result: Result) -> Event:
    return Event(SOURCE, "result", str(result.reason), msgspec.to_builtins(result))


class Recorded(base.Check):
    name = "own checks"

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        self._results: dict[str, Result] = {}

    def on_event(self, event: Event) -> None:
        if event.source != SOURCE:
            return
        if event.kind == "result":
            result = msgspec.convert(event.data, Result)
            self._results[result.name] = result
        else:
            request = event.data.get("request")
            self.findings.append(
                Finding(
                    kind=str(event.data.get("kind")),
                    t=event.t,
                    summary=event.text,
                    signature=str(event.data.get("signature")),
                    request=request if isinstance(request, int) else None,
                )
            )

    def results(self) -> list[Result]:
        return list(self._results.values())
