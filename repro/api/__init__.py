"""All of `repro` that Python programs may import. docs/python.md lists what is promised of each."""

from analysis.checks.base import Verdict
from analysis.checks.own import Check
from analysis.exchanges import Exchange
from repro.api.folders import ReproError, RunFolder, load
from repro.api.soaking import soak
from workloads.types import Outcome, Plan, Reply, Request

__all__ = [
    "Check", "Exchange", "Outcome", "Plan", "Reply", "ReproError", "Request", "RunFolder",
    "Verdict", "load", "soak",
]  # fmt: skip
