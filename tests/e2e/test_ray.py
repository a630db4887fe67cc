"""Boots on Ray, in a network namespace from which nothing can reach another machine."""

import subprocess
import sys
from pathlib import Path

import pytest

from repro.hunt.seeds import seeds
from tests.support.experiments import LAUNCH, tally
from tests.support.running import finish, started
from tests.support.shrinking import launch

ISOLATED = (
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
)


@pytest.fixture
def isolated():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray is only run in a network namespace, which needs `unshare` and `ip`")
    return lambda *words: started(*ISOLATED, sys.executable, *words, cwd=Path(__file__).parents[2])


@pytest.mark.nightly
def test_a_cluster_that_loses_a_node_finishes_the_experiment(isolated, tmp_path):
    given = ("ab", *LAUNCH, "--a", "CHANCE=1", "--tokens", 1500, "--boots", 4, "--seed", 0)
    with isolated("-m", "tests.e2e.losing_a_node", tmp_path, *given) as process:
        status, summary, output = finish(process, tmp_path, 400)
    assert "It does not count, and is run again" in output
    assert (status, tally(summary)) == (1, {"a": (4, 4), "b": (0, 4)})
    assert [fault["signature"] for fault in summary["faults"]] == ["crash:illegal_memory"]
    firsts = [[run["node"] for run in arm["runs"][:2]] for arm in summary["arms"]]
    assert firsts[0][0] != firsts[0][1] or firsts[1][0] != firsts[1][1]
    runs = [tmp_path / run["folder"] for arm in summary["arms"] for run in arm["runs"]]
    assert all((run / "report.html").exists() and (run / "server.log").exists() for run in runs)


@pytest.mark.nightly
def test_a_hunt_on_two_nodes_has_one_corpus_and_outlives_the_loss_of_one(isolated, tmp_path):
    given = ("hunt", *launch("hunted"), "--ignore", "conformance", "--duration", "200s")
    with isolated("-m", "tests.e2e.losing_a_node", tmp_path, *given, "--seed", 0) as process:
        status, summary, output = finish(process, tmp_path, 400)
    assert "A worker was lost" in output and "Boot 2 explores" in output.partition("Boot 1 ran")[0]
    assert "Boot" in output.partition("A worker was lost")[2]
    signatures = [fault["signature"] for fault in summary["faults"]]
    assert status == 1 and sum("the bias has no table" in each for each in signatures) == 1
    assert summary["corpus"] > len(list(seeds()))
