"""What a workload or a check of your own may import. docs/extending.md shows one of each."""

from analysis.checks.base import Check, Verdict
from analysis.exchanges import Exchange
from workloads.types import Outcome, Plan, Profile, Reply, Request, Script, ToolCall, Waves

__all__ = [
    "Check", "Exchange", "Outcome", "Plan", "Profile", "Reply", "Request", "Script", "ToolCall",
    "Verdict", "Waves",
]  # fmt: skip
