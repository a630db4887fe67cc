"""`repro shrink` from a soak to a script, on faults whose least trigger is known."""

import json
import os
import signal

import psutil
import pytest

from tests.support.experiments import refusal
from tests.support.mock_servers.trigger_server import KEY
from tests.support.running import all_gone, finish, recorded, repro, soak, until
from tests.support.shrinking import (
    bodies,
    command,
    faulty_run,
    launch,
    reproducer,
    serving,
    status_on,
)


def shrunk(folder, mode, *arguments):
    status, summary, output = command("shrink", folder, *launch(mode), "--boots", 2, *arguments)
    assert status == 1 and summary["shrink"]["faulted"] == 2, output
    assert (status_on(folder, mode), status_on(folder, "healthy")) == (1, 0)
    return summary["shrink"]


@pytest.mark.long
def test_a_memory_leak_gets_its_rate_and_a_script_that_reads_the_memory(tmp_path):
    given = ("--workload", "revisit", "--duration", "40s", "--fault", "resource_leak")
    _, summary, output = soak(tmp_path, *launch("leaky"), *given)
    assert summary["sentence"] == "The server leaked resources.", output
    assert "MiB a minute, and it is not levelling off" in output and "run out in" in output
    assert shrunk(tmp_path, "leaky")["requests"] == 1


@pytest.mark.long
def test_a_shrink_keeps_its_own_crash_and_does_not_slide_to_another(tmp_path):
    assert "too long" in faulty_run(tmp_path, "two bugs")
    status, summary, output = command("shrink", tmp_path, *launch("two bugs"), "--boots", 2)
    ((message,),) = (body["messages"] for body in bodies(tmp_path))
    assert status == 1 and 1000 < len(message["content"]) < 1100
    assert "ended in another fault" in output and "too short" in output
    assert summary["shrink"]["lines"] == len((tmp_path / "reproducer.py").read_text().splitlines())
    issue = (tmp_path / "issue.md").read_text()
    assert "AssertionError: the prompt is too long" in issue and "2 of 2 fresh boots" in issue
    assert "/home/login" not in issue and "trigger_server.py 8000 'two bugs'" in issue
    assert status_on(tmp_path, "two bugs", "--small") == 2


@pytest.mark.nightly
def test_a_fault_that_needs_only_tokens_becomes_a_loop(tmp_path):
    faulty_run(tmp_path, "tokens")
    found = shrunk(tmp_path, "tokens")
    assert found["requests"] == 1 and found["rounds"] >= 50


@pytest.mark.nightly
def test_turns_and_tools_are_cut_and_the_history_stays_valid(tmp_path):
    faulty_run(tmp_path, "tool result")
    assert shrunk(tmp_path, "tool result")["requests"] == 1
    (body,) = bodies(tmp_path)
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool"]
    assert "tools" not in body and body["max_tokens"] == 1


@pytest.mark.nightly
def test_a_hang_is_verified_with_the_whole_deadline(tmp_path):
    faulty_run(tmp_path, "hang", "--hang-after", "4s", "--workload", "churn")
    assert shrunk(tmp_path, "hang")["concurrency"] == 3
    assert "no token came for 4 s" in (tmp_path / "issue.md").read_text()


@pytest.mark.nightly
@pytest.mark.parametrize(
    "mode", ["cut", "garbled", "no done", "no finish", "late text", "abort", "overrun"]
)
def test_each_broken_stream_has_a_check(tmp_path, mode):
    faulty_run(tmp_path, mode, "--workload", "churn", "--fault", "protocol", "--fault", "error")
    assert shrunk(tmp_path, mode)["requests"] == 1


@pytest.mark.nightly
def test_a_running_server_gives_the_least_concurrency_and_never_its_key(tmp_path):
    with serving("crowd", "--key") as url:
        target = ("--url", url, "--api-key", KEY, "--extra-body", '{"api_key": "in-the-body"}')
        soak(tmp_path, *target, "--stress", "--workload", "churn")
        status, summary, output = command("shrink", tmp_path, *target, "--boots", 2)
        assert (status, summary["shrink"]["concurrency"]) == (1, 6), output
        assert "2 of 2 runs against a running server" in output
        assert reproducer(tmp_path, f"{url}/v1/", env={"REPRO_API_KEY": KEY})[0] == 1
        assert reproducer(tmp_path, url, env={})[0] == 2
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    assert KEY not in written and "in-the-body" not in written
    assert "Give it anew" in refusal("shrink", tmp_path, "--url", url)


@pytest.mark.nightly
def test_what_cannot_be_shrunk_is_refused_with_the_way_out(tmp_path):
    faulty_run(run := tmp_path / "run", "tool result")
    assert "--launch 'CMD {port}'" in refusal("shrink", run, "--url", "127.0.0.1:1")
    assert "nothing in a run folder is executed" in refusal("shrink", run)
    assert "has no fault `hang`" in refusal("shrink", run, "--fault", "hang", *launch("healthy"))
    assert "not a run folder" in refusal("shrink", tmp_path)
    assert not (run / "shrink.json").exists()


@pytest.mark.nightly
def test_an_interrupted_shrink_keeps_its_best_and_resumes_and_loses_no_edit(tmp_path):
    faulty_run(tmp_path, "tool result")
    with repro("shrink", tmp_path, *launch("tool result"), "--boots", 500) as process:
        until(lambda: recorded(tmp_path, "shrink.json", '"finished": true'), process)
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGINT)
        status, summary, _ = finish(process, tmp_path)
    assert (status, summary["shrink"]["verified"]) == (3, False) and all_gone(children)
    assert (tmp_path / "candidate.py").exists() and not (tmp_path / "reproducer.py").exists()
    (tmp_path / "issue.md").write_text("My own words.")
    tries = json.loads((tmp_path / "shrink.json").read_text())["tries"]
    shrunk(tmp_path, "tool result")
    assert json.loads((tmp_path / "shrink.json").read_text())["tries"] == tries + 2
    assert (tmp_path / "issue.1.md").read_text() == "My own words."
    assert not (tmp_path / "candidate.py").exists()

    script = (tmp_path / "reproducer.py").read_text()
    status, _, output = command("shrink", tmp_path, *launch("healthy"), "--max-time", "5s")
    assert status == 3 and "time was up before the crash came back" in output
    assert "From an earlier shrink" in output
    assert (tmp_path / "reproducer.py").read_text() == script


@pytest.mark.long
def test_every_fault_of_a_soak_that_kept_going_gets_a_reproducer(tmp_path):
    given = ("--keep-going", "--workload", "revisit", "--duration", "40s")
    _, summary, _ = soak(tmp_path, *launch("two bugs"), *given)
    assert len(summary["faults"]) == 2
    status, _, output = command("shrink", tmp_path, *launch("two bugs"), "--boots", 1, timeout=600)
    (other,) = (tmp_path / "findings").iterdir()
    issues = [(folder / "issue.md").read_text().partition("\n")[0] for folder in (tmp_path, other)]
    assert status == 1 and {"too long" in title for title in issues} == {True, False}, output
    assert (status_on(other, "two bugs"), status_on(other, "healthy")) == (1, 0)
