"""The workloads by name. A soak runs the chosen ones in turn, again and again."""

from collections.abc import Callable
from dataclasses import dataclass

from workloads import agent, grow
from workloads.types import Plan, Script


@dataclass(frozen=True)
class Workload:
    scripts: Callable[[Plan], list[Script]]  # One pass; they run side by side.
    weight: int  # Its part of a budget too small for a whole pass of each.


WORKLOADS = {"agent": Workload(agent.scripts, 3), "grow": Workload(grow.scripts, 1)}
