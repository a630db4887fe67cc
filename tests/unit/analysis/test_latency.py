"""Latency percentiles, and the objectives of `--slo`."""

from functools import partial

import numpy as np
import pytest

from repro.analysis import latency
from repro.analysis.checks.slo import Slo
from repro.analysis.summary import summarise
from repro.core import objectives
from repro.core.exchange import Exchange
from repro.core.options import Options
from repro.core.record import Ended, Record, RunInfo, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import Request
from tests.support.api_server import ApiServer, WireTransport
from tests.support.virtual_soak import soaked


def exchange(number, began, ttft=100, tpot=10, workload="agent", company=1, tokens=11):
    times = [ttft + tpot * n for n in range(tokens)]
    made = Exchange(number, workload, Request(max_tokens=tokens), None, began, company=company)
    reply = Reply(outcome=Outcome.COMPLETED, chunk_ms=times, finish_reason="length")
    made.end(Ended(id=number, t=began + times[-1] / 1000, reply=reply))
    return made


def summary_of(exchanges):
    timings = latency.Timings()
    for each in exchanges:
        timings.add(each)
    return latency.summarise(timings)


def test_percentiles_and_throughput_by_workload_and_concurrency_early_and_late():
    early = [exchange(n, n, ttft=100 + n) for n in range(101)]
    late = [exchange(n, n, tpot=40, workload="churn", company=3) for n in range(102, 203)]
    found = summary_of([*early, *late])
    agent, churn = found.by_workload
    assert agent.ttft == latency.Percentiles(150, 195, 199)
    assert (churn.name, churn.tpot.p99, churn.e2e.p50, churn.throughput) == ("churn", 40, 500, 22)
    assert [group.name for group in found.by_concurrency] == ["1", "3 to 4"]
    assert (found.overall.early.tpot.p50, found.overall.late.tpot.p50) == (10, 40)
    assert agent.late is None


def test_requests_that_overlap_share_their_seconds():
    assert summary_of(exchange(n, 0) for n in range(4)).overall.throughput == 4 * 11 / 0.2


def test_a_whole_reply_has_no_ttft_and_one_chunk_no_tpot():
    whole, single = exchange(1, 0), exchange(2, 1, tokens=1)
    whole.request.stream = False
    assert summary_of([whole]).overall.ttft is None
    assert summary_of([whole, single]).overall.tpot is None


def test_a_long_run_is_sampled_evenly_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(latency, "MOST_REQUESTS", 400)
    monkeypatch.setattr(latency, "BLOCK", 10)
    found = summary_of(exchange(n, n, ttft=n // 10) for n in range(5000)).overall
    assert 200 <= found.requests < 400
    assert np.isclose(found.ttft.p50, 250, rtol=0.05)


@pytest.mark.parametrize(
    "text", ["ttft:p99<2", "itl:p99<2s", "ttft:p0<2s", "e2e:p101<1s", "ttft:p99"]
)
def test_a_malformed_objective_is_refused(text):
    with pytest.raises(ValueError, match="percentile"):
        objectives.parse(text)


def test_an_objective_may_be_spelled_loosely():
    assert objectives.parse(" TPOT: p99.9 <= 0.5s") == ("tpot:p99.9<=0.5s", "tpot", 99.9, 500)


@pytest.mark.parametrize(
    ("workload", "at_once", "verdict"),
    [("agent", 8, "fail"), ("churn", 9, "pass"), ("pressure", 2, "pass"), ("trace", 30, "fail")],
)
def test_only_the_harness_own_overload_is_left_out(workload, at_once, verdict):
    options = Options(slo=("ttft:p99<1s",), trace="mine.jsonl")
    check = Slo(RunInfo(version="0", command="soak", started_at="", origin=0, options=options))
    slow = [exchange(100 + n, 50, ttft=3000, workload=workload) for n in range(at_once)]
    for wave in (slow, *([exchange(n, 60 + n)] for n in range(30))):
        for each in wave:
            check.on_start(
                Started(
                    id=each.id,
                    t=each.began,
                    workload=each.workload,
                    conversation=0,
                    boot=1,
                    parent=None,
                    kept=0,
                    same_tools=False,
                    request=each.request,
                )
            )
        for each in wave:
            check.review(each)
    check.finish()
    assert [result.verdict for result in check.results()] == [verdict]


@pytest.mark.parametrize(
    ("objective", "budget", "verdict"),
    [
        ("e2e:p50<1ms", {"duration": 30}, "fault"),
        ("e2e:p50<10m", {"duration": 30}, "clean"),
        ("e2e:p50<10m", {"duration": 30, "workload": ("pressure",)}, "inconclusive"),
    ],
)
def test_a_soak_is_judged_by_its_objectives(tmp_path, objective, budget, verdict):
    soaked(partial(WireTransport, ApiServer()), tmp_path, slo=(objective,), **budget)
    summary = summarise(Record(tmp_path))
    assert summary.verdict == verdict
    assert [f.signature for f in summary.faults] == [f"slo:{objective}"] * (verdict == "fault")
