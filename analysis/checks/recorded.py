"""The findings and results of a user's own checks, as they were recorded.

Nothing named in a run folder is ever executed, so those checks run live only.
"""

import msgspec

from analysis.checks.base import Check, Finding, Result
from analysis.record import RunInfo
from monitors.types import Event

SOURCE = "check"


def finding_event(finding: Finding) -> Event:
    data = {"kind": finding.kind, "signature": finding.signature, "request": finding.request}
    return Event(SOURCE, "finding", str(finding.summary), data)


def result_event(result: Result) -> Event:
    return Event(SOURCE, "result", str(result.reason), msgspec.to_builtins(result))


class Recorded(Check):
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
