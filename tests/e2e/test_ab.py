"""`repro ab`, `report` over several runs and `soak --baseline`, from the command line."""

import json
import re
import signal

import psutil
import pytest

from tests.support.experiments import (
    LAUNCH,
    SERVER,
    boots_done,
    experiment,
    journal,
    refusal,
    tally,
)
from tests.support.running import all_gone, finish, repro, soak, until
from tests.support.shrinking import launch


@pytest.mark.nightly
def test_an_experiment_is_interrupted_resumed_and_extended(tmp_path):
    out = tmp_path / "out"
    # Both arms have a second bug, and the third boot of the cured arm does not come up.
    arms = ("--a", "CHANCE=1", "--b", f"--tosses {tmp_path / 'boots'} --unready 3")
    given = (*LAUNCH, *arms, "--", "--error-at", 30)
    with repro("ab", "--seed", 0, "--out", out, "--boots", 2, *given) as process:
        until(lambda: boots_done(out) >= 3, process)
        tree = until(lambda: psutil.Process(process.pid).children(recursive=True), process)
        process.send_signal(signal.SIGINT)
        status, summary, _ = finish(process, out)
    assert status == 3 and "it stopped after" in summary["sentence"] and all_gone(tree)
    kept = journal(out)["boots"]
    assert "differs from this one in: tokens" in refusal("ab", "--out", out, "--tokens", 9, *given)

    status, summary, output = experiment("ab", out, "--boots", 2, "--max-boots", 5, *given)
    assert "Undecided so far. Extending to 5 boots" in output
    assert journal(out)["boots"][: len(kept)] == kept
    assert (status, summary["arms_differ"], tally(summary)) == (1, True, {"a": (5, 5), "b": (0, 5)})
    assert (round(summary["p_value"], 4), summary["alpha"]) == (0.0079, 0.008)
    assert [(f["kind"], f["target"]) for f in summary["faults"]] == [
        ("crash", True),
        ("error", False),
    ]
    assert "1 boot of b never became ready" in summary["cautions"][0]
    seeds = [[r["seed"] for r in a["runs"] if r["outcome"] != "unready"] for a in summary["arms"]]
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 5

    links = re.findall(r'href="\./(boots/[^"]+)"', (out / "report.html").read_text())
    assert len(links) == len(journal(out)["boots"]) and all((out / link).exists() for link in links)
    moved = out.rename(tmp_path / "moved")
    with repro("report", moved) as process:
        assert finish(process, moved)[:2] == (1, summary)


@pytest.mark.nightly
def test_without_boots_it_goes_on_until_it_is_decided(tmp_path):
    flaky = f"--chance 1 --tosses {tmp_path / 'tosses'} --spared 2"
    given = (*LAUNCH, "--a", flaky, "--tokens", 1200, "--workload", "revisit")
    status, summary, _ = experiment("ab", tmp_path / "out", *given, "--boots", 5)
    assert (status, tally(summary)) == (3, {"a": (4, 5), "b": (0, 5)})
    status, summary, _ = experiment("ab", tmp_path / "out", *given)
    assert (status, summary["arms_differ"], tally(summary)) == (1, True, {"a": (7, 8), "b": (0, 8)})
    assert summary["alpha"] == 0.008
    assert experiment("ab", tmp_path / "out", *given)[1] == summary


@pytest.mark.nightly
def test_no_healthy_boot_runs_long_for_an_early_crash(tmp_path):
    early = "--chance 1 --lifetime 150"
    _, summary, _ = experiment("ab", tmp_path / "ab", *LAUNCH, "--b", early, "--boots", 2)
    assert tally(summary) == {"a": (0, 2), "b": (2, 2)}
    versions = ("--launch", f"{SERVER} --lifetime 150 --chance {{version}}", "--versions", "0,1")
    assert experiment("bisect", tmp_path / "bisect", *versions)[1]["first_bad"] == ["1"]
    healthy = [*tmp_path.glob("ab/boots/*a*/run.json"), *tmp_path.glob("bisect/boots/*-0/run.json")]
    budgets = [json.loads(run.read_text())["options"]["stop_at"] for run in healthy]
    assert len(budgets) >= 5 and max(budgets) <= 1500


