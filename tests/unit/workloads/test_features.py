"""Features, from their traffic to their verdict and their detector, against a simulated server."""

import ast
import json
import shlex
from functools import partial
from itertools import combinations
from random import Random

import pytest

from repro.analysis.summary import summarise
from repro.core.exchange import exchanges_to_resend
from repro.core.options import Options
from repro.core.record import Record
from repro.core.reply import Choice, Reply
from repro.shrink import history, script
from repro.shrink.candidates import InitialCandidates
from repro.shrink.shrinker import goal_for
from repro.workloads import pairs
from repro.workloads.features import by_name
from repro.workloads.features.feature import Risk
from tests.support.api_faults import ALWAYS, HONEST, IN_PAIRS, ignoring, rewriting
from tests.support.api_server import ApiServer, WireTransport
from tests.support.silent_faults import server
from tests.support.virtual_soak import detected, soaked

QUICK = ("conformance:stop string",)


def judged(folder, overrides, workloads="features", **given):
    client_for = partial(WireTransport, server(ApiServer, **overrides))
    run = soaked(client_for, folder, workload=tuple(workloads.split(",")), **given)
    summary = summarise(Record(folder))
    assert {fault.signature for fault in summary.faults + summary.ignored} == {
        ":".join(finding.key) for finding in run.checks.findings
    }
    return summary


def statuses(summary):
    return {row.name: row.status for row in summary.features}


def detect(goal, candidate, overrides):
    return detected(partial(WireTransport, server(ApiServer, **overrides)), goal, candidate)


@pytest.mark.parametrize(
    "signature",
    [pytest.param(s, marks=() if s in QUICK else pytest.mark.long) for s in ALWAYS | IN_PAIRS],
)
def test_a_narrow_fault_gets_one_signature_and_a_script_that_tells_it(tmp_path, signature):
    overrides = (ALWAYS | IN_PAIRS)[signature]
    if signature in ALWAYS:
        faults = judged(tmp_path, overrides).faults
    else:
        faults = judged(tmp_path, overrides, "churn,pairs", fault=(signature,), duration=600).faults
    assert [fault.signature for fault in faults] == [signature]
    record = Record(tmp_path)
    past = history.before(record, faults[0])
    goal = goal_for(record, faults[0], past, Options())
    candidates = InitialCandidates(past, faults[0], goal, {}).candidates(False)
    found = next(c for c in candidates if goal.fits(c.trace) and detect(goal, c, overrides))
    assert detect(goal, found, {}) is None
    ast.parse(script.render(found.trace, goal, 1), feature_version=(3, 8))


@pytest.mark.long
def test_a_healthy_server_is_clean_and_each_row_has_its_grounds(tmp_path):
    summary = judged(tmp_path, {}, "features,pairs")
    assert summary.verdict == "clean"
    others = {name: status for name, status in statuses(summary).items() if status != "works"}
    assert others == {
        **dict.fromkeys(("unload", "escapes in a schema"), "refused"),
        **dict.fromkeys(("min_tokens", "ignore_eos", "reasoning", "save and restore"), "untested"),
        "logprob bytes": "untested",
        **dict.fromkeys(("several models", "several models in the cache key"), "untested"),
    }
    assert all(row.detail or row.status == "works" for row in summary.features)
    row = next(row for row in summary.features if row.name == "logit_bias")
    assert json.loads(shlex.split(row.command)[-1]) == row.body and "logit_bias" in row.body


def test_the_request_to_paste_uses_the_feature_even_if_it_adds_no_field(tmp_path):
    summary = judged(tmp_path, {"understand": lambda s, route, body: body | {"temperature": 0}})
    assert (
        next(row for row in summary.features if row.name == "temperature").body["temperature"] > 0
    )


@pytest.mark.long
@pytest.mark.parametrize("habit", HONEST)
def test_an_honest_gap_is_no_fault(tmp_path, habit):
    assert judged(tmp_path, HONEST[habit], "features,pairs").faults == []


@pytest.mark.long
def test_a_gap_that_the_server_documents_is_in_the_table_and_is_no_fault(tmp_path):
    listing = {"/v1/models": {"data": [{"id": "m", "owned_by": "ollama"}]}}
    summary = judged(tmp_path, ignoring("n", "logit_bias") | {"pages": lambda _: listing})
    assert summary.verdict == "clean"
    assert statuses(summary).items() >= {"n": "ignored", "logit_bias": "ignored"}.items()


