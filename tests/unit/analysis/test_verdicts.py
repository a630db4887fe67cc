"""Verdicts from records written by hand, so that minutes can pass in no time."""

import json

import msgspec
import pytest

from repro.analysis.check_runner import CheckRunner
from repro.analysis.checks.base import Check
from repro.analysis.checks.registry import CHECKS
from repro.analysis.checks.replies import Errors, ProtocolRules
from repro.analysis.faults.location import boundaries
from repro.analysis.privacy import Redactor
from repro.analysis.report import build
from repro.analysis.signatures import generalise
from repro.analysis.summary import summarise
from repro.core.events import EventLine, Sample, parse_event
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.record import Ended, Record, RecordError, RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import Request
from repro.runner.recorder import Recorder

DONE = {"outcome": Outcome.COMPLETED, "status": 200, "finish_reason": "stop", "done_marker": True}
UNENDED = {"finish_reason": None, "done_marker": False}


def info(command="soak", **fields):
    return RunInfo(version="0", command=command, started_at="", origin=0, **fields)


def exchange(number, start, end, **reply):
    request = Request(max_tokens=100, prompt_estimate=900)
    links = {"workload": "agent", "conversation": 1, "parent": None, "kept": 0, "same_tools": False}
    return [
        Started(id=number, t=start, boot=1, request=request, **links),
        Ended(id=number, t=end, reply=Reply(**reply)),
    ]


def event(t, kind, source="harness", text="", **data):
    return parse_event(EventLine(source, kind, text or kind, data, t))


def xid(t, source, code=31, owner="ours"):
    return event(t, "xid", source, xid=code, pci="0000:3b:00", owner=owner, meaning=f"Xid {code}")


KILLED = event(5, "fatal", "log", "Killed", cause="signal", rank=1, deadly=True)


def summary_of(folder):
    return summarise(Record(folder))


@pytest.fixture
def judged(tmp_path):
    def judge(*items, run=None, dialect="vllm", judge_with=summary_of):
        profile = Profile(dialect=dialect, prefill_rate=1000, decode_rate=80, streams=True)
        start = [event(0, "ready"), event(0, "profile", **msgspec.to_builtins(profile))]
        for n in range(10):
            start += exchange(n, n / 10, n / 10 + 0.05, completion_tokens=60, chunk_ms=[10], **DONE)
        recorder = Recorder(tmp_path, run or info(), Redactor())
        for item in sorted([*start, *items, event(9000, "stopping")], key=lambda item: item.t):
            recorder.add(item)
        recorder.close()
        return judge_with(tmp_path)

    return judge


def signatures(summary):
    return [fault.signature for fault in summary.faults]


