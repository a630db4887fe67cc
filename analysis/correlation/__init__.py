"""Finds what a fault depends on, such as context position or concurrency.

A factor is named if the faults are more concentrated under some condition than the traffic is.
`spans` reads the requests, `fault_data` selects the faults and the traffic to compare them with,
`factors` tests the conditions, and `phrases` puts them into words.
"""

from collections.abc import Sequence
from typing import Any

from repro.analysis.correlation import factors, phrases
from repro.analysis.correlation.factors import LOOK_AHEAD, NEAR_BOUNDARY, ConditionTest
from repro.analysis.correlation.fault_data import FaultData, gather
from repro.analysis.faults.location import SMALLEST_BOUNDARY, Occurrence
from repro.analysis.results import Correlation, Factor
from repro.analysis.wording import between, counted, fault_name, joined
from repro.core.record import Record

# The conventional 5% chance of naming a wrong factor is shared by all tests of one fault. `make
# error-rates` measures the real rate.
ALPHA = 0.05
# The server's settings get this share of it, if any differ. The test of a boundary gets this share
# of the rest. Both are judgements: these tests are few, and the likeliest causes.
FLAG_SHARE = BOUNDARY_SHARE = 0.4
# A factor must also multiply the fault's rate by this, which is a judgement.
LEAST_RATIO = 2


def correlate(
    runs: Sequence[tuple[Record, list[Occurrence]]],
    target: Sequence[str],
    settings: Sequence[Factor] = (),
    among: Sequence[str] = (),
    some_arms: bool = False,
) -> Correlation:
    """`runs` are those that can show the fault, each with its occurrences.

    `settings` are an experiment's tests of the server's settings, likeliest first. `among` lists
    the signatures of all faults, from which this one's name must differ. `some_arms` says that an
    experiment has arms which never show it.
    """
    fault = fault_name(target, among)
    result = Correlation(fault=", ".join(target), faults=0, sentence="")
    sentences = []
    for factor in settings:
        factor.p_value = min(1, factor.p_value / FLAG_SHARE)
    for best in settings[:1]:
        if best.p_value <= ALPHA and best.rate_ratio >= LEAST_RATIO and 2 * best.faults > best.of:
            sentences.append(_name_setting(best, fault))
    if some_arms and not sentences:
        sentences.append(f"The arms that show the {fault} were searched for further factors.")
    kind = target[0].partition(":")[0]
    data = gather(runs, kind) if any(occurrences for _, occurrences in runs) else None
    if data:
        share = 1 - FLAG_SHARE if settings else 1
        sentences += _by_traffic(result, data, runs[0][0].info.flags, share, fault, bool(sentences))
    elif not sentences:
        sentences.append(
            f"The data cannot tell what the {fault} depends on: its onset is not known."
        )
    result.factors = [*settings, *result.factors]
    result.named = [factor.name for factor in result.factors if factor.named]
    result.sentence = " ".join(filter(None, sentences))
    return result


def _name_setting(factor: Factor, fault: str) -> str:
    factor.named = True
    tied = (
        f" But {joined(factor.confounded_with)} changed with it. Test one alone with `repro ab`."
        if factor.confounded_with
        else ""
    )
    return (
        f"The {fault} comes with {factor.condition} ({factor.faults} of "
        f"{counted(factor.of, 'fault')} in that {factor.exposure:.0%} of the tokens).{tied}"
    )


def _test_all_factors(
    data: FaultData, stated: dict[str, Any], share: float
) -> list[tuple[ConditionTest, float]]:
    """Returns each factor's best condition and corrected p-value, in the order of preference."""

    def rank(found: ConditionTest) -> tuple[bool, float, float]:
        return not factors.covers_most(found.condition, data), found.p, -found.rate_ratio

    best = [
        min((factors.evaluate(each, data) for each in candidates), key=rank)
        for candidates in factors.conditions(data, stated)
        if candidates and factors.varies(candidates[0], data)
    ]
    tested = [(found, found.p * len(best) / (share * (1 - BOUNDARY_SHARE))) for found in best]
    if boundary := factors.past_boundary(data, stated):
        # The fault only begins at the boundary if no much later position was healthy.
        lowest = float(data.faults["position"].min())
        healthy = min(data.faults["from"].min(), phrases.highest_below(boundary, data, lowest))
        if healthy <= boundary.value + LOOK_AHEAD + NEAR_BOUNDARY:
            found = factors.evaluate(boundary, data)
            tested.insert(0, (found, found.p / (share * BOUNDARY_SHARE)))
    return [(found, min(1, p)) for found, p in tested]