@pytest.mark.long
def test_a_conformance_fault_does_not_end_a_soak_and_can_be_set_aside(tmp_path):
    summary = judged(tmp_path / "a", ignoring("n"))
    assert summary.verdict == "fault" and statuses(summary)["unload"] == "refused"
    assert summary.sentence.startswith("The server does not keep to the API: `n`. No other fault")
    aside = judged(tmp_path / "b", ignoring("n"), ignore=("conformance",))
    assert (aside.verdict, [f.signature for f in aside.ignored]) == ("clean", ["conformance:n"])


@pytest.mark.long
def test_a_feature_that_stops_working_is_a_protocol_fault(tmp_path):
    def later(model, body):
        model.uses = getattr(model, "uses", 0) + ("logit_bias" in body)
        return model.uses > 2

    summary = judged(tmp_path, ignoring("logit_bias", when=later), duration=60, fault=("protocol",))
    assert [fault.signature for fault in summary.faults] == ["protocol:logit_bias"]


@pytest.mark.long
def test_gentle_traffic_leaves_out_what_could_harm_a_shared_server(tmp_path):
    summary = judged(tmp_path, {}, "features,pairs", url="http://localhost:1")
    sent = list(exchanges_to_resend(Record(tmp_path)))
    risky = {name for name, feature in by_name().items() if feature.risk is not Risk.NONE}
    assert risky.isdisjoint(name for each in sent for name in each.request.features)
    assert max(each.company - len(each.reply.other_choices) for each in sent) <= 4
    assert {statuses(summary)[name] for name in risky} == {"untested"}


def test_a_field_that_extra_body_overrides_is_not_called_ignored(tmp_path):
    summary = judged(tmp_path, {}, "features,revisit", extra_body={"temperature": 0}, tokens=800)
    assert summary.faults == []


def test_every_pair_of_features_that_can_meet_does_so():
    features = [feature for feature in by_name().values() if feature.combines]
    groups = list(pairs.covering(features, Random(0)))
    met = {frozenset(pair) for group in groups for pair in combinations(group, 2)}
    assert met == {frozenset(p) for p in combinations(features, 2) if p[0].goes_with(p[1])}
    assert len(groups) < len(met) / 2


def in_schema(schema, strict=True):
    described = {"name": "reply", "strict": strict, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize(
    ("feature", "body", "reply"),
    [
        ("JSON schema", in_schema({"type": "object"}, strict=False), {"text": "Sure!"}),
        ("JSON schema", in_schema({"type": "object"}), {"text": "I cannot.", "declined": True}),
        ("JSON schema", in_schema({"type": "array", "items": {"$ref": "#one"}}), {"text": "[1]"}),
        ("JSON schema", in_schema({"pattern": r"^(\w+\s?)*$"}), {"text": f'"{"a" * 90}!"'}),
        (
            "usage",
            {"messages": [{"role": "assistant", "content": "a " * 9}]},
            {"text": "a " * 10, "prompt_tokens": 20, "completion_tokens": 1},
        ),
        ("named tool_choice", {"tool_choice": {"type": "function", "function": "f"}}, {}),
        (
            "logit_bias",
            {"logit_bias": {"70": 100}, "frequency_penalty": 2},
            {"text": "FFFF and more", "finish_reason": "length"},
        ),
        (
            "logit_bias",
            {"logit_bias": {"70": 100}, "max_tokens": 1},
            {"text": "token", "finish_reason": "length"},
        ),
        (
            "/v1/embeddings",
            {"input": [[1, 2], [3]]},
            {"embedding": [1.0], "other_choices": {1: Choice(embedding=[1.0])}},
        ),
    ],
)
def test_a_rule_allows_what_the_api_does(feature, body, reply):
    assert not by_name()[feature].rule(
        body, Reply(**{"outcome": "completed", "finish_reason": "stop", **reply})
    )


@pytest.mark.long
def test_a_finding_does_not_cost_the_trials_their_turn(tmp_path):
    broken = rewriting('"index": 0', '"index": "first"', lambda route, body: "logit_bias" in body)
    healthy, faulty = (
        statuses(judged(tmp_path / name, overrides, "features,agent,sweep", duration=100))
        for name, overrides in (("healthy", {}), ("faulty", broken))
    )
    assert [*faulty.values()].count("works") > [*healthy.values()].count("works") / 2 > 5
