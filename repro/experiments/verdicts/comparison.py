"""Gives the verdict on two or more arms, from their faults, metrics and replies.

An undecided experiment is extended and judged again. Each such verdict is called a look, and all
looks and tests share one 5% chance of a false alarm.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from repro.analysis.figures import SPEEDS
from repro.analysis.results import (
    DIFFERS,
    ILL_CONDITIONED,
    RULES,
    UNSTABLE,
    MetricComparison,
    Parity,
    describe_scope,
    format_metric,
)
from repro.analysis.wording import counted, p_value
from repro.experiments.verdicts import metrics, parity, readback, target_fault
from repro.experiments.verdicts.readback import SwitchedFeature
from repro.experiments.verdicts.result import ExperimentSummary, PairResult, tabulate
from repro.experiments.verdicts.target_fault import Conclusion, FaultTest
from repro.experiments.verdicts.trials import UNREADY, Arm

# The default boots per arm. Five deaths against five clean boots give p = 0.0079, which passes the
# first look. The upper limit and the growth between looks are judgements.
FIRST_BOOTS, MOST_BOOTS = 5, 50
GROWTH = 1.6
NOTABLE_LOSS, SHOWN_LOSSES = 0.15, 3


class Alphas(NamedTuple):
    """The chance of a false alarm that each test may use at one look."""

    fault: float
    parity: float
    answers: float
    metrics: float


def at_look(number: int, has_fault: bool) -> Alphas:
    """Returns the alphas of a look, counted from 0. Over any number of looks they sum to 5%.

    The total is the usual convention. Its division is a judgement: most goes to the first look and
    to the fault, where most experiments are decided.
    """
    fault, rest = {0: (0.03, 0.008), 1: (0.008, 0.001)}.get(number) or (
        0.002 / 2 ** (number - 1),
        0.001 / 2 ** (number - 1),
    )
    if has_fault:
        return Alphas(fault, rest / 4, rest / 4, rest / 2)
    # If no boot had a fault there is none to test, so its share goes to the other tests.
    return Alphas(0, (fault + rest) / 4, (fault + rest) / 4, (fault + rest) / 2)


def next_look(boots: int, most: int) -> int:
    """Returns the boots per arm at the next look: 5, 8, 13, 21, 34, 50.

    The steps do not depend on the results, so each look's test keeps its stated error rate.
    """
    return min(most, math.ceil(GROWTH * boots))


def compare_arms(
    arms: Sequence[Arm], followed: Sequence[str] = (), look: int = 0, extends: bool = True
) -> ExperimentSummary:
    """`look` counts the earlier verdicts. `extends` says that more boots would be a new look."""
    targets = [tuple(followed)] if followed else target_fault.candidates(arms)
    alphas = at_look(look, bool(targets))
    usable = [arm for arm in arms if arm.counted]
    test = target_fault.run_test(usable, targets, alphas.fault) if targets and usable else None
    result = tabulate(arms, test.target if test else followed)
    read = readback.read(arms)
    result.settings = read.settings
    result.cautions = [*read.cautions, *(f"The arm {words}." for words in read.unused)]
    result.cautions += [*target_fault.uncounted_cautions(arms), *held_back(arms)]
    result.metrics = metrics.compare(usable, alphas.metrics) if usable else []
    result.parity = parity.compare(usable, alphas.parity, alphas.answers)
    result.details = _metric_details(result)
    missing = [_why_missing(arm) for arm in arms if not arm.counted]
    later = at_look(look + extends, bool(targets))
    if len(usable) < min(2, len(arms)):
        result.sentence = f"Inconclusive: {missing[0]}."
    elif test:
        _by_fault(result, test, usable, readback.feature(usable, read), later.fault / len(targets))
    else:
        _by_figures(result, alphas.metrics, readback.feature(usable, read), later.parity)
    result.cautions += [] if result.arms_differ else read.echoes
    doubts = read.mismatches or (read.unused + missing if result.verdict == "clean" else [])
    if doubts:
        if read.mismatches:
            # Arms that did not run as asked say nothing about a flag, so the result is hidden.
            result.details = [_faults_seen(result)] if result.faults else []
        else:
            result.details.insert(0, f"As the boots went: {result.sentence}")
        result.verdict, result.arms_differ, result.boots_needed = "inconclusive", False, None
        result.sentence = f"Inconclusive: {'; '.join(doubts)}."
    return result


def _faults_seen(result: ExperimentSummary) -> str:
    seen = (f"`{f.signature}` in {counted(sum(f.boots.values()), 'boot')}" for f in result.faults)
    return f"Seen all the same: {', '.join(seen)}."


def _why_missing(arm: Arm) -> str:
    ready = any(trial.verdict != UNREADY for trial in arm.trials)
    why = "could be judged" if ready else "became ready" if arm.trials else "was run"
    return f"no boot of {arm.name} {why}"


def _by_fault(
    result: ExperimentSummary,
    test: FaultTest,
    arms: list[Arm],
    feature: readback.SwitchedFeature | None,
    later: float,
) -> None:
    if len(arms) == 1:
        result.verdict = "inconclusive" if test.conclusion is Conclusion.ABSENT else "fault"
        result.sentence = target_fault.describe_rate(test)
        return
    result.p_value, result.alpha = test.p, test.alpha
    result.arms_differ = test.conclusion is Conclusion.DIFFER
    result.pairs = [
        PairResult(names, p, result.arms_differ and p <= test.alpha)
        for names, p in test.pairs.items()
    ]
    if test.conclusion in (Conclusion.DIFFER, Conclusion.ALL_FAIL, Conclusion.UNEVEN):
        result.verdict = "fault"
    if test.conclusion in (Conclusion.UNDECIDED, Conclusion.UNEVEN):
        result.boots_needed = test.boots_needed(later)
    wholes = [trial.whole for arm in arms for trial in arm.counted]
    cut_short = 2 * sum(wholes) < len(wholes)
    result.sentence = target_fault.describe_test(test, feature, result.boots_needed, cut_short)
    result.details[:0] = target_fault.fault_details(test, result) + target_fault.pooled_kind_hint(
        test, arms
    )
    result.cautions += target_fault.short_context_cautions(test, arms)


def _by_figures(
    result: ExperimentSummary, alpha: float, feature: readback.SwitchedFeature | None, later: float
) -> None:
    assert result.parity
    tested = [metric for metric in result.metrics if metric.adjusted_p is not None]
    found = [metric for metric in tested if metric.differs]
    undecided = [metric for metric in tested if metric.undecided]
    result.arms_differ = bool(found) or result.parity.differs
    result.p_value = min((metric.adjusted_p or 0 for metric in found or tested), default=None)
    result.alpha = alpha if tested else None
    if result.parity.differs and not found:
        result.p_value, result.alpha = result.parity.p_value, None
    if result.arms_differ:
        result.verdict = "fault"
    elif undecided or result.parity.named(DIFFERS):
        needs = [metric.boots_needed for metric in undecided if metric.boots_needed]
        if result.parity.named(DIFFERS):
            needs.append(parity.boots_needed(later))
        boots = min(arm.boots for arm in result.arms if arm.boots)
        result.boots_needed = max(boots + 1, min(needs)) if needs else None
    else:
        result.verdict = "clean"
    result.sentence = _metrics_sentence(result, feature)


def describe_change(metric: MetricComparison) -> str:
    rule, first = RULES[metric.name], metric.arms[0]
    other = next(spread for spread in metric.arms if spread.arm == metric.arm)
    unit = "" if rule.unit == "%" else f" {rule.unit}"
    return (
        f"{rule.label} {describe_scope(metric.scope)} is "
        f"{format_metric(metric.name, other.middle)}{unit} in "
        f"{other.arm}, against {format_metric(metric.name, first.middle)} in {first.arm} "
        f"(adjusted p = {p_value(metric.adjusted_p or 0)})"
    )


def unproven_losses(metrics: Sequence[MetricComparison]) -> list[str]:
    """Describes the largest changes for the worse that chance could still explain."""

    def loss(metric: MetricComparison) -> float:
        first, other = metric.arms[0], next(s for s in metric.arms if s.arm == metric.arm)
        change = other.middle / first.middle - 1 if first.middle else 0
        return change if RULES[metric.name].higher_is_worse else -change

    speeds = (m for m in metrics if m.name in SPEEDS and m.worse and m.detectable and not m.differs)
    notable = by_strength([metric for metric in speeds if loss(metric) >= NOTABLE_LOSS])
    return [
        f"Worse by {loss(metric):.0%}, which may be chance: {describe_change(metric)}. Only "
        f"{metric.detectable_words} would have been sure."
        for metric in notable[:SHOWN_LOSSES]
    ]


def by_strength(metrics: Sequence[MetricComparison]) -> list[MetricComparison]:
    return sorted(metrics, key=lambda metric: metric.p_value or 0)


def describe_parity(parity: Parity) -> str:
    if parity.wrong_arm:
        return _describe_wrong(parity, parity.wrong_arm)
    if parity.unstable_arm:
        return _describe_unstable(parity, parity.unstable_arm)
    return _describe_failures(parity)


def _describe_wrong(parity: Parity, arm: str) -> str:
    count = sum(arm in prompt.wrong_in for prompt in parity.prompts)
    return f"{arm} always misses {counted(count, 'known answer')} that others always get"


def _describe_unstable(parity: Parity, arm: str) -> str:
    count = sum(arm in prompt.unstable_in for prompt in parity.prompts)
    return (
        f"the boots of {arm} answer {counted(count, 'prompt')} unlike each other, far from any tie"
    )


def _describe_failures(parity: Parity) -> str:
    return (
        f"{len(parity.named(DIFFERS))} of {counted(len(parity.prompts), 'prompt')} fail the top-5 "
        "rule across arms, and in no pair within one"
    )


def _metric_details(result: ExperimentSummary) -> list[str]:
    found = by_strength([metric for metric in result.metrics if metric.differs])
    if not (result.target or (result.parity and result.parity.differs)):
        found = found[1:]  # The verdict's own sentence reports the first.
    differing = [f"Differs: {describe_change(metric)}." for metric in found]
    losses = [] if result.target else unproven_losses(result.metrics)
    return differing + losses + parity_details(result.parity)


def parity_details(parity: Parity | None) -> list[str]:
    if not parity or not parity.prompts:
        return []
    lines = []
    if parity.named(DIFFERS):
        doubt = "" if parity.differs else ", which may be chance"
        lines.append(f"Parity: {_describe_failures(parity)}{doubt}.")
    elif parity.p_value is not None and not parity.named(UNSTABLE):
        lines.append(f"Parity holds on {counted(len(parity.prompts), 'prompt')}.")
    if ill := parity.named(ILL_CONDITIONED):
        lines.append(
            f"Ill-conditioned, and no regression: {counted(len(ill), 'prompt')} whose replies "
            "first differ at a near tie."
        )
    for arm in dict.fromkeys(arm for prompt in parity.prompts for arm in prompt.wrong_in):
        lines.append(f"Known answers: {_describe_wrong(parity, arm)}.")
    for arm in dict.fromkeys(arm for prompt in parity.prompts for arm in prompt.unstable_in):
        lines.append(f"Unstable: {_describe_unstable(parity, arm)}.")
    return lines


def _metrics_sentence(result: ExperimentSummary, switch: SwitchedFeature | None) -> str:
    assert result.parity
    lead = f"The arms differ{f', so {switch.name} matters' if switch else ''}"
    found = by_strength([metric for metric in result.metrics if metric.differs])
    if result.parity.differs:
        return f"{lead}: {describe_parity(result.parity)}."
    if found:
        more = f", and {counted(len(found) - 1, 'other metric')} too" if len(found) > 1 else ""
        return f"{lead}: {describe_change(found[0])}{more}."
    if result.verdict == "inconclusive":
        undecided = by_strength([metric for metric in result.metrics if metric.undecided])
        what = describe_change(undecided[0]) if undecided else describe_parity(result.parity)
        more = (
            f"about {result.boots_needed} boots per arm" if result.boots_needed else "more prompts"
        )
        return f"Inconclusive: {what}, which may be chance. It would take {more}."
    boots = sum(arm.boots for arm in result.arms)
    clean = f"{counted(boots, 'boot')} and {result.generated_tokens:,} generated tokens"
    if len(result.arms) == 1:
        return f"No fault in {clean}."
    tested = sum(metric.p_value is not None for metric in result.metrics)
    return (
        f"No difference between the arms: no fault in {clean}, and none of "
        f"{counted(tested, 'metric')} differs by more than it does between the boots of one arm."
    )


def held_back(arms: Sequence[Arm]) -> list[str]:
    boots = {arm.name: sum(trial.exposure.held_back for trial in arm.counted) for arm in arms}
    return [
        f"The harness itself was the bottleneck in {counted(count, 'boot')} of {name}, which may "
        "hide a difference in speed."
        for name, count in boots.items()
        if count
    ]