def _by_traffic(
    result: Correlation,
    data: FaultData,
    stated: dict[str, Any],
    share: float,
    fault: str,
    follows: bool,
) -> list[str]:
    positions = data.faults["position"]
    result.faults, result.positions = len(positions), (int(positions.min()), int(positions.max()))
    tested = _test_all_factors(data, stated, share)
    raising = [found for found, p in tested if p <= ALPHA and found.rate_ratio >= LEAST_RATIO]
    fitting = [found for found in raising if factors.covers_most(found.condition, data)]
    if fitting and fitting[0].condition.factor == "boundary":
        fitting = [found for found in fitting if found.condition.factor != "position"]

    def survives(found: ConditionTest, other: ConditionTest) -> bool:
        return factors.evaluate(found.condition, data, other.condition).p <= ALPHA

    standing = [
        f for f in fitting if not any(survives(o, f) and not survives(f, o) for o in fitting)
    ]
    winner = standing[0] if standing else None
    confounders = [
        f.condition
        for f in standing[1:]
        if winner and _is_confounder(f, winner, data) and not survives(winner, f)
    ]
    beside = [f for f in standing[1:] if winner and survives(winner, f) and survives(f, winner)]
    for found, p in tested:
        result.factors.append(
            Factor(
                name=phrases.name(found.condition),
                condition=phrases.words(found.condition, data),
                value=phrases.value(found.condition, data),
                faults=found.inside,
                of=found.faults,
                exposure=found.share,
                rate_ratio=found.rate_ratio,
                p_value=p,
                named=found is winner or found in beside,
                confounded_with=list(map(phrases.name, confounders)) if found is winner else [],
            )
        )
    if winner is None:
        return _cannot_tell(result, data, stated, fault, follows)
    factor = winner.condition.factor
    sentences = [
        f"{'There it' if follows else f'The {fault}'} {phrases.named(winner, data, stated)}."
    ]
    sentences += [f"It also {phrases.named(other, data, stated)}." for other in beside]
    if confounders:
        result.next_run = phrases.separating_run(factor, data)
        sentences.append(phrases.confounded(winner.condition, confounders, data, result.next_run))
    elif factor in ("boundary", "position"):
        sentences.append(_against_tokens(result, data, factor))
    elif factor == "tokens" and (workload := phrases.only_workload(data)):
        next(f for f in result.factors if f.named).confounded_with = ["workload"]
        result.next_run = f"repro soak --workload {workload}"
        sentences.append(
            f"But each fell in the `{workload}` workload, which every boot reaches at about that "
            f"count, so the data cannot tell the two apart. {phrases.in_words(result.next_run)} "
            "would: it sends that traffic first."
        )
    elif factor == "concurrency" and (middle := phrases.untried_level(winner, data)):
        result.next_run = f"repro soak --workload churn --concurrency {middle}"
        sentences.append(f"{phrases.in_words(result.next_run)} would narrow the threshold down.")
    if not any("position" in phrases.name(found.condition) for found in (winner, *beside)):
        sentences.append(phrases.no_fixed_position(data))
    return sentences


def _is_confounder(other: ConditionTest, winner: ConditionTest, data: FaultData) -> bool:
    """Whether `other` could explain the faults in place of `winner`.

    A workload is no cause apart from its traffic, and a distance to a boundary follows from the
    position.
    """
    if data.passing and winner.condition.factor == "concurrency":
        # The healthy controls had the same prompt and came later. They differed only in running
        # isolated and uncached.
        return other.condition.factor in ("cached share", "cancel")
    derived = other.condition.factor.startswith(("distance", "prompt length"))
    by_position = winner.condition.factor in ("boundary", "position")
    return other.condition.factor != "workload" and not (derived and by_position)


def _against_tokens(result: Correlation, data: FaultData, factor: str) -> str:
    tokens = data.faults["tokens"]
    if len(tokens) > 1 and not phrases.grew_together(data):
        return f"It is not a token total: it came after {between(tokens.tolist())}."
    result.next_run = phrases.separating_run(factor, data)
    if not phrases.grew_together(data):
        return (
            "A token total would not have fallen just there. "
            f"{phrases.in_words(result.next_run)} would show if it needs that length."
        )
    next(f for f in result.factors if f.named).confounded_with = ["tokens since boot"]
    return _IN_STEP.format(phrases.in_words(result.next_run))


_IN_STEP = (
    "The context grew along with the total of tokens, so either may be the cause. {} "
    "would tell them apart: it generates as many tokens with short contexts."
)


def _cannot_tell(
    result: Correlation, data: FaultData, stated: dict[str, Any], fault: str, follows: bool
) -> list[str]:
    where = ""
    if result.faults == 1 and data.faults["position"][0] >= SMALLEST_BOUNDARY - NEAR_BOUNDARY:
        where = f" It began {phrases.single(data, stated)}."
    if result.faults == 1 and data.repeats:
        return [
            f"Each of {1 + data.repeats} boots met the {fault} at the same point of the same "
            f"traffic. The data cannot tell which trait of that request brings it on.{where}"
        ]
    if result.faults == 1:
        once = "began once and then stayed" if data.persisted else "was seen once"
        lead = f"The {fault} {once}, so its trigger is unknown.{where}"
    else:
        lead = (
            f"The data cannot tell what {'else ' if follows else ''}the {fault} depends on. "
            f"Its {result.faults:,} independent occurrences favour no context length, "
            "concurrency, workload or use of the cache."
        )
    sentences = [lead, phrases.no_fixed_position(data)]
    if phrases.grew_together(data) and data.faults["position"].min() >= 1024:
        result.next_run = phrases.separating_run("position", data)
        sentences.append(_IN_STEP.format(phrases.in_words(result.next_run)))
    return sentences
