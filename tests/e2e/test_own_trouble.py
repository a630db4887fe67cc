"""The harness is killed, suspended, starved, out of disk, or under a clock that jumps."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import pytest

from benchmarks import kills
from repro.core.record import Record
from repro.reporting import build
from tests.support.running import finish, recorded, repro, started, until
from tests.support.unruly import launch, noted

pytestmark = pytest.mark.long

STEPPING_CLOCK = """
import datetime, time
began, real = time.monotonic(), time.time
time.time = lambda: real() + 86400 * (-1) ** int(10 * (time.monotonic() - began))
time.time_ns = lambda: int(time.time() * 1e9)
class Stepping(datetime.datetime):
    now = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
datetime.datetime = Stepping
from repro.cli import main
main()
"""


@pytest.mark.nightly
@pytest.mark.parametrize("seed", range(6))
def test_a_kill_at_any_moment_leaves_a_readable_folder_and_no_server(tmp_path, seed):
    left = kills.kill_once(tmp_path / "run", 3 * Random(seed).random() ** 2)
    assert (left.status, left.processes) == (3, 0)


def test_a_connection_that_was_dropped_while_the_harness_slept_is_not_a_fault(tmp_path):
    out, drop = tmp_path / "run", tmp_path / "drop"
    arguments = (*launch("impatient", drop), "--hang-after", "2s", "--tokens", "1500")
    with repro("soak", "--seed", 0, "--out", out, *arguments) as process:
        until(lambda: recorded(out, "server.log", "streaming"), process)
        process.send_signal(signal.SIGSTOP)
        drop.touch()
        time.sleep(4)
        process.send_signal(signal.SIGCONT)
        status, summary, _ = finish(process, out)
    assert status == 0 and "The harness itself stood still" in noted(summary)


@pytest.mark.nightly
def test_a_harness_that_is_starved_says_so_and_finds_no_slowdown(tmp_path):
    arguments = (*launch("impatient", tmp_path), "--ignore", "protocol", "--duration", "40s")
    with repro(
        "soak", "--seed", 0, "--out", tmp_path, "--workload", "churn", *arguments
    ) as process:
        until(lambda: recorded(tmp_path, "events.jsonl", '"cycle":3'), process)
        while process.poll() is None and not recorded(tmp_path, "events.jsonl", '"stopping"'):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.6)
            process.send_signal(signal.SIGCONT)
            time.sleep(0.02)
        status, summary, _ = finish(process, tmp_path)
    assert status == 0 and "The harness itself was the bottleneck" in noted(summary)
    assert not {"throughput", "ttft"} & {
        figure["metric"] for figure in summary["figures"] if figure["scope"] == "traffic"
    }


def test_a_file_that_can_grow_no_further_ends_the_run(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    arguments = (*launch("healthy"), "--duration", "5m", "--out", tmp_path)
    with repro("soak", *arguments, preexec_fn=limit) as process:
        status, summary, output = finish(process, tmp_path)
    assert status == 2 and "Traceback" not in output
    assert "File too large" in summary["sentence"] and "Make room" in output.splitlines()[-1]
    assert summary["verdict"] == "inconclusive" and summary["requests"] > 10


@pytest.mark.nightly
def test_a_full_disk_still_gets_its_report(tmp_path):
    disk, copy = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    script = (
        'mount -t tmpfs -o size=3m none "$0" || exit 77; "$@"; s=$?; cp -r "$0/run" copy; exit $s'
    )
    command = (sys.executable, "-m", "repro", "soak", *launch("healthy"), "--duration", "5m")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("no mount namespace can be made here")
    isolated = ("unshare", "-rm", "sh", "-c", script, disk, *command, "--out", disk / "run")
    with started(*isolated, cwd=tmp_path) as process:
        if process.wait(120) == 77:
            pytest.skip("no tmpfs can be mounted here")
        status, summary, output = finish(process, copy)
    assert status == 2 and "No space left on device" in output and "Traceback" not in output
    assert summary["verdict"] == build(copy).verdict == "inconclusive"


def test_a_clock_that_steps_reorders_nothing(tmp_path):
    arguments = ("soak", *launch("healthy"), "--tokens", "1500", "--duration", "10m", "--seed", "0")
    arguments += ("--ignore", "conformance", "--out", tmp_path)
    with started(sys.executable, "-c", STEPPING_CLOCK, *arguments) as process:
        status, summary, _ = finish(process, tmp_path)
    record = Record(tmp_path)
    for items in (record.requests(), record.events(), record.samples()):
        times = [item.t - record.info.origin for item in items]
        assert times == sorted(times) and times[0] >= 0 and times[-1] < 3600
    assert status == 0 and "stood still" not in noted(summary)


def test_more_streams_than_open_files_and_the_server_keeps_its_own_limit(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))

    hard, (trace, out) = (
        resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        (tmp_path / "t", tmp_path / "r"),
    )
    trace.write_text('{"input_length": 9, "output_length": 9}\n' * 100)
    server = f"ulimit -Sn; ulimit -Sn {hard}; {launch('healthy')[1]}"
    arguments = ("--launch", server, "--trace", trace, "--concurrency", 100, "--out", out)
    with repro("soak", *arguments, preexec_fn=limit) as process:
        status, summary, _ = finish(process, out)
    assert (status, summary["exposure"]["peak_concurrency"]) == (0, 100)
    assert "busy" not in summary["exposure"]["outcomes"]
    assert (out / "server.log").read_text().startswith("64\n")


@pytest.mark.parametrize("names", [["summary.json"], ["summary.json", "report.html"]])
def test_a_report_on_several_runs_overwrites_no_strangers_files(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('{"format": 1}')
    with repro(
        "report", Path(__file__).parent, Path(__file__).parents[1], "--out", tmp_path
    ) as process:
        assert "holds other things" in process.communicate()[0]
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [{"format": 1}] * len(
        names
    )