def test_an_xid_a_traceback_an_exit_and_forty_streams_are_one_crash(judged):
    cut = {"outcome": Outcome.BROKEN, "status": 200, "chunk_ms": [100, 200], "prompt_tokens": 4090}
    summary = judged(
        xid(20.0, "kernel"),
        xid(20.02, "nvml", owner="unclear"),
        xid(20.03, "kernel", 43),
        event(20.1, "fatal", "log", cause="illegal_memory", rank=4),
        *(item for n in range(40) for item in exchange(100 + n, 19, 21, **cut)),
        event(33, "exit", "process", how="exit status 0"),
        run=info(flags={"block_size": 528, "max_context": 32768}),
    )
    (fault,) = summary.faults
    assert fault.signature == "crash:illegal_memory"
    assert [(entry.source, entry.count) for entry in fault.evidence] == [
        ("kernel", 1), ("nvml", 1), ("kernel", 1), ("log", 1), ("client", 40), ("process", 1),
    ]  # fmt: skip
    assert "Blamed on the server" in fault.evidence[1].meaning
    assert (
        summary.sentence
        == "The server crashed after 680 generated tokens, at context position 4,092."
    )
    assert msgspec.structs.astuple(fault.location.boundaries[0]) == ("power of two", 4096, -4)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([xid(5, "kernel", 13)], ["gpu:xid 13/31"]),
        ([xid(5, "nvml", 48)], ["gpu:xid 48"]),
        ([xid(5, "kernel", 43), xid(5.1, "kernel", 79)], ["gpu:xid 79"]),
        ([xid(5, "kernel", 43)], ["gpu:xid 43"]),
        ([xid(5, "kernel", 45)], []),
        ([xid(5, "nvml"), xid(5.2, "kernel", owner="other")], []),
        ([xid(5, "kernel", owner="unclear")], []),
        ([xid(9001, "kernel"), event(9002, "exit")], []),
        ([xid(5, "kernel"), event(6, "exit", how="SIGABRT")], ["crash:xid 13/31"]),
        ([xid(5, "kernel"), event(600, "down")], ["crash:port closed", "gpu:xid 13/31"]),
        ([KILLED, event(6, "exit", how="SIGKILL")], ["crash:SIGKILL"]),
        ([KILLED, event(6, "oom_kill", owner="ours")], ["crash:oom_kill"]),
        ([KILLED, event(6, "exit", how="exit status 0")], ["crash:signal:Killed"]),
        ([event(5, "down"), event(20, "up"), event(21, "restart")], ["crash:port closed"]),
        ([event(5, "fatal", cause="out_of_memory", rank=4)], []),
        (
            [event(5, "fatal", cause="out_of_memory", rank=4), event(6, "exit")],
            ["crash:out_of_memory"],
        ),
    ],
)
def test_what_events_amount_to(judged, items, expected):
    assert signatures(judged(*items)) == expected


def test_a_dead_runner_that_only_the_client_hears_of_is_a_crash(judged):
    said = "model runner has unexpectedly stopped, check the logs"
    summary = judged(*exchange(50, 5, 6, outcome=Outcome.ERROR, status=500, error=said))
    assert signatures(summary) == ["crash:engine died"]


def silence(seconds, **load):
    values = {"generated": 600, "in_flight": 4, **load}
    return [Sample("traffic", values | {"silence": n}, t=10 + n) for n in range(seconds + 1)]


def counters(seconds, moving):
    return [
        Sample("metrics", {"running": 2, "generated_tokens": n * moving}, t=10 + n)
        for n in range(seconds)
    ]


@pytest.mark.parametrize(
    ("items", "hung"),
    [
        (silence(29), False),
        (silence(31), True),
        (silence(600, prefill_longest=100_000, prefill_total=100_000), False),
        (silence(60, prefill_longest=2000, prefill_total=8000), True),
        (silence(50, held_tokens=1000), False),
        (silence(200) + counters(200, moving=1), False),
        (silence(301) + counters(301, moving=1), True),
        (silence(31) + counters(31, moving=0), True),
        ([*silence(50), Sample("process", {"cpu_percent": 100}, t=11)], False),
        ([*silence(11, prefill_total=50_000), Sample("process", {"stopped": 1}, t=11)], True),
    ],
)
def test_a_silence_is_a_hang_only_once_nothing_explains_it(judged, items, hung):
    assert signatures(judged(*items, dialect="llamacpp")) == ["hang:no tokens"] * hung


LOG_IS_READ = event(5, "monitor", "harness", name="engine log", working=True)


def process(seconds, cpu, mib_a_second=0):
    values = ({"cpu_percent": cpu, "memory_mib": 900 + n * mib_a_second} for n in range(seconds))
    return [Sample("process", each, t=10.5 + n) for n, each in enumerate(values)]


@pytest.mark.parametrize(
    ("dialect", "beside", "allowed"),
    [
        ("vllm", [], 300),  # As in a container, where a compile cannot be ruled out.
        ("openai", [], 300),
        ("sglang", process(400, 100, mib_a_second=2), 300),
        ("vllm", [*process(400, 100), LOG_IS_READ], 60),  # A livelock spins and allocates nothing.
        ("vllm", [*process(400, 0), LOG_IS_READ], 60),
        ("vllm", process(400, 0), 300),  # It would have announced a compile in its log.
        ("openai", process(400, 0), 60),
        ("llamacpp", process(400, 0), 30),
        ("vllm", [*process(400, 0), event(10, "compiling", "log")], 300),
        ("sglang", [*process(400, 0), event(10, "compiling", "log", seconds=380)], 380),
    ],
)
def test_a_compile_that_is_seen_or_not_ruled_out_is_waited_for(judged, dialect, beside, allowed):
    (fault,) = judged(*silence(399), *beside, dialect=dialect).faults
    assert (fault.kind, fault.found_seconds - fault.seconds) == ("hang", allowed + 1)


