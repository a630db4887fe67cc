"""An experiment's findings in words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from analysis import survival
from analysis.experiment.metrics import RULES, Metric
from analysis.experiment.parity import DIFFERS, ILL_CONDITIONED, UNSTABLE, Parity
from analysis.experiment.readback import Readback
from analysis.experiment.result import Combined
from analysis.experiment.target import Finding, TargetTest
from analysis.experiment.trial import UNREADY, Arm
from analysis.exposure import RULE_OF_THREE
from analysis.figures import ALONE, TRAFFIC
from analysis.survival import Life
from analysis.wording import FEATURES, between, counted, fault_name, joined, p_value

DIED_FIRST = "Most died of another fault first."
WORTH_FOLLOWING = 0.03  # The p-value of a fault that was not the target.


class Feature(NamedTuple):
    """The one switch in which two arms differ."""

    name: str
    on: str  # The arm that has it.


def feature(arms: Sequence[Arm], read: Readback) -> Feature | None:
    asked = {name for arm in arms for name in arm.asks}
    names = asked or set(read.differing)
    if len(arms) != 2 or len(names) != 1 or not all(arm.understood for arm in arms):
        return None
    (name,) = names
    stated = read.settings.get(name, {})
    on = [arm.name for arm in arms if arm.asks.get(name) or any(stated.get(arm.name, []))]
    return Feature(FEATURES[name], on[0]) if name in FEATURES and len(on) == 1 else None


def _where(arm: str, switch: Feature | None) -> str:
    return f"of {arm}" if switch is None else "with it" if arm == switch.on else "without it"


def _record(lives: list[Life], where: str = "") -> str:
    deaths = [life.tokens for life in lives if life.faulted]
    tokens = between(deaths or [life.tokens for life in lives])
    boots = f"{len(deaths)} of {counted(len(lives), 'boot')} {where}".strip()
    return f"{boots} ({'after' if deaths else 'through'} {tokens} tokens)"


def rate(test: TargetTest) -> str:
    (lives,) = test.lives.values()
    if test.finding is Finding.ABSENT:
        return f"Inconclusive: the {test.name} showed in {_record(lives)}."
    return (
        f"The {test.name} struck {_record(lives)}, or once in "
        f"{survival.tokens_a_fault(lives):,.0f} generated tokens."
    )


def on_fault(test: TargetTest, switch: Feature | None, needed: int | None, cut_short: bool) -> str:
    """`cut_short` says that other faults ended most boots."""
    fault, p = test.name, f"p = {p_value(test.p)}"
    records = [_record(lives, _where(arm, switch)) for arm, lives in test.lives.items()]
    worst, *_, best = test.lives
    if test.finding is Finding.ABSENT:
        return (
            f"Inconclusive: no boot showed the {fault} that was followed, so the arms cannot be "
            f"told apart by it. {DIED_FIRST if cut_short else 'Raise --tokens or --boots.'}"
        )
    every = "Both arms fail" if len(records) == 2 else "All arms fail"
    cause = switch.name if switch else "what sets them apart"
    if test.finding is Finding.ALL_FAIL:
        slight = test.p <= test.alpha
        aside = "the shift in tokens is too small to count" if slight else p
        return (
            f"{every}, and {cause} does not matter to the {fault}: it struck {joined(records)}; "
            f"{aside}."
        )
    against = f"{joined(records[:-1])}, against {records[-1]}"
    more = (
        f"It would take {_more(test, needed)}, if they go as these did."
        if needed
        else f"A gap this small would take over {survival.MOST_BOOTS} boots an arm."
    )
    if test.finding is Finding.UNEVEN:
        return (
            f"{every}, so {cause} is not the cause of the {fault}: it struck {against}. Whether "
            f"it changes how soon is undecided ({p}). {more}"
        )
    if test.finding is Finding.UNDECIDED:
        about = f" as to {switch.name}" if switch else ""
        return (
            f"Inconclusive: the {fault} struck {against}, which proves little{about} ({p}). {more}"
        )
    if switch is None:
        return f"The difference is real: the {fault} struck {against}; {p}."
    how = "depends on" if worst == switch.on else "comes with turning off"
    if test.faults(best):
        how = f"comes sooner {'with' if worst == switch.on else 'without'}"
    return f"The {fault} {how} {switch.name}, and the difference is real: it struck {against}; {p}."


def _more(test: TargetTest, needed: int) -> str:
    short = {arm: needed - len(lives) for arm, lives in test.lives.items() if len(lives) < needed}
    deaths = [life.tokens for lives in test.lives.values() for life in lives if life.faulted]
    extra = joined([f"{count} more of {arm}" for arm, count in short.items()])
    return f"{needed} boots an arm ({extra}), each run well past {max(deaths):,} tokens"


def beside_fault(test: TargetTest, result: Combined) -> list[str]:
    fault, (worst, *_, best), lines = test.name, test.lives, []
    if len(test.lives) > 2 and result.arms_differ:
        first = next(arm.name for arm in result.arms if arm.faulted)
        for arm in (arm.name for arm in result.arms if arm.boots and arm.name != first):
            later = (first, arm) in test.pairs
            p = test.pairs[(first, arm) if later else (arm, first)]
            if not test.faults(arm):
                how = (
                    f"stops the {fault}"
                    if p <= test.alpha
                    else "was clean, but too briefly to tell"
                )
            else:
                shift = ", though it comes later" if later else ", and it comes sooner"
                how = f"does not stop the {fault}" + shift * (p <= test.alpha)
            lines.append(f"Against {first}, {arm} {how} (p = {p_value(p)}).")
    if test.finding is Finding.ALL_FAIL and not test.steady:
        lines.append("These boots are too few, or vary too much, to rule out a shift in its rate.")
    if test.faults(worst) and not test.faults(best):
        usual = survival.tokens_a_fault(test.lives[worst])
        clean = sum(life.tokens for life in test.lives[best])
        luck = math.exp(-clean / max(1, usual))
        lines.append(
            f"At the rate of {worst}, one in {usual:,.0f} tokens, {clean:,} without one come by "
            f"luck {luck:.0%} of the time; {math.ceil(RULE_OF_THREE * usual):,} would bring that "
            "to 5%."
            if luck >= 0.055
            else f"The {clean:,} tokens of {best} rule out, at 95%, more than one {fault} in "
            f"{clean / RULE_OF_THREE:,.0f} tokens there; {worst} has one in {usual:,.0f}."
        )
    if len(pooled := [f"`{each.signature}`" for each in result.faults if each.target]) > 1:
        lines.append(f"Counted as one {fault}: {joined(pooled[:5])}. --fault follows one alone.")
    for other in result.faults:
        if not other.target:
            boots = joined([f"{a.name} {other.boots[a.name]} of {a.boots}" for a in result.arms])
            lead = other.p_value is not None and other.p_value <= WORTH_FOLLOWING
            hint = " That looks like a difference too: follow it with --fault." * lead
            lines.append(f"Apart from it, `{other.signature}` showed in: {boots}.{hint}")
    return lines


def as_one_kind(test: TargetTest, arms: Sequence[Arm]) -> list[str]:
    """One bug may end in several ways, and a log may lose the line that names it."""
    kinds = tuple(dict.fromkeys(pattern.partition(":")[0] for pattern in test.target))
    p = survival.log_rank([arm.lives(kinds) for arm in arms])
    if test.finding is Finding.DIFFER or p > test.alpha or p >= test.p:
        return []
    return [
        f"If every {fault_name(kinds)} here is one bug, the arms differ (p = {p_value(p)}). "
        f"`repro report --fault {kinds[0]}` counts them so."
    ]


def unreached(test: TargetTest, arms: Sequence[Arm]) -> list[str]:
    """An arm may look cured only because its traffic never came to the trigger."""
    seen = [trial.showing(test.target) for arm in arms for trial in arm.counted]
    least = min((fault.position or 0 for fault in seen if fault), default=0)
    return [
        f"The {test.name} always came past context position {least:,}, and "
        f"{arm.name} got no further than {longest:,}."
        for arm in arms
        if not test.faults(arm.name)
        and (longest := max(trial.exposure.longest_context for trial in arm.counted)) < 0.9 * least
    ]


def uncounted(arms: Sequence[Arm]) -> list[str]:
    lines = []
    for arm in arms:
        for verdict, words in ((UNREADY, "never became ready"), ("inconclusive", "proved nothing")):
            if left := [trial for trial in arm.trials if trial.verdict == verdict]:
                lines.append(
                    f"{counted(len(left), 'boot')} of {arm.name} {words}, which is neither "
                    f"clean nor a fault: {left[-1].sentence.partition(': ')[2]}"
                )
    return lines


def value(metric: str, number: float) -> str:
    if RULES[metric].unit == "%":
        return f"{number:.1%}"
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def scope(name: str) -> str:
    return {ALONE: "alone", TRAFFIC: "over all traffic"}.get(name, f"at concurrency {name}")


def change(metric: Metric) -> str:
    rule, first = RULES[metric.name], metric.arms[0]
    other = next(spread for spread in metric.arms if spread.arm == metric.arm)
    unit = "" if rule.unit == "%" else f" {rule.unit}"
    return (
        f"{rule.label} {scope(metric.scope)} is {value(metric.name, other.middle)}{unit} in "
        f"{other.arm}, against {value(metric.name, first.middle)} in {first.arm} "
        f"(adjusted p = {p_value(metric.adjusted_p or 0)})"
    )


def by_strength(metrics: Sequence[Metric]) -> list[Metric]:
    return sorted(metrics, key=lambda metric: metric.p_value or 0)


def parted(parity: Parity) -> str:
    if parity.wrong_arm:
        return _misses(parity, parity.wrong_arm)
    if parity.unstable_arm:
        return _wavers(parity, parity.unstable_arm)
    return _fail_across(parity)


def _misses(parity: Parity, arm: str) -> str:
    count = sum(arm in prompt.wrong_in for prompt in parity.prompts)
    return f"{arm} always misses {counted(count, 'known answer')} that others always get"


def _wavers(parity: Parity, arm: str) -> str:
    count = sum(arm in prompt.unstable_in for prompt in parity.prompts)
    return (
        f"the boots of {arm} answer {counted(count, 'prompt')} unlike each other, far from any tie"
    )


def _fail_across(parity: Parity) -> str:
    return (
        f"{len(parity.named(DIFFERS))} of {counted(len(parity.prompts), 'prompt')} fail the top-5 "
        "rule across arms, and in no pair within one"
    )


def differences(result: Combined) -> list[str]:
    found = by_strength([metric for metric in result.metrics if metric.differs])
    if not (result.target or (result.parity and result.parity.differs)):
        found = found[1:]  # The verdict tells of that one.
    return [f"Differs: {change(metric)}." for metric in found] + on_parity(result.parity)


def on_parity(parity: Parity | None) -> list[str]:
    if not parity or not parity.prompts:
        return []
    lines = []
    if parity.named(DIFFERS):
        doubt = ", which may be chance" * (not parity.differs)
        lines.append(f"Parity: {_fail_across(parity)}{doubt}.")
    elif parity.p_value is not None and not parity.named(UNSTABLE):
        lines.append(f"Parity holds on {counted(len(parity.prompts), 'prompt')}.")
    if ill := parity.named(ILL_CONDITIONED):
        lines.append(
            f"Ill-conditioned, and no regression: {counted(len(ill), 'prompt')} whose replies "
            "part at a near tie."
        )
    for arm in dict.fromkeys(arm for prompt in parity.prompts for arm in prompt.wrong_in):
        lines.append(f"Known answers: {_misses(parity, arm)}.")
    for arm in dict.fromkeys(arm for prompt in parity.prompts for arm in prompt.unstable_in):
        lines.append(f"Unstable: {_wavers(parity, arm)}.")
    return lines


def on_figures(result: Combined, switch: Feature | None) -> str:
    assert result.parity
    lead = f"The arms differ{f', so {switch.name} matters' if switch else ''}"
    found = by_strength([metric for metric in result.metrics if metric.differs])
    if result.parity.differs:
        return f"{lead}: {parted(result.parity)}."
    if found:
        more = f", and {counted(len(found) - 1, 'other figure')} too" * (len(found) > 1)
        return f"{lead}: {change(found[0])}{more}."
    if result.verdict == "inconclusive":
        undecided = by_strength([metric for metric in result.metrics if metric.undecided])
        what = change(undecided[0]) if undecided else parted(result.parity)
        more = (
            f"about {result.boots_needed} boots an arm" if result.boots_needed else "more prompts"
        )
        return f"Inconclusive: {what}, which may be chance. It would take {more}."
    boots = sum(arm.boots for arm in result.arms)
    clean = f"{counted(boots, 'boot')} and {result.generated_tokens:,} generated tokens"
    if len(result.arms) == 1:
        return f"No fault in {clean}."
    tested = sum(metric.p_value is not None for metric in result.metrics)
    return (
        f"No difference between the arms: no fault in {clean}, and none of "
        f"{counted(tested, 'figure')} stands out from the spread between boots."
    )