@pytest.mark.long
def test_too_little_time_gives_no_verdict_and_spends_no_error(tmp_path):
    given = (*LAUNCH, "--b", "X=1", "--tokens", 600, "--workload", "revisit", "--max-time", "1s")
    status, summary, _ = experiment("ab", tmp_path, *given)
    assert status == 3 and "stopped after 2 of 10 boots" in summary["sentence"]
    assert journal(tmp_path)["looks"] == 0


@pytest.mark.nightly
def test_an_arm_that_never_starts_is_an_error_with_its_last_words(tmp_path):
    arms = ("--a", SERVER, "--b", f"{SERVER} --no-such-flag", "--tokens", 600)
    output = refusal("ab", "--out", tmp_path, *arms)
    assert "The arm b never became ready" in output and "--no-such-flag" in output


@pytest.mark.nightly
def test_figures_are_tabulated_by_level_and_text_stays_text(tmp_path):
    arms = ("--arm", "fast=X='<script>\x1b[31m'", "--arm", "slow=--pause 0.05")
    status, summary, output = experiment(
        "ab", tmp_path, *LAUNCH, *arms, "--boots", 2, "--concurrency", "2,4"
    )
    assert (status, summary["arms_differ"], summary["faults"]) == (1, True, [])
    slower = {m["scope"] for m in summary["metrics"] if m["name"] == "ttft" and m["worse"]}
    assert {"2", "4"} <= slower and "| at concurrency 4 " in output
    assert "\x1b" not in output and "<script>" not in (tmp_path / "report.html").read_text()


@pytest.mark.nightly
def test_runs_made_by_hand_are_compared_and_serve_as_a_baseline(tmp_path):
    def run(name, *more):
        return soak(tmp_path / name, *LAUNCH, "--tokens", 1500, *more)

    healthy = [tmp_path / "one", tmp_path / "two"]
    assert [run(folder.name)[0] for folder in healthy] == [0, 0]
    status, summary, _ = run("slow", "--baseline", *healthy, "--", "--pause", 0.05)
    assert status == 1 and "worse than its baseline" in summary["sentence"]
    status, summary, _ = run("mended", "--baseline", tmp_path / "slow")
    assert status == 0 and any(d.startswith("Better") for d in summary["baseline"]["details"])

    assert run("crashed", "--env", "CHANCE=1")[0] == 1
    with repro("report", *healthy, tmp_path / "crashed", "--out", tmp_path / "all") as process:
        status, summary, _ = finish(process, tmp_path / "all")
    assert status == 3 and "proves little" in summary["sentence"]
    assert sorted(tally(summary).values()) == [(0, 2), (1, 1)]
    assert json.loads((tmp_path / "crashed" / "summary.json").read_text())["correlations"]


@pytest.mark.long
def test_a_ticket_is_the_traffic_of_each_boot_and_needs_no_pilot(tmp_path):
    body = json.dumps({"messages": [{"role": "user", "content": "Send this twice."}]})
    (ticket := tmp_path / "ticket.txt").write_text(
        f"It dies on:\n\ncurl host/v1/chat/completions -d '{body}'\n"
    )
    given = (*launch("repeat"), "--b", "--enable-reuse", "--ticket", ticket, "--boots", 1)
    _, summary, output = experiment("ab", tmp_path / "out", *given)
    assert tally(summary) == {"a": (0, 1), "b": (1, 1)} and "Pilot" not in output
    crashed = json.loads((tmp_path / "out/boots/b-1/summary.json").read_text())
    assert crashed["sentence"].startswith("It reproduced when it was repeated")
