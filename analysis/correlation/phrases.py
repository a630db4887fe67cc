"""Puts a correlation into sentences, and suggests the run that would settle it."""

import math
from typing import Any

import numpy as np

from repro.analysis.correlation.factors import (
    LOOK_AHEAD,
    NEAR_BOUNDARY,
    Condition,
    ConditionTest,
    boundaries,
)
from repro.analysis.correlation.fault_data import FaultData
from repro.analysis.exposure import RULE_OF_THREE
from repro.analysis.faults import location
from repro.analysis.wording import between, counted, joined
from repro.workloads import catalogue

IN_STEP = 0.9  # Factors with a higher correlation moved together. The value is a judgement.
SMALLEST_CONTEXT = 256  # No soak plans for less.
NO_BOUNDARY = "which is not near a power of two or a limit of the server"
NAMES = {
    "boundary": "context position",
    "position": "context position",
    "tokens": "tokens since boot",
}


def name(condition: Condition) -> str:
    return NAMES.get(condition.factor, condition.factor)


def value(condition: Condition, data: FaultData) -> float | str:
    if condition.factor == "workload":
        return data.workloads[condition.value]
    return abs(round(condition.value + (LOOK_AHEAD if condition.factor == "boundary" else 0), 2))


def words(condition: Condition, data: FaultData) -> str:
    factor, figure = condition.factor, value(condition, data)
    if isinstance(figure, str):
        return f"the `{figure}` workload"
    if factor.startswith("distance to "):
        place = factor.removeprefix("distance to ")
        return f"a position within {figure:,.0f} of {place}" if figure else f"a position at {place}"
    return {
        "boundary": f"a context position of {figure:,.0f} or more",
        "position": f"a context position of {figure:,.0f} or more",
        "tokens": f"{figure:,.0f} or more tokens generated since boot",
        "concurrency": f"{figure:,.0f} or more requests at once",
        "cached share": f"a prompt of which {figure:.0%} or more can come from the cache",
        "cancel": "a cancel just before",
        "compaction": "a compaction",
    }.get(factor, f"a {factor} of {figure:.0f}")


def highest_below(condition: Condition, data: FaultData, limit: float) -> float:
    values = np.concatenate([condition.read(columns) for columns in data.exposure.values()])
    return float(values[values < limit].max(initial=0))


def _highest_healthy(found: ConditionTest, data: FaultData) -> float:
    """Returns the highest value at which the lack of faults is significant.

    From there up to the faults' own value, three or more of them would have been expected.
    """
    columns = data.exposure["requests" if data.by_request else "tokens"]
    values, inside = found.condition.read(columns), found.condition.holds(columns)
    order = np.argsort(-values[~inside])
    expected = np.cumsum(columns["weight"][~inside][order]) * found.inside
    enough = expected >= RULE_OF_THREE * columns["weight"][inside].sum()
    return float(values[~inside][order][enough].max(initial=0))


def untried_level(found: ConditionTest, data: FaultData) -> int | None:
    """Returns a concurrency halfway between the healthy and the faulty one, if there is room."""
    healthy, faulty = _highest_healthy(found, data), found.condition.value
    return (
        round((healthy + faulty) / 2)
        if found.inside == found.faults and faulty > healthy + 2
        else None
    )


def as_boundary(low: float, high: float, data: FaultData, flags: dict[str, Any]) -> str:
    """Says whether an onset between two positions is at a boundary."""
    marks = boundaries(flags, high)
    if not marks or max(marks) < low - LOOK_AHEAD:
        # If faults also occur at later positions, a block's end near the first is a coincidence.
        return _near_boundary(low, high, flags) if is_fixed(data) else NO_BOUNDARY
    if high - low <= 4 * LOOK_AHEAD and abs(high - max(marks)) <= LOOK_AHEAD:
        return f"which is at {marks[max(marks)]}"
    return f"which takes in {max(marks):,}, {marks[max(marks)]}"


def _near_boundary(low: float, high: float, flags: dict[str, Any]) -> str:
    """Uses the same boundaries as a fault's location, so that the two never disagree."""
    for end in (high, low):
        nearest = location.boundaries(int(end), flags)[0]
        if abs(nearest.offset) <= NEAR_BOUNDARY:
            return f"which is near {nearest.at:,} ({nearest.name})"
    return NO_BOUNDARY


def _begins_between(low: float, high: float, data: FaultData, flags: dict[str, Any]) -> str:
    kind = as_boundary(low, high, data, flags)
    return f"begins between context positions {low:,.0f} and {high:,.0f}, {kind}"


