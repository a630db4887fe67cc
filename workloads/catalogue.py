"""The workloads by name, and the order in which they take turns."""

from collections.abc import Callable
from dataclasses import dataclass

from repro.core.profile import Profile
from repro.workloads import (
    agent,
    cancel,
    churn,
    feature_table,
    grow,
    measure,
    pairs,
    pressure,
    protocol,
    revisit,
    sweep,
)
from repro.workloads.plan import Plan, Session, Waves


@dataclass(frozen=True)
class Workload:
    name: str
    waves: Callable[[Plan], Waves]  # It generates one pass of the workload.
    weight: float = 3  # This sets its share of each round.
    stressful: bool = False  # If so, it is not sent to a server that others use.
    once: bool = False  # If so, it makes only one pass in each boot.
    under_load: bool = False  # If so, it also runs beside the others, over the background load.
    quiet: bool = False  # If so, much of it can only be judged when it runs alone.
    first_turn: float = 0  # Its first turn may last this many seconds, if the budget allows.
    urgent: bool = False  # If so, routine controls wait for the end of its first turn.
    controls: float = 1  # Routine controls get this many times their usual time in a run with it.
    opening: Callable[[Profile], Session] | None = None  # It is sent even before the preflight.


# It takes no turn. The scheduler sends it between turns, with the others side by side.
LOAD = Workload("load", lambda _: iter(()), stressful=True)
# Cheap workloads come first. One with a cheap part and an expensive part is listed twice.
MIX = (
    Workload("revisit", revisit.waves, under_load=True, quiet=True, first_turn=9),
    Workload("churn", churn.waves, under_load=True, first_turn=9),
    Workload("cancel", cancel.waves, 1.5, under_load=True, first_turn=6),
    Workload("pressure", pressure.waves, 1, stressful=True, first_turn=5),
    Workload("features", feature_table.waves, 1.5, first_turn=15, urgent=True),
    Workload("pairs", pairs.waves, 6, under_load=True, quiet=True),
    Workload("agent", agent.waves, 1.5, under_load=True),
    Workload("protocol", protocol.waves, 1, under_load=True),
    Workload("sweep", sweep.waves, 2, under_load=True, quiet=True),
    Workload("features", feature_table.lethal_waves, 0.3, first_turn=5),
    Workload("sweep", sweep.far_waves, 7, first_turn=25),
    Workload("grow", grow.waves, 0.5, under_load=True),
    LOAD,
)
# This one is not part of the mix. It runs first and to its end, and the budget starts after it.
MEASURE = Workload("measure", measure.waves, once=True)
NAMES = sorted({workload.name for workload in (*MIX, MEASURE)})
