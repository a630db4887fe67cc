"""`--baseline` with one earlier run: what counts as slower, and what is blamed for it."""

from random import Random

import pytest
from msgspec.structs import replace

from repro.analysis.privacy import Redactor
from repro.core.events import Ready, Sample, Stopping
from repro.core.options import Options
from repro.core.record import SUMMARY, Ended, Record, RunInfo, Started, write_json
from repro.core.reply import Outcome, Reply
from repro.core.request import CANARY, Request
from repro.experiments.verdicts import baseline
from repro.reporting import judge
from repro.runner.recorder import Recorder

LAUNCH = "llama-server -m m.gguf --port {port} -ub 512"
HARDWARE = {"host": "one", "cores": 4, "gpus": "H100"}


def run(folder, slower=1, starved=0, alone=None, version="b1", hardware=HARDWARE, **options):
    """Four canaries and a benchmark. `starved` is the seconds a second that it waits for a core."""
    info = RunInfo(version="0", command="soak", started_at="", origin=0, hardware=hardware)
    info = replace(
        info, server={"version": version}, options=Options(**{"launch": LAUNCH} | options)
    )
    recorder, now = Recorder(folder, info, Redactor()), 1
    recorder.add(Ready("ready", t=0))
    for n in range(1, 41):
        messages = [{"role": "user", "content": f"Topic {n}"}]
        scope = {"tag": CANARY} if n <= 4 else {"level": 1}
        request = Request(messages=messages, max_tokens=25, **scope)
        place = {"boot": 1, "workload": "measure", "conversation": n, "parent": None, "kept": 0}
        recorder.add(Started(id=n, t=now, same_tools=False, request=request, **place))
        chunks = [round(((n <= 4 and alone) or slower) * ms) for ms in range(100, 600, 20)]
        reply = Reply(outcome=Outcome.COMPLETED, status=200, text=f"Reply {n}", done_marker=True)
        reply = replace(reply, finish_reason="stop", completion_tokens=25, chunk_ms=chunks)
        recorder.add(Ended(id=n, t=(now := now + chunks[-1] / 1000), reply=reply))
        load = {"host_others": 0.7 * bool(starved), "host_busy": 0.25 + 0.7 * bool(starved)}
        usage = {"cpu_percent": 100 * (1 - starved), "memory_mib": 100, "stopped": 0, "count": 1}
        recorder.add(Sample("process", {"starved": starved} | load | usage, t=now))
    recorder.add(Stopping("", t=now + 1))
    recorder.close()
    write_json(folder / SUMMARY, judge(Record(folder)))
    return folder


def against_one(folder, before=(), **changed):
    earlier = baseline.collect([run(folder / "earlier", **dict(before))])
    baseline.keep(earlier, run(folder / "latest", **changed))
    summary = judge(Record(folder / "latest"))
    return summary.verdict, "\n".join(summary.baseline.details)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"launch": LAUNCH.replace("512", "8")}, "launch command, from `-ub 512` to `-ub 8`"),
        ({"flags": ["-t", "1"]}, "the flags, adding `-t 1`"),
        ({"env": ["OMP_NUM_THREADS=1"]}, "the variables, adding `OMP_NUM_THREADS=1`"),
        ({"hardware": HARDWARE | {"gpus": "T4"}}, "the GPUs, from H100 to T4"),
        ({"extra_body": {"n_probs": 50}}, "`--extra-body`, adding"),
    ],
)
def test_all_that_differs_is_named_and_one_thing_is_blamed_only_if_alone(tmp_path, changed, words):
    verdict, details = against_one(tmp_path / "both", slower=4, version="b2", **changed)
    assert verdict == "fault" and words in details and "version, from b1 to b2" in details
    assert "Any of these changes" in details and "likely cause" not in details
    _, details = against_one(tmp_path / "alone", slower=4, **changed)
    assert words in details and "likely cause" in details


def test_the_version_is_not_blamed_where_the_command_is_unknown(tmp_path):
    attached = {"launch": None, "url": "http://localhost:8000"}
    verdict, details = against_one(tmp_path, attached, slower=4, version="b2", **attached)
    assert verdict == "fault" and "likely cause" not in details and "already running" in details


@pytest.mark.parametrize(
    ("slower", "starved", "verdict"),
    [
        (1.3, 0, "clean"),
        (2, 0, "fault"),
        (3.3, 0.7, "clean"),
        (8, 0.2, "fault"),
        (30, 0.5, "inconclusive"),
    ],
)
def test_a_slowdown_is_held_against_noise_and_a_busy_machine(tmp_path, slower, starved, verdict):
    assert against_one(tmp_path, slower=slower, starved=starved)[0] == verdict


def test_a_busy_machine_does_not_excuse_a_slowdown_that_spares_lone_replies(tmp_path):
    assert against_one(tmp_path, slower=30, starved=0.5, alone=2)[0] == "fault"


def test_runs_that_vary_by_a_tenth_seldom_alarm(tmp_path):
    rng = Random(0)
    pairs = [[rng.lognormvariate(0, 0.1) for _ in "ab"] for _ in range(12)]
    verdicts = [
        against_one(tmp_path / str(n), {"slower": first}, slower=second)[0]
        for n, (first, second) in enumerate(pairs)
    ]
    assert set(verdicts) == {"clean"}


def test_a_loss_too_small_to_prove_is_printed_with_the_smallest_that_would_be(tmp_path):
    verdict, details = against_one(tmp_path / "small", slower=492 / 379)
    assert verdict == "clean" and "throughput" in details.lower()
    speeds = [
        m
        for m in judge(Record(tmp_path / "small/latest")).baseline.metrics
        if m.name == "throughput"
    ]
    least = min(metric.detectable for metric in speeds)
    assert 1 - 379 / 492 < least < 1
    assert against_one(tmp_path / "under", slower=0.95 / (1 - least))[0] == "clean"
    assert against_one(tmp_path / "over", slower=1.05 / (1 - least))[0] == "fault"
