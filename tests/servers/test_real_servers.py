"""Short soaks of real servers. The scripts beside this install them on first use."""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from repro.runner.host import free_port
from tests.support.experiments import experiment, tally
from tests.support.running import (
    all_gone,
    answering,
    finish,
    kinds,
    recorded,
    repro,
    soak,
    started,
    until,
)
from tests.support.shrinking import reproducer

pytestmark = pytest.mark.servers
HERE = Path(__file__).parent
LLAMA = ("--launch", f"{HERE / 'llama-server.sh'} {{port}}")
VLLM = ("--launch", f"VLLM_WORKER_MULTIPROC_METHOD=fork {HERE / 'vllm-server.sh'} {{port}}")
SGLANG, REAL_VLLM = (HERE / "engines" / f"{name}-server.sh" for name in ("sglang", "vllm-real"))
FIRST_USE = 1200


def read_back(folder):
    run = json.loads((folder / "run.json").read_text())
    return run["server"], run["flags"]


def signalled(folder, target, name, number):
    """Soak, and send one of the server's processes a signal once some replies have come."""
    with repro("soak", "--seed", 0, "--out", folder, "--duration", "10m", *target) as process:
        until(lambda: recorded(folder, "requests.jsonl", '"id":14,'), process, FIRST_USE)
        tree = psutil.Process(process.pid).children(recursive=True)
        (victim,) = (child for child in tree if child.name().startswith(name))
        os.kill(victim.pid, number)
        status, summary, _ = finish(process, folder, 600)
    assert status == 1 and all_gone(tree)
    return summary, [entry["text"] for entry in summary["faults"][0]["evidence"]]


def test_llama_cpp_is_clean(tmp_path):
    status, summary, _ = soak(tmp_path, *LLAMA, "--tokens", 900, timeout=FIRST_USE)
    server, flags = read_back(tmp_path)
    assert (status, summary["verdict"]) == (0, "clean")
    assert (server["dialect"], flags["max_context"]) == ("llamacpp", 2048)


@pytest.mark.nightly
@pytest.mark.parametrize(("number", "kind"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
def test_llama_cpp_killed_or_stopped(tmp_path, number, kind):
    summary, _ = signalled(tmp_path, LLAMA, "llama-server", number)
    assert kinds(summary) == [kind]


def test_llama_cpp_9222_crashes_on_a_hybrid_model(tmp_path):
    target = ("--launch", f"LLAMA_MODEL=hybrid {LLAMA[1]}")
    _, summary, _ = soak(tmp_path, *target, "--duration", "2m", timeout=FIRST_USE)
    assert kinds(summary) == ["crash"]
    assert "failed to remove sequence" in summary["faults"][0]["signature"]


@pytest.mark.nightly
def test_vllm_is_clean_and_its_flags_are_read_back(tmp_path):
    asked = ("--no-async-scheduling", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    status, summary, _ = soak(tmp_path, *VLLM, "--tokens", "8k", "--", *asked, timeout=FIRST_USE)
    server, flags = read_back(tmp_path)
    assert (status, summary["verdict"]) == (0, "clean")
    assert (server["dialect"], server["version"]) == ("vllm", "0.35.0")
    expected = {"async_scheduling": False, "prefix_caching": True, "block_size": 64}
    assert flags.items() >= expected.items()
    profile = json.loads((tmp_path / "run.json").read_text())["profile"]
    learned = {"hits_from": "metrics", "cache_block": 64, "cold_switch": "cache_salt"}
    assert profile.items() >= (learned | {"continues": "ids"}).items()


@pytest.mark.parametrize(("script", "dialect"), [(SGLANG, "sglang"), (REAL_VLLM, "vllm")])
def test_a_real_model_is_clean(tmp_path, script, dialect):
    target = ("--launch", f"MODEL=tiny {script} {{port}}")
    status, summary, _ = soak(tmp_path, *target, "--tokens", "2k", timeout=FIRST_USE)
    passed = {check["name"] for check in summary["checks"] if check["verdict"] == "pass"}
    assert (status, read_back(tmp_path)[0]["dialect"]) == (0, dialect)
    assert {"divergence/decode", "divergence/repeat"} <= passed


def test_sglang_reads_the_wrong_slots_of_a_sliding_window(tmp_path):
    target = ("--launch", f"MODEL=window {SGLANG} {{port}} --page-size 16")
    status, summary, _ = soak(tmp_path, *target, "--duration", "3m", timeout=FIRST_USE)
    assert (status, kinds(summary)) == (1, ["divergence"])


@pytest.mark.nightly
def test_vllm_crashes_although_it_exits_0(tmp_path):
    summary, evidence = signalled(tmp_path, VLLM, "VLLM::EngineCor", signal.SIGKILL)
    assert kinds(summary) == ["crash"]
    assert "The server exited with status 0." in evidence


@pytest.mark.nightly
def test_vllm_hangs_behind_a_green_health_check(tmp_path):
    summary, evidence = signalled(tmp_path, VLLM, "VLLM::EngineCor", signal.SIGSTOP)
    assert kinds(summary) == ["hang"]
    assert "/health answers 200." in evidence


@pytest.mark.nightly
def test_vllms_async_scheduling_is_spelled_for_both_arms_and_read_back(tmp_path):
    given = ("--flag", "async-scheduling", "--boots", 1, "--tokens", 600, "--workload", "revisit")
    given += ("--env", "VLLM_SERVER_DEV_MODE=1")
    _, summary, _ = experiment("ab", tmp_path, *VLLM, *given, timeout=FIRST_USE)
    assert [arm["given"] for arm in summary["arms"]] == [
        "--async-scheduling",
        "--no-async-scheduling",
    ]
    assert list(summary["settings"]["async_scheduling"].values()) == [[True], [False]]
    assert not summary["cautions"] and not summary["faults"]


@pytest.mark.nightly
def test_llama_cpps_crash_goes_with_its_prefix_cache(tmp_path):
    target = ("--launch", f"LLAMA_MODEL=hybrid {LLAMA[1]}", "--flag", "prefix-caching")
    given = ("--boots", 4, "--tokens", 600, "--workload", "revisit")
    status, summary, _ = experiment("ab", tmp_path, *target, *given, timeout=FIRST_USE)
    assert (status, tally(summary)) == (1, {"prefix-caching": (4, 4), "no-prefix-caching": (0, 4)})
    assert "The crash depends on the prefix cache" in summary["sentence"]


@pytest.mark.nightly
def test_explain_hands_over_a_script_that_kills_9222_and_passes_on_8646(tmp_path):
    target = ("--launch", f"LLAMA_MODEL=hybrid {LLAMA[1]}")
    status, summary, _ = experiment("explain", tmp_path, *target, timeout=FIRST_USE)
    assert (status, summary["shrink"]["faulted"]) == (1, 5) and summary["shrink"]["requests"] <= 3
    assert "does not occur with `--no-cache-prompt`" in summary["workaround"]
    issue = (tmp_path / "issue.md").read_text()
    (fatal,) = re.findall(r"^# .*`(common.cpp:\d+: failed to remove sequence .*)`", issue)
    assert fatal in issue.partition("log, under the script")[2] and "New LWP" not in issue
    for build, expected in (("9222", 1), ("8646", 0)):
        variables = os.environ | {"LLAMA_MODEL": "hybrid", "LLAMA_BUILD": build}
        with started(HERE / "llama-server.sh", port := free_port(), env=variables) as server:
            assert reproducer(tmp_path, answering(port, server, FIRST_USE))[0] == expected
