"""Verdicts on boots that are given as numbers."""

from random import Random

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from benchmarks.simulated.boots import CRASH, answer, equal_arms, one_arm_cured, trial
from repro.analysis.figures import Figure
from repro.core.options import Options
from repro.experiments.verdicts import comparison, metrics, parity, survival
from repro.experiments.verdicts.bisection import BootCounts, Posterior
from repro.experiments.verdicts.comparison import compare_arms
from repro.experiments.verdicts.survival import SurvivalObservation
from repro.experiments.verdicts.trials import UNREADY, Arm, GreedyReply, ObservedFault

DEATHS = (6400, 8100, 9700, 11_200, 12_900)


def dying(name="on", deaths=DEATHS, **fields):
    return Arm(name=name, trials=[trial(tokens, CRASH) for tokens in deaths], **fields)


def clean(name="off", boots=5, tokens=33_000, **fields):
    return Arm(name=name, trials=[trial(tokens) for _ in range(boots)], **fields)


def measured(name, metric, values):
    figures = ([Figure(metric, "8", value, 100)] for value in values)
    return Arm(name=name, trials=[replace(trial(5000), figures=each) for each in figures])


def answering(name, *boots):
    return Arm(name=name, trials=[replace(trial(5000), answers=each) for each in boots])


def stating(arm, **settings):
    return replace(arm, trials=[replace(each, settings=settings) for each in arm.trials])


def drawn(rng, count, mean, limit):
    deaths = (100 * round(rng.expovariate(1 / mean) / 100) for _ in range(count))  # With ties.
    return [SurvivalObservation(min(tokens, limit), tokens < limit) for tokens in deaths]