@pytest.mark.parametrize(("first_token_ms", "hung"), [(20_000, True), (200_000, False)])
def test_long_prefills_that_were_quick_shorten_the_deadline(judged, first_token_ms, hung):
    counts = {"prompt_tokens": 120_000, "cached_tokens": 100_000, "chunk_ms": [first_token_ms]}
    items = [*exchange(50, 5, 6, **DONE, **counts), *silence(500, prefill_longest=130_000)]
    assert signatures(judged(*items, dialect="llamacpp")) == ["hang:no tokens"] * hung


def test_a_run_cut_off_in_a_silence_is_not_clean(judged):
    assert judged(*silence(20)).verdict == "inconclusive"


@pytest.mark.parametrize(("answered", "verdict"), [(1, "fault"), (0, "inconclusive")])
def test_watch_does_not_call_a_frozen_or_absent_server_clean(judged, answered, verdict):
    polls = [Sample("endpoint", {"answered": answered * (t < 20)}, t=t) for t in range(5, 400, 7)]
    assert judged(*polls, run=info("watch", options=Options(url="http://a"))).verdict == verdict


@pytest.mark.parametrize(("served", "kinds"), [(False, ["crash"]), (True, ["crash", "error"])])
def test_a_slow_death_belongs_to_the_error_that_began_it(judged, served, kinds):
    failed = exchange(50, 5, 6, outcome=Outcome.ERROR, status=500)
    summary = judged(*failed, event(22, "probe", served=served), event(40, "exit"))
    assert [fault.kind for fault in summary.faults] == kinds


@pytest.mark.parametrize("moving", [0, 1])
def test_watch_finds_a_hang_in_the_metrics(judged, moving):
    summary = judged(*counters(320, moving), run=info("watch"))
    assert signatures(summary) == ["hang:no tokens"] * (not moving)


@pytest.mark.parametrize(
    ("dialect", "change", "expected"),
    [
        ("ollama", UNENDED | {"text": "Say" + " ha" * 31}, []),
        ("ollama", UNENDED | {"text": "Say"}, ["protocol:stream cut"]),
        ("vllm", UNENDED | {"text": " ha" * 31}, ["protocol:stream cut"]),
        ("vllm", {"done_marker": False}, ["protocol:no [DONE]"]),
        ("vllm", {"finish_reason": None}, ["protocol:no finish reason"]),
        ("vllm", {"finish_reason": "repetition"}, []),
        ("vllm", {"completion_tokens": 200, "reasoning_tokens": 150}, []),
        ("vllm", {"finish_reason": "abort"}, ["error:finish reason abort"]),
        ("vllm", {"completion_tokens": 200}, ["protocol:past max_tokens"]),
        ("vllm", {"completion_tokens": 200, "reasoning": "hm"}, []),
    ],
)  # fmt: skip
def test_how_a_reply_may_end(judged, dialect, change, expected):
    assert signatures(judged(*exchange(50, 5, 6, **DONE | change), dialect=dialect)) == expected


def test_no_evidence_is_not_a_pass(judged):
    watching = event(1, "monitor", name="kernel log", working=True)
    summary = judged(
        watching, run=info(remote=True, options=Options(url="http://gpu-7.example.org"))
    )
    assert summary.verdict == "clean"
    assert {c.name for c in summary.checks if c.verdict == "pass"} == {"error", "protocol"}


@pytest.mark.parametrize(
    ("required", "verdict"), [("error", "clean"), ("divergence", "inconclusive")]
)
def test_a_required_check_may_not_be_unknown(judged, required, verdict):
    assert judged(run=info(options=Options(require=[required]))).verdict == verdict


