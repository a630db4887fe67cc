"""One incident is one fault: an Xid, a traceback, an exit and many broken streams are a crash."""

from dataclasses import dataclass

from analysis.checks.base import Finding
from analysis.checks.crash import KERNEL
from analysis.checks.gpu import FIRST_HAND
from monitors.types import Event

SEVERITY = ("crash", "hang", "gpu", "error", "protocol")  # The first one present names it.
JOIN_SECONDS = 30
STUCK_SECONDS = 600  # A server that serves nothing may take this long to die of it.


@dataclass
class Incident:
    findings: list[Finding]  # By onset.

    @property
    def onset(self) -> float:
        return self.findings[0].onset

    @property
    def end(self) -> float:
        return max(finding.t for finding in self.findings)

    @property
    def kind(self) -> str:
        return min((finding.kind for finding in self.findings), key=SEVERITY.index)

    @property
    def cause(self) -> Finding:
        """The most telling finding; of equals, the first."""
        best = max((f for f in self.findings if f.kind == self.kind), key=lambda f: f.weight)
        xids = [f for f in self.findings if f.kind == "gpu" and f.weight == FIRST_HAND]
        unexplained = self.kind == "hang" or (self.kind == "crash" and best.weight < KERNEL)
        return xids[0] if xids and unexplained else best


def group(findings: list[Finding], events: list[Event]) -> list[Incident]:
    """An incident ends after a quiet spell, or when a dead server is seen to come back."""
    recoveries = [event.t for event in events if event.kind == "up"]
    unserved = [event.t for event in events if event.data.get("served") is False]
    incidents: list[Incident] = []
    end = reach = float("-inf")
    for finding in sorted(findings, key=lambda finding: finding.onset):
        if finding.onset > reach or any(end < t < finding.onset for t in recoveries):
            incidents.append(Incident([]))
        incidents[-1].findings.append(finding)
        end = max(end, finding.t)
        stuck = finding.kind == "hang" or any(0 <= t - end < JOIN_SECONDS for t in unserved)
        reach = max(reach, end + (STUCK_SECONDS if stuck else JOIN_SECONDS))
    return incidents