def censored(observations):
    return stats.CensoredData.right_censored(
        *np.array([(t, not died) for t, died in observations]).T
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_and_the_log_rank_agree_with_scipys(seed):
    rng = Random(seed)
    first, second = drawn(rng, 5, 1000, 2500), drawn(rng, 4, 3000, 2500)
    tokens, shares = zip(*survival.curve(first), strict=True)
    assert shares == pytest.approx(stats.ecdf(censored(first)).sf.evaluate(tokens))
    scores = survival.scores(first + second)
    exact = stats.permutation_test(
        (scores[:5], scores[5:]), lambda a, _: abs(a.sum()), alternative="greater"
    )
    assert survival.log_rank([first, second]) == pytest.approx(exact.pvalue)
    first, second = drawn(rng, 150, 1500, 3000), drawn(rng, 150, 1800, 3000)
    theirs = stats.logrank(censored(first), censored(second)).pvalue
    assert survival.log_rank([first, second]) == pytest.approx(theirs, abs=0.015)
    second = drawn(rng, 40, 1800, 1500)
    theirs = stats.logrank(censored(first), censored(second)).pvalue
    assert survival.by_risk_sets([first, second]) == pytest.approx(theirs)


def test_a_lone_fault_is_no_difference_where_another_bug_cut_its_arm_short():
    cut_short = [
        SurvivalObservation(1900, True),
        *(SurvivalObservation(tokens, False) for tokens in (500, 600, 700, 1700)),
    ]
    assert survival.log_rank([cut_short, [SurvivalObservation(5000, False)] * 5]) == pytest.approx(
        1 / 6
    )


def test_welchs_test_agrees_with_scipys():
    ours, theirs = [100, 110, 96, 104, 120], [131, 118, 150, 160, 127, 141]
    arms = [measured("a", "throughput", ours), measured("b", "throughput", theirs)]
    expected = stats.ttest_ind(np.log(ours), np.log(theirs), equal_var=False).pvalue
    assert metrics.compare(arms, 0.05)[0].p_value == pytest.approx(expected)


def test_no_number_of_extensions_spends_more_than_five_percent():
    for has_fault in (True, False):
        assert 0.045 < sum(sum(comparison.at_look(n, has_fault)) for n in range(60)) <= 0.05 + 1e-12


@pytest.mark.long
def test_equal_arms_seldom_differ():
    alarms, boots = zip(*map(equal_arms, range(80)), strict=True)
    assert sum(alarms) <= 4 and sum(each > 5 for each in boots) >= 10 and np.mean(boots) < 10


def test_a_crash_that_spares_some_boots_is_followed_until_it_is_decided():
    found, boots = zip(*(one_arm_cured(seed, 0.8) for seed in range(20)), strict=True)
    assert all(found) and 5 < np.mean(boots) < 10


@pytest.mark.parametrize(("boots", "p"), [(5, 0.0079), (3, 0.018)])
def test_five_deaths_against_clean_boots_are_a_real_difference(boots, p):
    result = compare_arms([dying(), clean(boots=boots)])
    assert result.arms_differ and result.p_value == pytest.approx(p, rel=0.01)
    assert "The difference is real" in result.sentence and "6,400 to 12,900" in result.sentence


def test_one_clean_run_proves_little_and_the_boots_that_it_asks_for_are_enough():
    result = compare_arms([dying(), clean(boots=1, tokens=16_918)])
    assert (result.verdict, result.arms_differ) == ("inconclusive", False)
    assert "proves little" in result.sentence and "3 more of off" in result.sentence
    assert "by luck 17% of the time; 28,939" in result.details[0]
    assert compare_arms([dying(), clean(boots=result.boots_needed)], look=1).arms_differ


def test_arms_that_both_fail_are_said_to():
    result = compare_arms([dying(), dying("off", [tokens + 700 for tokens in DEATHS])])
    assert (result.verdict, result.arms_differ) == ("fault", False)
    assert result.sentence.startswith("Both arms fail") and "does not matter" in result.sentence


def test_a_wide_gap_in_too_few_boots_is_not_said_not_to_matter():
    result = compare_arms(
        [dying(deaths=[1000, 1200, 1500]), dying("off", [22_000, 25_000, 29_000])]
    )
    assert "how soon is undecided" in result.sentence and result.boots_needed == 5
    seldom = clean(boots=4)
    seldom.trials.append(trial(7000, CRASH))
    assert compare_arms([dying(deaths=DEATHS[2:]), seldom]).verdict == "inconclusive"


def test_a_third_arm_that_never_served_leaves_the_others_short_of_clean():
    silent = Arm(name="c", trials=[replace(trial(0), verdict="inconclusive")] * 5)
    result = compare_arms([clean("a"), clean("b"), silent])
    assert result.sentence == "Inconclusive: no boot of c could be judged."


def test_a_partial_fix_is_told_from_a_cure():
    result = compare_arms(
        [dying("stock"), dying("patched", [t + 700 for t in DEATHS]), clean("fixed")]
    )
    assert [pair.differ for pair in result.pairs] == [False, True, True]
    assert "patched does not stop the crash" in result.details[0]
    assert "fixed stops the crash" in result.details[1]


def test_a_second_bug_in_both_arms_does_not_hide_the_first_ones_cure():
    cured = Arm(name="off", trials=[trial(20_000 + n, "crash:out_of_memory") for n in range(5)])
    stock = dying()
    stock.trials.append(trial(19_000, "crash:out_of_memory"))
    result = compare_arms([stock, cured], (CRASH,))
    assert result.arms_differ and [arm.faulted for arm in result.arms] == [5, 0]
    assert "the `illegal_memory` crash struck" in result.sentence
    assert "`crash:out_of_memory` showed in: on 1 of 6 and off 5 of 5" in " ".join(result.details)


def test_a_crash_that_lost_its_log_line_is_pointed_out():
    stock = dying()
    stock.trials[0].faults = [ObservedFault("crash:SIGABRT", DEATHS[0])]
    stock.trials[4].faults = [ObservedFault("crash:SIGABRT", DEATHS[4])]
    stock.trials[3].faults = [ObservedFault("crash:SIGABRT", DEATHS[3])]
    result = compare_arms([stock, clean()], (CRASH,))
    assert not result.arms_differ and "--fault crash" in result.details[-1]
    assert compare_arms([stock, clean()], ("crash",)).arms_differ


def test_a_boot_that_never_became_ready_is_neither_clean_nor_a_fault():
    off = clean(boots=1)
    off.trials += [replace(trial(0), verdict=UNREADY) for _ in range(4)]
    result = compare_arms([dying(), off])
    assert not result.arms_differ and (result.arms[1].boots, result.arms[1].faulted) == (1, 0)
    assert "4 boots of off never became ready" in result.cautions[0]


def switched(on, off, name="async_scheduling", **others):
    return [
        stating(clean("on", given="--x", asks={name: True}), **{name: on}, **others),
        stating(clean("off", given="--no-x", asks={name: False}), **{name: off}, block_size=16),
    ]


def test_a_flag_that_the_server_overrode_voids_the_experiment():
    result = compare_arms(switched(False, False))
    assert result.verdict == "inconclusive"
    assert "came out the same, with async scheduling off in each" in result.sentence
    assert compare_arms(switched(True, False)).verdict == "clean"


def test_a_flag_that_the_server_only_repeats_is_doubted_where_it_changed_nothing():
    on, off = switched(True, False)
    on.trials = [replace(each, echoed=["async_scheduling"]) for each in on.trials]
    assert "only repeats the async scheduling" in compare_arms([on, off]).cautions[0]


def test_arms_that_differ_in_more_than_was_asked_or_never_used_the_feature_are_said_to():
    (caution,) = compare_arms(switched(True, False, block_size=528)).cautions
    assert "more than was asked: cache block is 528 in on, 16 in off" in caution
    idle = compare_arms(switched(2, 0, "speculative_tokens"))
    assert idle.verdict == "inconclusive" and "no draft token was seen" in idle.sentence


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        ([101, 97, 104, 99, 95], "clean"),
        ([70, 72, 69, 74, 71], "fault"),
        ([96.0, 96.1, 96.2, 96.1, 96.0], "clean"),  # Sure, and too small to matter.
        ([85, 95, 80, 92, 96], "inconclusive"),
    ],
)
def test_a_figure_is_held_against_the_spread_within_an_arm(second, verdict):
    first = measured("a", "throughput", [100, 103, 98, 101, 99])
    result = compare_arms([first, measured("b", "throughput", second)])
    assert (result.verdict, bool(result.boots_needed)) == (verdict, verdict == "inconclusive")