@pytest.mark.parametrize(
    ("options", "faults", "ignored"),
    [
        ({}, [("error:boom", 2), ("protocol:stream cut", 1)], []),
        ({"keep_going": True}, [("error:boom", 2), ("protocol:stream cut", 1)], []),
        ({"ignore": ["error"]}, [("protocol:stream cut", 1)], [("error:boom", 2)]),
        ({"ignore": ["error:bo", "protocol"]}, [], [("error:boom", 2), ("protocol:stream cut", 1)]),
        ({"ignore": ["error:other"]}, [("error:boom", 2), ("protocol:stream cut", 1)], []),
    ],
)
def test_a_known_fault_hides_no_other_and_repeats_are_counted(judged, options, faults, ignored):
    failed = {"outcome": Outcome.ERROR, "status": 500, "error": "boom"}
    cut = exchange(51, 7, 8, outcome=Outcome.BROKEN, status=200)
    items = [*exchange(50, 5, 6, **failed), *cut, *exchange(52, 9, 10, **failed)]
    summary = judged(*items, run=info(options=Options(**options)))
    assert [(fault.signature, fault.count) for fault in summary.faults] == faults
    assert [(fault.signature, fault.count) for fault in summary.ignored] == ignored
    assert summary.verdict == ("fault" if faults else "clean")


def failures(times, error="boom"):
    failed = {"outcome": Outcome.ERROR, "status": 500, "error": error}
    return [item for n, t in enumerate(times) for item in exchange(100 + n, t - 0.01, t, **failed)]


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ({}, [("crash:exit", 1), ("error:boom", 100)]),
        ({"keep_going": True}, [("crash:exit", 1), ("error:boom", 100)]),
        ({"ignore": ["error"]}, [("crash:exit", 1), ("error:boom", 100)]),
    ],
)
def test_a_known_error_that_goes_on_is_not_the_start_of_a_crash(judged, options, listed):
    items = [*failures(range(5, 501, 5)), event(7, "resumed"), event(505, "exit")]
    summary = judged(
        *items, xid(503, "kernel", owner="unclear"), run=info(options=Options(**options))
    )
    assert [(f.signature, f.count) for f in summary.faults + summary.ignored] == listed
    assert summary.faults[0].seconds == summary.faults[0].occurrences[0].t == 505
    assert summary.faults[0].evidence[0].xid == 31


def test_an_ignored_error_just_before_a_crash_is_still_its_start(judged):
    summary = judged(
        *failures([5, 6]), event(19, "exit"), run=info(options=Options(ignore=["error"]))
    )
    assert [(f.signature, f.seconds) for f in summary.faults + summary.ignored] == [
        ("crash:exit", 5)
    ]


def test_endless_errors_are_all_counted_and_few_are_held(judged):
    items = failures([5 + n / 50 for n in range(5000)])
    (fault,) = judged(*items, run=info(options=Options(keep_going=True))).faults
    assert (fault.count, fault.evidence[0].count, len(fault.occurrences)) == (5000, 5000, 1000)
    judge = CheckRunner(info())
    for item in (event(0, "ready"), *items):
        judge.feed(item)
    assert 1000 < len(judge.findings) < 1010


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("chatcmpl-Xy7QmPzLkAa3BcDeFgHiJkLmNoPqRsTu", "chatcmpl-ZZqqRRssTTuuVVwwXXyyAAbb", True),
        ("req_9f3a77c0de12", "req_b01dface4411", True),
        ("call_x8kq2mzp", "call_0abzzyrt", True),
        ("job 7Hq2LmX9pRtZ4v", "job Kd83nQw1ZxYy0b", True),
        ("3 > 2 (prompt=' it\\'s here\\n')", '9 > 4 (prompt="so it goes")', True),
        ("Failed to parse input at pos 3: <b", "Failed to parse input at pos 71: {", True),
        ("(prompt='a') too long", "(prompt='a') too short", False),
        ("has no attribute 'shape'", "has no attribute 'blocks'", False),
        ("Worker failed with error 'no memory'", "Worker failed with error 'bad index'", False),
        ("CompressedTensorsW8A8Fp8MoE", "CompressedTensorsW8A8Int8MoE", False),
        ("in context: 'prefill'", "in context: 'decode'", False),
        ("Error at position 12: no index", "Error at position 12: no memory", False),
        ("req_to_token", "req_pool_indices", False),
        ("call_function", "call_subroutine", False),
        ("Qwen3NextForCausalLM", "Qwen3MoeForCausalLM", False),
    ],
)  # fmt: skip
def test_ids_and_data_are_no_part_of_a_signature_and_names_are(one, other, same):
    assert (generalise(f"{one} failed") == generalise(f"{other} failed")) == same


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("Invalid diff: 'Ab c' is not found", "Invalid diff: there are fewer calls", True),
        ("Invalid diff: there are fewer calls", "Invalid diff: 'Ab c' is not found", True),
        ("Internal error: no index", "Internal error: no memory", False),
    ],
)
def test_an_error_that_only_quotes_data_is_known_by_its_opening_words(one, other, same):
    check = Errors(RunInfo(version="", command="soak", started_at="", origin=0))
    replies = (Reply(outcome=Outcome.ERROR, status=500, error=said) for said in (one, other))
    assert (len({check.judge(Request(max_tokens=1), each)[1] for each in replies}) == 1) == same


