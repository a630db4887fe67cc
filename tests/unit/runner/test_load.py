"""The background load, and the workloads that run over it."""

from functools import partial

import pytest

from repro.core.exchange import exchanges_to_resend
from repro.core.profile import Profile
from repro.core.record import Record
from repro.core.request import CANARY
from repro.workloads import pressure
from repro.workloads.catalogue import MIX
from repro.workloads.plan import Plan
from tests.support import api_server
from tests.support.api_server import SLOTS, ApiServer, WireTransport
from tests.support.silent_faults import server
from tests.support.virtual_soak import soaked

SECONDS, SECONDS_A_TOKEN = 20, 0.002


def exchanges(folder, **given):
    model = server(ApiServer, seconds_a_token=lambda *_: SECONDS_A_TOKEN)
    run = soaked(partial(WireTransport, model), folder, duration=SECONDS, **given)
    assert not run.checks.findings
    return list(exchanges_to_resend(Record(folder)))


@pytest.mark.long
def test_a_fast_server_is_kept_busy_and_canaries_still_run_alone(tmp_path):
    sent = exchanges(tmp_path, workload=("revisit", "cancel", "load"))
    saturated = SECONDS * SLOTS / SECONDS_A_TOKEN
    assert sum(each.reply.generated for each in sent) > saturated / 2
    assert all(each.alone for each in sent if each.request.tag == CANARY and not each.control)
    assert {each.alone for each in sent if each.workload == "revisit"} == {True, False}
    assert max(each.company for each in sent if each.workload == "load") <= 4 * SLOTS


@pytest.mark.long
def test_the_users_concurrency_bounds_the_load_and_all_that_runs_over_it(tmp_path):
    sent = exchanges(tmp_path, workload=("revisit", "churn", "load"), concurrency=3)
    assert any(each.workload == "load" for each in sent)
    assert max(each.company for each in sent) == 3


@pytest.mark.parametrize("size", [20_000, 3_000_000])
def test_pressure_keeps_more_context_alive_than_a_cache_of_any_size_holds(size):
    profile = Profile(cache_tokens=size, batch_limit=256, prefill_chunk=8192, tokens_per_char=0.25)
    plan = Plan(seed="1", profile=profile, concurrency=4, context=32768, patient=True)
    requests = [next(session) for session in next(pressure.waves(plan))]
    assert sum(each.prompt_estimate for each in requests) > size
    assert max(each.prompt_estimate + each.max_tokens for each in requests) < plan.context
    assert requests[0].max_tokens > size / profile.prefill_chunk
    assert len({each.messages[0]["content"][:80] for each in requests}) == len(requests)


def test_pressure_says_what_it_would_take():
    profile = Profile(cache_tokens=10**6, batch_limit=256, context_limit=8192, prefill_rate=1024)
    assert "up to 1,270 s of prefill" in pressure.shortfall(profile, tried=False)
    assert pressure.shortfall(profile, tried=True) is None
    profile.batch_limit = 8
    assert "cannot be filled by 8 requests" in pressure.shortfall(profile, tried=True)


@pytest.mark.nightly
def test_a_wide_server_is_kept_busy_by_the_whole_mix(tmp_path, monkeypatch):
    monkeypatch.setattr(api_server, "SLOTS", 16)
    model = server(ApiServer, seconds_a_token=lambda *_: 0.004)
    soaked(partial(WireTransport, model), tmp_path, duration=120)
    sent = list(exchanges_to_resend(Record(tmp_path)))
    assert sum(each.reply.generated for each in sent) > 120 * 16 / 0.004 / 2
    assert {each.workload for each in sent} >= {workload.name for workload in MIX}