def test_equal_speeds_that_the_harness_set_come_with_a_caution():
    arms = [measured(name, "throughput", [100, 101, 99, 100, 102]) for name in "ab"]
    assert not any("bottleneck" in line for line in compare_arms(arms).cautions)
    arms[1].trials[0].exposure.bottleneck_seconds = 1000
    assert any("bottleneck in 1 boot of b" in line for line in compare_arms(arms).cautions)


def scored(name, right, boots, total=2638):
    answers = {f"{n}/0": GreedyReply(right=n < right) for n in range(total)}
    figures = [Figure("accuracy", "traffic", right / total, total)]
    return Arm(name=name, trials=[replace(trial(5000), answers=answers, figures=figures)] * boots)


@pytest.mark.parametrize("boots", [1, 5])
@pytest.mark.parametrize(("right", "verdict"), [(2229, "clean"), (2100, "fault")])
def test_accuracies(right, verdict, boots):
    assert compare_arms([scored("a", 2216, boots), scored("b", right, boots)]).verdict == verdict


def test_parity_names_an_ill_conditioned_prompt_and_not_a_regression():
    def boot(unstable):
        return {"steady": answer("a"), "toss-up": answer(unstable, margin=0.01)}

    arms = [answering("a", *map(boot, "aab")), answering("b", *map(boot, "bbb"))]
    found = parity.compare(arms, 0.05, 0.05)
    assert not found.differs
    assert [(p.verdict, round(p.smallest_margin, 2)) for p in found.prompts] == [
        ("ill-conditioned", 0.01),
        ("agrees", 3),
    ]
    assert (found.prompts[0].within.failed, found.prompts[0].across.failed) == (2, 6)


