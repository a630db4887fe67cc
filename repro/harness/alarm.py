"""Decides which findings stop the traffic, and whether the soak goes on afterwards."""

from analysis.checks.base import Finding
from analysis.faults.incidents import FATAL, is_ignored, matches, sort_out
from repro.harness.run import Run


class Alarm:
    def __init__(self, run: Run) -> None:
        self._run, self._options = run, run.options
        self._taken = [0] * len(run.judge.checks)  # Of each check's findings.
        self._known: set[tuple[str, str]] = set()
        self._raised: list[Finding] = []

    def rings(self) -> list[Finding]:
        """The findings that have yet to be looked into."""
        for at, check in enumerate(self._run.judge.checks):
            if len(check.findings) > self._taken[at]:
                self._raised += filter(self._is_news, check.findings[self._taken[at] :])
                self._taken[at] = len(check.findings)
        return self._raised

    def _is_news(self, finding: Finding) -> bool:
        """A crash needs a restart even where it is ignored."""
        ignored = is_ignored(finding, finding.kind, self._options.ignore)
        known = finding.sort in self._known
        return finding.kind in FATAL or not (ignored or known)

    def settle(self, serves: bool) -> bool:
        """They have been looked into. Whether the soak may go on."""
        options = self._options
        raised, self._raised = self.rings(), []
        self._known |= {finding.sort for finding in raised}
        incidents = sort_out(raised, [], options.ignore, went_on=bool(options.fault))
        signatures = [i.signature for i in incidents if not matches(i.signature, options.ignore)]
        if options.fault and serves:
            return not any(matches(signature, options.fault) for signature in signatures)
        return options.keep_going or not signatures
