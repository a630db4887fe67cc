"""What a fault is said to depend on, in records whose cause is known."""

from random import Random

import pytest

from benchmarks.simulated.records import at_random, converse, reaching, spoiled, traffic, write
from repro.analysis.correlation import correlate
from repro.analysis.faults.location import Occurrence
from repro.analysis.privacy import Redactor
from repro.analysis.report import build
from repro.core.record import Ended
from repro.runner.recorder import Recorder
from tests.support.simulation import Server, Simulation


def crashes(folder, when, runs=5):
    """`when` gives the time of death from the traffic."""
    found = []
    for seed in range(runs):
        turns = traffic(Random(seed), longest=60_000)
        death = when(turns)
        found.append(
            (write(folder / str(seed), turns, death), [Occurrence(death)] if death else [])
        )
    return correlate(found, ("crash",))


def named(found):
    return next(factor for factor in found.factors if factor.named)


def growing(goal=40_000):
    turns = []
    converse(turns, Random(0), "agent", 1, goal, added=60)
    return turns


def test_an_onset_at_21025_is_placed_there_and_is_no_boundary(tmp_path):
    def begins(seed):
        turns = traffic(rng := Random(seed), waves=rng.randint(1, 6), longest=8000)
        converse(turns, rng, "agent", turns[-1].ended + 60, 25_000, added=25)
        death = reaching(turns, 21_025) + 1e-4
        return write(tmp_path / str(seed), turns, death), [Occurrence(death)]

    found = correlate(list(map(begins, range(4))), ("crash",))
    assert found.named == ["context position"] and named(found).value == pytest.approx(
        21_025, abs=25
    )
    assert "not near a power of two" in found.sentence and "not a token total" in found.sentence


def test_one_conversation_that_goes_wrong_from_21025_on(tmp_path):
    found = spoiled(tmp_path, growing(), lambda turn: turn.prompt + turn.generated >= 21_025)
    assert "began once" in found.sentence and "20,867 to 21,249, which is not" in found.sentence
    assert "either may be" in found.sentence and "--max-context" in found.next_run


def test_many_conversations_that_each_go_wrong_from_21025_on(tmp_path):
    turns = traffic(Random(0), waves=30)
    found = spoiled(tmp_path, turns, lambda turn: turn.prompt + turn.generated >= 21_025)
    assert found.named == ["context position"] and 21_025 <= named(found).value < 21_300
    assert "not near a power of two" in found.sentence and "not a token total" in found.sentence


def test_one_crash_at_a_power_of_two_is_placed_there_in_the_summary(tmp_path):
    turns = growing()
    write(tmp_path, turns, reaching(turns, 32_768) + 1e-4)
    (found,) = build(tmp_path).correlations
    assert "begins at context position 32,768, a power of two" in found.sentence
    assert named(found).confounded_with == ["tokens since boot"]
    assert "a power of two" in (tmp_path / "report.html").read_text()


def test_a_jump_across_a_power_of_two_is_not_said_to_begin_there(tmp_path):
    turns, rng = [], Random(0)
    for number in range(200):
        converse(turns, rng, "agent", turns[-1].ended + 1 if turns else 1, 1, added=1200)
        if number % 50 == 25:
            turns[-1].prompt = 3000
    found = spoiled(tmp_path, turns, lambda turn: turn.prompt == 3000)
    assert found.named == ["context position"]
    assert "and 3,000, which takes in 2,048, a power of two" in found.sentence


def test_a_token_total_is_not_taken_for_a_position(tmp_path):
    def after_9000(turns):
        total = 0
        for turn in sorted(turns, key=lambda turn: turn.ended):
            if (total := total + turn.generated) >= 9000:
                return turn.ended - 0.01
        return None

    found = crashes(tmp_path, after_9000, runs=8)
    assert found.named == ["tokens since boot"]
    assert "no fixed context position" in found.sentence


def test_a_token_count_that_every_boot_meets_in_the_same_traffic_is_confounded(tmp_path):
    def boot(seed):
        turns, rng = [], Random(seed)
        while sum(turn.generated for turn in turns) < 20_000:
            converse(turns, rng, "revisit", turns[-1].ended + 0.01 if turns else 1, 1)
        converse(turns, rng, "churn", turns[-1].ended + 0.01, 1)
        death = turns[-1].first + 0.05
        return write(tmp_path / str(seed), turns, death), [Occurrence(death)]

    found = correlate(list(map(boot, range(5))), ("crash",))
    assert named(found).name == "workload" or named(found).confounded_with == ["workload"]
    assert "`churn` workload" in found.sentence


