"""Tests whether the arms' metrics differ by more than the boots of one arm do."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, variance

import scipy

from repro.analysis.figures import ALONE, SPEEDS, TRAFFIC, Figure
from repro.analysis.results import RULES, MetricComparison, Spread
from repro.core.options import TRAFFIC_FILES
from repro.experiments.verdicts.trials import Arm, Trial

# These limits are judgements. `make error-rates` measures the false alarms that they give.
FEWEST_DEGREES = 4  # With fewer degrees of freedom, a spread is assumed.
RESOLUTION = 0.01  # The relative spread of a metric is never taken to be less than this.
QUIET_SPREAD = 0.5  # On an otherwise idle machine, this share of a speed's spread is assumed.
# One delayed thread can cost a canary 10 ms, which is about this many seconds per token.
TOKEN_RESOLUTION = 3e-4
LEAST_COUNT, MOST_LOG_CHANGE = 3, 20
UNDECIDED = 0.05  # An adjusted p-value up to here is worth more boots.
# Metrics over the whole traffic are only comparable if these options were the same.
TRAFFIC_OPTIONS = (
    "workload", *TRAFFIC_FILES, "raw", "shots", "concurrency", "max_tokens", "max_context",
    "extra_body", "duration", "tokens", "stop_at",
)  # fmt: skip


@dataclass(frozen=True)
class _Test:
    p: float
    change: float  # The second arm minus the first, on the scale that was compared.
    large: bool
    boots_for_unit_t: float = 0  # The boots per arm at which t would be 1.
    error: float = 0  # The change's standard error, or 0 if the test has none.
    degrees: float = math.inf


def compare(arms: Sequence[Arm], alpha: float, quiet: bool = False) -> list[MetricComparison]:
    """Tests each arm against the first, by Welch's test over boots with Holm's correction.

    `quiet` says that every boot had the same machine to itself.
    """
    trials = [trial for arm in arms for trial in arm.counted]
    alike = len({_traffic(trial) for trial in trials}) <= 1
    table = [_figures(arm, alike) for arm in arms]
    metrics, tests = [], []
    for key in sorted({key for figures in table for key in figures}, key=_order):
        columns = [figures.get(key, []) for figures in table]
        spreads = [Spread(a.name, [f.value for f in c]) for a, c in zip(arms, columns, strict=True)]
        metrics.append(
            MetricComparison(name=key[0], scope=key[1], arms=[s for s in spreads if s.values])
        )
        for arm, column in zip(arms[1:], columns[1:], strict=True):
            # If a fault ended most of an arm's boots, the survivors do not represent the arm.
            usual = 2 * len(columns[0]) >= len(arms[0].counted) and 2 * len(column) >= len(
                arm.counted
            )
            if usual and (test := _test(key, arms[0], arm, columns[0], column, quiet)):
                tests.append((test, arm.name, metrics[-1]))
    adjusted, z = 0.0, NormalDist().inv_cdf(1 - alpha / (2 * max(1, len(tests))))
    for rank, (test, name, metric) in enumerate(sorted(tests, key=lambda found: found[0].p)):
        adjusted = max(adjusted, min(1, test.p * (len(tests) - rank)))
        if metric.arm is None or (test.large and adjusted <= alpha and not metric.differs):
            metric.arm, metric.p_value, metric.adjusted_p = name, test.p, adjusted
            metric.worse = (test.change > 0) == RULES[metric.name].higher_is_worse
            metric.differs = test.large and adjusted <= alpha
            metric.detectable = _detectable(metric, test, alpha / len(tests))
            metric.undecided = test.large and alpha < adjusted <= UNDECIDED
            if metric.undecided and test.boots_for_unit_t:
                metric.boots_needed = math.ceil((z + 1) ** 2 * test.boots_for_unit_t + z**2 / 4)
    return metrics


def _detectable(metric: MetricComparison, test: _Test, alpha: float) -> float | None:
    """A measured change of this size would have passed the test, had no other metric changed."""
    if not test.error:
        return None
    rule, change = (
        RULES[metric.name],
        -float(scipy.stats.t.ppf(alpha / 2, test.degrees)) * test.error,
    )
    if rule.unit == "%":
        return min(1, max(change, rule.least))
    change = min(MOST_LOG_CHANGE, max(change, math.log(rule.least)))
    # The tested scale has a resolution, so the change is worked back to the metric's own.
    first = Figure(metric.name, metric.scope, metric.arms[0].middle, 0)
    value = (
        math.exp(_logarithm(first) + (change if rule.higher_is_worse else -change)) - rule.offset
    )
    if (metric.name, metric.scope) == ("throughput", ALONE):
        value /= 1 - value * TOKEN_RESOLUTION
    return abs(value / first.value - 1) if first.value > 0 else None


def _traffic(trial: Trial) -> str:
    """Describes the traffic options. Folders are dropped, as they differ between Ray nodes."""
    return re.sub(r"[^'\"]*/", "", str([getattr(trial.options, name) for name in TRAFFIC_OPTIONS]))


def _order(key: tuple[str, str]) -> tuple[float, int]:
    scope = {ALONE: 0, TRAFFIC: math.inf}.get(key[1], int(key[1]) if key[1].isdecimal() else 0)
    return scope, list(RULES).index(key[0])


def _figures(arm: Arm, alike: bool) -> dict[tuple[str, str], list[Figure]]:
    found: dict[tuple[str, str], list[Figure]] = {}
    for trial in arm.counted:
        for figure in trial.figures:
            comparable = figure.scope != TRAFFIC or (alike and trial.whole)
            wanted = figure.metric in RULES and figure.count >= LEAST_COUNT
            if wanted and (comparable or figure.metric == "accuracy"):
                found.setdefault((figure.metric, figure.scope), []).append(figure)
    return found


def _test(
    key: tuple[str, str],
    first: Arm,
    second: Arm,
    ours: list[Figure],
    theirs: list[Figure],
    quiet: bool,
) -> _Test | None:
    rule = RULES[key[0]]
    if key[0] == "accuracy":
        return _accuracy(first.counted, second.counted, key[1])
    if rule.unit == "%":
        share = fmean(figure.value for figure in ours + theirs)
        floor = math.sqrt(share * (1 - share) / fmean(figure.count for figure in ours + theirs))
        values = [[figure.value for figure in arm] for arm in (ours, theirs)]
        return _welch(values[0], values[1], floor, 1.5 * floor, rule.least)
    values = [[_logarithm(figure) for figure in arm] for arm in (ours, theirs)]
    # The whole traffic changes with the seed. The other scopes always send the same requests.
    steadier = quiet and key[0] in SPEEDS and key[1] != TRAFFIC
    assumed = rule.assumed * (QUIET_SPREAD if steadier else 1)
    return _welch(values[0], values[1], RESOLUTION, assumed, math.log(rule.least))


def _logarithm(figure: Figure) -> float:
    value = max(0, figure.value)
    if (figure.metric, figure.scope) == ("throughput", ALONE):
        value /= 1 + value * TOKEN_RESOLUTION
    return math.log(value + RULES[figure.metric].offset + 1e-12)


def _welch(a: list[float], b: list[float], floor: float, assumed: float, least: float) -> _Test:
    change, degrees = fmean(b) - fmean(a), len(a) + len(b) - 2.0
    spreads = [max(floor**2, variance(arm), 1e-18) for arm in (a, b) if len(arm) > 1]
    if degrees < FEWEST_DEGREES:
        spreads = [max([assumed**2, 1e-18, *spreads])] * 2
    elif len(spreads) == 1:  # One run is tested against several, so it is given their spread.
        spreads *= 2
    parts = spreads[0] / len(a), spreads[1] / len(b)
    t = abs(change) / math.sqrt(sum(parts))
    if degrees < FEWEST_DEGREES:
        p, degrees = 2 * NormalDist().cdf(-t), math.inf
    else:
        if min(len(a), len(b)) > 1:
            degrees = sum(parts) ** 2 / (
                parts[0] ** 2 / (len(a) - 1) + parts[1] ** 2 / (len(b) - 1)
            )
        p = 2 * float(scipy.special.stdtr(degrees, -t))
    boots = sum(spreads) / change**2 if change else 0
    return _Test(
        p, change, bool(change) and abs(change) >= least, boots, math.sqrt(sum(parts)), degrees
    )


def _accuracy(first: list[Trial], second: list[Trial], scope: str) -> _Test | None:
    """Boots repeat the same prompts, so a change must stand out over prompts as well as boots."""
    level = f"/{scope if scope.isdecimal() else 0}"
    arms = [
        [
            {
                key: a.right
                for key, a in t.answers.items()
                if a.right is not None and key.endswith(level)
            }
            for t in trials
        ]
        for trials in (first, second)
    ]
    asked = [{key for boot in boots for key in boot} for boots in arms]
    if not (common := asked[0] & asked[1]):
        return None
    gains = [
        fmean(boot[key] for boot in arms[1] if key in boot)
        - fmean(boot[key] for boot in arms[0] if key in boot)
        for key in common
    ]
    up, down = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    p = min(1, 2 * float(scipy.special.bdtr(min(up, down), up + down, 0.5))) if up + down else 1
    change = fmean(gains)
    shares = [
        [fmean(boot[key] for key in common) for boot in boots if common <= boot.keys()]
        for boots in arms
    ]
    test = _Test(p, change, abs(change) >= RULES["accuracy"].least)
    if all(shares) and sum(map(len, shares)) > 2:
        over_boots = _welch(shares[0], shares[1], 1 / (4 * len(common)), 0, 0)
        if over_boots.p > p:  # More boots only help if the test over boots is the weaker.
            return replace(test, p=over_boots.p, boots_for_unit_t=over_boots.boots_for_unit_t)
    return test