def named(found: ConditionTest, data: FaultData, flags: dict[str, Any]) -> str:
    condition, positions = found.condition, data.faults["position"]
    if data.by_request:
        requests = data.exposure["requests"]
        there = int(condition.holds(requests).sum())
        effect = (
            f"{found.inside:,} of {counted(there, 'request')} there, against "
            f"{found.faults - found.inside:,} of {len(requests['weight']) - there:,} elsewhere"
        )
    else:
        which = f"{found.inside} of {found.faults} faults" if found.faults > 1 else "it"
        effect = f"{which} fell in that {100 * found.share:.2g}% of the traffic"
    claim = f"comes with {words(condition, data)}"
    if not condition.holds(data.faults).all():
        claim = f"comes mostly with {words(condition, data)}"
    elif condition.factor == "boundary":
        mark = int(condition.value + LOOK_AHEAD)
        claim = f"begins at context position {mark:,}, {boundaries(flags, mark)[mark]}"
        first = data.faults["from"].min()
        low = min(mark, highest_below(condition, data, min(first, condition.value)))
        # The boundary is only named if a fault began just past it and none just before it.
        if first > mark + NEAR_BOUNDARY or low < mark - max(NEAR_BOUNDARY, mark // 32):
            claim = _begins_between(low, first, data, flags)
    elif condition.factor == "position":
        low = highest_below(condition, data, condition.value)
        if not (data.by_request or is_fixed(data)):
            claim = (
                f"comes only past context position {condition.value:,.0f}, but at no fixed one "
                f"({between(positions.tolist())})"
            )
        elif low < 0.98 * condition.value:
            claim = _begins_between(low, condition.value, data, flags)
        else:
            kind = as_boundary(low, condition.value, data, flags)
            claim = f"begins at context position {condition.value:,.0f}, {kind}"
    elif condition.factor == "concurrency":
        healthy = _highest_healthy(found, data)
        claim += f", and not with {healthy:,.0f} or fewer" if healthy else ""
    return f"{claim} ({effect}; {found.rate_ratio:,.0f} times the rate)"


def is_fixed(data: FaultData) -> bool:
    positions = data.faults["position"]
    return bool(data.faults["from"].max() - positions.min() <= max(16, 0.03 * positions.min()))


def no_fixed_position(data: FaultData) -> str:
    positions = data.faults["position"]
    if len(positions) < 3 or is_fixed(data):
        return ""
    return f"It has no fixed context position: the faults fell at {between(positions.tolist())}."


def single(data: FaultData, flags: dict[str, Any]) -> str:
    """Says where the only fault began. Its exact token count is left to the verdict."""
    low, high = (float(data.faults[name][0]) for name in ("from", "position"))
    kind = as_boundary(low, high, data, flags)
    if low == high:  # The verdict gives the exact position, from the reply's own chunks.
        return f"at a context position {kind.replace('which', 'that', 1)}"
    return f"at context position {between([low, high])}, {kind}"


def grew_together(data: FaultData) -> bool:
    columns = data.exposure["tokens"]
    if min(np.ptp(columns["tokens"]), np.ptp(columns["position"]), columns["weight"].sum()) <= 0:
        return False
    spread = np.cov(columns["tokens"], columns["position"], aweights=columns["weight"], ddof=0)
    return bool(spread[0, 1] > IN_STEP * np.sqrt(spread[0, 0] * spread[1, 1]))


def only_workload(data: FaultData) -> str | None:
    """Returns the workload that had all the faults, if it was under half of the traffic."""
    codes, columns = np.unique(data.faults.get("workload", [])), data.exposure["tokens"]
    if len(codes) != 1 or (workload := data.workloads.get(codes[0])) not in catalogue.NAMES:
        return None
    share = columns["weight"][columns["workload"] == codes[0]].sum() / columns["weight"].sum()
    return workload if share < 0.5 else None


def separating_run(factor: str, data: FaultData) -> str:
    """Returns a command under which the fault goes away if, and only if, it needs this factor."""
    position, tokens = int(data.faults["position"].min()), int(data.faults["tokens"].max())
    budget = f"--tokens {max(5, math.ceil(3 * tokens / 1000))}k"
    if factor in ("position", "boundary") and position >= 1024:
        reached = np.concatenate([columns["position"] for columns in data.exposure.values()])
        healthy = int(reached[reached < data.faults["from"].min()].max(initial=0)) or position
        context = max(SMALLEST_CONTEXT, min(position // 2, healthy))
        return f"repro soak --max-context {context} {budget}"
    if factor == "concurrency":
        return f"repro soak --concurrency {max(1, int(data.faults[factor].min()) // 2)} {budget}"
    if factor == "cached share":
        return "repro ab --flag prefix-caching"
    if factor == "tokens":
        return "repro soak --workload sweep"
    return f"repro soak --workload {'churn' if factor == 'compaction' else 'agent'} {budget}"


def in_words(run: str) -> str:
    """Names only the options, since the whole command with its server is given as advice."""
    _, command, options = run.split(" ", 2)
    return f"{'An experiment' if command == 'ab' else 'A soak'} with `{options}`"


def confounded(first: Condition, confounders: list[Condition], data: FaultData, run: str) -> str:
    others = joined([words(confounder, data) for confounder in confounders])
    return (
        f"But that moved together with {others}, so the data cannot tell them apart. "
        f"{in_words(run)} would: it takes away the {name(first)}."
    )