def test_the_threshold_of_concurrency_is_given_as_closely_as_it_is_known(tmp_path):
    turns, rng = [], Random(0)
    for wave, lanes in enumerate([2, 17, 8, 17, 65, 4, 17, 8, 17, 17]):
        for _ in range(lanes):
            converse(turns, rng, "churn", 1 + 10 * wave, 1, added=100)
    found = spoiled(tmp_path, turns, lambda turn: turn.began == 41 and turn.id % 4 == 0)
    assert found.named == ["concurrency"]
    assert "65 or more requests at once, and not with 17 or fewer" in found.sentence


@pytest.mark.parametrize(
    ("factor", "is_hit"),
    [
        ("prompt length modulo 128", lambda turn: turn.prompt % 128 == 1),
        ("cached share", lambda turn: turn.cached > 0.95 * turn.prompt and turn.id % 3 == 0),
    ],
)
def test_a_trait_of_the_request(tmp_path, factor, is_hit):
    assert spoiled(tmp_path, traffic(Random(1), waves=60), is_hit).named == [factor]


def test_a_crash_after_a_cancel(tmp_path):
    def after_a_cancel(turns):
        return sorted(turn.ended for turn in turns if turn.cancelled)[0] + 0.01

    assert crashes(tmp_path, after_a_cancel).named == ["cancel"]


def test_a_factor_that_most_faults_lack_is_not_named(tmp_path):
    turns, rng = [], Random(0)
    for number in range(400):
        converse(turns, rng, "churn", 1 + 20 * number, 1, added=100)
        turns[-1].cancelled = number % 40 == 0
    for cancelled in [turn for turn in turns if turn.cancelled]:
        converse(turns, rng, "churn", cancelled.ended + 0.1, 1, added=100)
    after_a_cancel, others = turns[400:409], turns[5:400:10]
    turns.sort(key=lambda turn: turn.began)
    found = spoiled(tmp_path / "few", turns, [*after_a_cancel, *others[::3]].__contains__)
    cancel = next(factor for factor in found.factors if factor.name == "cancel")
    assert (cancel.faults, cancel.of, found.named) == (9, 23, []) and cancel.p_value < 0.001
    found = spoiled(tmp_path / "most", turns, [*after_a_cancel, *others[:2]].__contains__)
    assert "comes mostly with a cancel just before (9 of 10" in found.sentence


@pytest.mark.parametrize(
    ("position", "block", "near"),
    [(33, 16, None), (513, 16, 512), (1585, 528, 1584), (1060, 16, 1024), (1500, 16, None)],
)
def test_the_placement_and_the_correlation_agree_on_a_boundary(tmp_path, position, block, near):
    turns = growing(1)
    turns[0].prompt, turns[0].generated = position - 10, 100
    write(tmp_path, turns, turns[0].time_of(position) + 1e-4, block_size=block)
    summary = build(tmp_path)
    nearest, sentence = summary.faults[0].location.boundaries[0], summary.correlations[0].sentence
    if near:
        assert nearest.at == near and f"{near:,}" in sentence and "not near" not in sentence
    else:
        assert abs(nearest.offset) > 64 and ("not near" in sentence) == (position > 256)
    assert ("position" in summary.sentence) == (abs(nearest.offset) <= 8)


def test_boots_that_die_on_the_same_request_count_as_one(tmp_path):
    turns = growing(3000)
    death = turns[3].first + 0.1
    runs = [(write(tmp_path / name, turns, death), [Occurrence(death)]) for name in "abcde"]
    found = correlate(runs, ("crash",))
    assert not found.named and "Each of 5 boots met the crash at the same point" in found.sentence


@pytest.mark.long
def test_suspects_that_never_got_a_control_count_as_occurrences(tmp_path):
    class Crowded(Server):
        def tamper(self, call, reply):
            if call.company > 20 and call.number % 2:
                reply.text, reply.completion_tokens, reply.chunk_ms = "", 1, []
                reply.tokens, reply.logprobs, reply.top = [], [], []

    played = Simulation(Crowded())
    played.profile.batch_limit = 40
    played.run("churn", waves=40)
    recorder = Recorder(tmp_path, played.info, Redactor())
    for item in played.items:
        recorder.add(item)
    recorder.close()
    summary = build(tmp_path)
    empty = {item.id for item in played.items if isinstance(item, Ended) and not item.reply.text}
    controls = (getattr(item, "control", None) for item in played.items)
    assert empty - {control.of for control in controls if control}
    assert {occurrence.request for occurrence in summary.faults[0].occurrences} == empty
    assert summary.correlations[0].named == ["concurrency"]


@pytest.mark.long
def test_faults_dealt_at_random_seldom_name_a_factor(tmp_path):
    found = [at_random(tmp_path / str(seed), seed) for seed in range(60)]
    assert sum(each.faults > 0 for each in found) > 50
    assert sum(bool(each.named) for each in found) <= 2
