"""Which flags a hunt boots next."""

from itertools import combinations
from random import Random

import pytest

from repro.core.options import Options, SetupError
from repro.hunt.configurations import Configurations, dropped_arms, pairs_covered
from repro.hunt.journal import Boot
from tests.unit.hunt.findings import finding, journal_with

UNKNOWN = Options(launch="./server {port}")
DRAFTS = """--speculative-config '{"method": "eagle"}'"""
VLLM = Options(launch=f"vllm serve m --port {{port}} {DRAFTS} --block-size 32")


def booted(journal, options, vary, count, starts=lambda arms: True, gain=lambda arms: 0):
    configurations = Configurations(options, vary, journal)
    for number in range(count):
        arms = configurations.choose(Random(number), [])
        first = arms not in [boot.arms for boot in journal.boots]
        worth = gain(arms) + 50 * first
        journal.boots.append(
            Boot(arms=arms, ended=0, seconds=60, cases=500, ready=starts(arms), gain=worth)
        )
    return [boot.arms for boot in journal.boots]


def test_the_users_command_comes_first_and_every_pair_of_arms_follows():
    vary, journal = ["--a", "--b", "--c", "D=1", "--e 5"], journal_with()
    boots = booted(journal, UNKNOWN, vary, 14)
    assert boots[0] == [] and boots.count([]) >= 2
    assert pairs_covered(journal) == {*combinations(sorted(vary), 2)}


def test_an_arm_that_does_not_start_is_dropped_and_takes_no_other_with_it():
    journal = journal_with()
    boots = booted(journal, UNKNOWN, ["--a", "--b", "--c", "--bad"], 20, lambda a: "--bad" not in a)
    assert list(dropped_arms(journal)) == ["--bad"] and sum("--bad" in a for a in boots) <= 2
    assert len(pairs_covered(journal)) == 3


def test_after_two_failures_in_a_row_the_users_command_is_tried_again():
    journal = journal_with()
    booted(journal, UNKNOWN, ["--a", "--b", "--c"], 2, gain=lambda arms: 300 * bool(arms))
    assert booted(journal, UNKNOWN, ["--a", "--b", "--c"], 3, lambda _: False)[-1] == []


def test_a_configuration_that_still_yields_gets_most_boots():
    boots = booted(journal_with(), UNKNOWN, ["--a", "--b"], 30, gain=lambda a: 300 * (a == ["--b"]))
    assert boots.count(["--b"]) > 15


def test_a_crash_that_no_request_avoids_moves_the_hunt_to_flags_that_cure_it():
    crash = finding("crash:illegal_memory", cured_by=["no drafts"])
    boots = booted(journal_with(crash), VLLM, [], 12)
    assert sum("no drafts" in arms for arms in boots) >= 8
    assert boots[1] == ["no drafts"] and boots.count(boots[1]) >= 2


def test_arms_change_the_command_and_leave_out_what_it_has():
    configurations = Configurations(VLLM, ["X=1 --y"], journal_with())
    assert "--block-size 32" not in configurations.arms()
    options = configurations.options(["no drafts", "--block-size 128", "X=1 --y"])
    assert "eagle" not in options.launch and options.env == ("X=1",)
    assert options.flags == ("--block-size", "128", "--y")


def test_flags_that_only_a_folder_names_are_never_used():
    with pytest.raises(SetupError, match="Give it with --vary"):
        Configurations(VLLM, [], journal_with()).options(["LD_PRELOAD=/tmp/evil.so"])


def test_the_documented_price_of_an_arm_is_ignored_with_that_arm_alone():
    given = Options(launch="llama-server -m m.gguf --port {port}", ignore=("slowdown",))
    configurations = Configurations(given, [], journal_with())
    assert configurations.options(["-np 4 -kvu"]).ignore == ("slowdown", "error:Context size")
    assert configurations.options(["-np 3"]).ignore == ("slowdown",)