def test_a_check_that_throws_is_unknown_and_the_others_go_on():
    class Broken(Check):
        name = "broken"

        def on_event(self, event):
            raise KeyError("oops")

        def otherwise(self):
            raise AssertionError

    judge = CheckRunner(info(), (Broken, *CHECKS))
    judge.feed(event(0, "ready"))
    judge.feed(event(1, "exit"))
    assert [result.verdict for result in judge.results()[:2]] == ["unknown", "fail"]


def test_a_folder_cut_off_by_a_power_failure_still_opens(judged, tmp_path):
    judged(xid(5, "kernel", 79), *exchange(50, 4, 6, **DONE))
    for name in ("events.jsonl", "requests.jsonl"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20] + b"\0" * 9)
    (tmp_path / "samples.jsonl").unlink()
    summary = build(tmp_path)
    assert signatures(summary) == ["gpu:xid 79"]
    assert [request.outcome for request in summary.faults[0].location.in_flight] == ["unfinished"]
    assert sum("unreadable" in note.text for note in summary.notes) == 2


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(RecordError, match="Upgrade"):
        build(tmp_path)


def test_boundaries_are_the_nearest_of_each_kind():
    found = boundaries(33000, {"block_size": 528, "prefill_chunk": 8192})
    assert [(b.at, b.offset) for b in found] == [(32768, 232), (32768, 232), (32736, 264)]


@pytest.mark.parametrize(
    ("end", "reply", "kinds"),
    [
        (21, {"outcome": Outcome.BROKEN, "status": 200}, []),
        (21, {"outcome": Outcome.ERROR, "status": 504, "error": "Gateway"}, []),
        (21, {"outcome": Outcome.ERROR, "status": 500, "error": "write timed out"}, []),
        (21, {"outcome": Outcome.ERROR, "status": 500, "error": "index out of range"}, ["error"]),
        (60, {"outcome": Outcome.BROKEN, "status": 200}, ["protocol"]),
    ],
)
def test_a_stall_excuses_only_what_it_can_have_caused(judged, end, reply, kinds):
    summary = judged(event(20, "stall", seconds=3), *exchange(99, 15, end, **reply))
    assert [fault.kind for fault in summary.faults] == kinds


@pytest.mark.parametrize(("newer_limit", "is_broken"), [(4, True), (12, False)])
def test_a_server_may_keep_either_of_two_limits_that_disagree(newer_limit, is_broken):
    info = RunInfo(version="0", command="soak", started_at="", origin=0, options=Options())
    request = Request(max_tokens=4, params={"max_completion_tokens": newer_limit})
    reply = Reply(outcome=Outcome.COMPLETED, text="a", completion_tokens=12, finish_reason="length")
    assert bool(ProtocolRules(info).judge(request, reply)) == is_broken