def test_an_arm_that_is_wrong_the_same_way_every_time_fails_parity_and_its_known_answers():
    def boots(token, right):
        return [{"essay": answer(token), "sum": replace(answer(token), right=right)}] * 5

    result = compare_arms([answering("a", *boots("a", True)), answering("b", *boots("b", False))])
    assert result.arms_differ and "2 of 2 prompts fail the top-5 rule" in result.sentence
    assert "b always misses 1 known answer" in result.details[-1]


@pytest.mark.parametrize(
    ("total", "lost", "words"),
    [
        (7, 7, "b always misses 7 known"),
        (20, 8, "b always misses 8 known"),
        (20, 6, "more prompts"),
        (20, 1, "No diff"),
    ],
)
def test_known_answers_convict_an_arm_without_logprobs(total, lost, words):
    arms = [scored("a", total, 5, total), scored("b", total - lost, 5, total)]
    assert words in compare_arms(arms).sentence


def test_prompts_that_fail_across_too_few_boots_ask_for_more():
    def arms(boots):
        steady = {str(n): answer("a") for n in range(8)}
        return [
            answering("a", *[steady] * boots),
            answering("b", *[steady | {"0": answer("b")}] * boots),
        ]

    result = compare_arms(arms(4))
    assert result.verdict == "inconclusive"
    assert compare_arms(arms(result.boots_needed), look=1).arms_differ


def test_an_arm_that_cannot_repeat_itself_is_not_excused_as_ill_conditioned():
    def boot(token):
        return {str(n): answer(token) for n in range(8)}

    result = compare_arms([answering("a", *map(boot, "aaa")), answering("b", *map(boot, "xyz"))])
    assert result.arms_differ and "the boots of b answer 8 prompts unlike each" in result.sentence


def test_traffic_from_one_file_is_alike_in_whatever_folder_a_node_put_it():
    figures = [Figure("throughput", "traffic", 100, 50)]
    boots = [
        replace(trial(900), figures=figures, options=Options(trace=f"/tmp/{n}/t.jsonl"))
        for n in "ab"
    ]
    assert metrics.compare([Arm(name=t.options.trace, trials=[t]) for t in boots], 0.05)


def bisected(rng, culprit, chance, width=1):
    tries = [BootCounts() for _ in range(30)]
    tries[-1].faulted = 1
    while chosen := Posterior(tries).next_versions(width, None, 0):
        for at in chosen:
            shown = at >= culprit and rng.random() < chance
            tries[at].faulted += shown
            tries[at].clean += not shown
    return list(Posterior(tries).likeliest()[0]), sum(each.faulted + each.clean for each in tries)


@pytest.mark.parametrize(("chance", "width", "most"), [(1, 1, 14), (0.5, 1, 35), (0.5, 4, 55)])
def test_bisection_repeats_as_the_faults_rate_demands(chance, width, most):
    rng, culprits = Random(0), [*range(1, 30)] * 3
    found, boots = zip(*(bisected(rng, at, chance, width) for at in culprits), strict=True)
    assert sum(span != [at] for span, at in zip(found, culprits, strict=True)) <= 3
    assert np.mean(boots) < most


def test_the_smallest_detectable_change_is_where_the_verdict_turns():
    values = [100, 110, 92, 104, 95]

    def compared(share):
        arms = [
            measured(n, "throughput", [k * v for v in values]) for n, k in (("a", 1), ("b", share))
        ]
        return metrics.compare(arms, 0.01)[0]

    least = compared(1).detectable
    assert [compared(1 - times * least).differs for times in (0.9, 1.1)] == [False, True]
