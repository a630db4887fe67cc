"""One boot of a hunt against a simulated server, in virtual time."""

import json
from functools import partial
from itertools import product
from random import Random

import msgspec
import pytest

from repro.analysis.summary import summarise
from repro.client.operations import operation_for
from repro.core.exchange import exchanges_to_resend
from repro.core.profile import Profile
from repro.core.record import Record, write_json
from repro.core.request import Request
from repro.hunt import traits
from repro.hunt.cases import MOST_FEATURES, Case, Step
from repro.hunt.corpus import CORPUS, MOST_ENTRIES, Corpus, Entry, read
from repro.hunt.explorer import SET_APART, WORKLOAD, Assignment, Explorer
from repro.hunt.feedback import Observation
from repro.hunt.growth import DIMENSIONS, FACTOR, Growth
from repro.hunt.guidance import Guide
from repro.hunt.mutators import COPIES, Mutator
from repro.hunt.rendering import Rendering
from repro.hunt.seeds import seeds
from repro.hunt.variations import VARIATIONS
from repro.workloads.catalogue import MIX, Workload
from repro.workloads.features import by_name
from repro.workloads.plan import Plan
from tests.support.api_faults import failing
from tests.support.api_server import BLOCK, SLOTS, ApiServer, RefusalError, WireTransport
from tests.support.silent_faults import server
from tests.support.virtual_soak import soaked


class ValidatingServer(ApiServer):
    """It refuses what it cannot make sense of, as a real server does."""

    def respond(self, route, body):
        try:
            return super().respond(route, body)
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError) as error:
            raise RefusalError(400, f"That is not supported: {type(error).__name__}") from error


def explored(folder, overrides=None, seconds=60, avoid=(), **given):
    assignment = Assignment(corpus=Corpus(entries=list(seeds())), avoid=list(avoid))
    client_for = partial(WireTransport, server(ValidatingServer, **overrides or {}))

    def explore(run):
        Explorer(run, assignment).attach()

    soaked(client_for, folder, explore, duration=seconds, workload=("all",), **given)
    return assignment, summarise(Record(folder))


def sent(folder, workload=WORKLOAD):
    return [each for each in exchanges_to_resend(Record(folder)) if each.workload == workload]


def observed(*new, **exposure):
    return Observation(set(new), [], 0.3, exposure)


def rendered(folder, *steps):
    def only_this_case(run):
        run.workloads = [Workload(WORKLOAD, lambda plan: Rendering(steps, plan, 7).waves())]

    soaked(partial(WireTransport, ApiServer()), folder, only_this_case)
    return sent(folder)


def test_mutants_raise_no_alarm_on_a_healthy_server_and_the_corpus_grows(tmp_path):
    assignment, summary = explored(tmp_path, seconds=240)
    assert (summary.verdict, summary.faults) == ("clean", [])
    assert len(list(seeds())) + 20 < len(assignment.corpus.entries) < assignment.cases + 100
    passed = {check.name for check in summary.checks if check.verdict == "pass"}
    assert {f"divergence/{name}" for name in ("batch", "cache", "decode", "neighbour")} <= passed
    coverage = assignment.corpus.coverage()
    assert all(coverage[kind] for kind in ("nearness", "error", "shape", "feature", "pair"))
    assert {"tiny", "boundary", "extension", "varied"} <= {e.request.tag for e in sent(tmp_path)}


def test_mutants_find_a_fault_whose_trigger_no_workload_sends(tmp_path):
    fault = failing(lambda body: body.get("top_k") in (2, 1000) or body.get("user") is not None)
    _, summary = explored(tmp_path, fault, seconds=300, fault=("error",))
    assert [each.signature for each in summary.faults] == ["error:It broke."]
    assert summary.faults[0].location.in_flight[0].workload == WORKLOAD


def test_a_first_boot_gives_every_workload_a_turn_and_runs_the_seeds_as_they_are(tmp_path):
    assignment, _ = explored(tmp_path, seconds=240)
    assert {key.partition(".")[0] for key in assignment.turns} == {
        each.name for each in MIX[1:] if each.name not in SET_APART
    }
    assert not any(entry.is_due for entry in assignment.corpus.entries)


def test_a_load_grows_until_the_server_serves_no_more_of_it(tmp_path):
    assignment, _ = explored(tmp_path, seconds=240)
    assert {*DIMENSIONS} <= assignment.tried
    widest = max(each.company for each in sent(tmp_path))
    assert FACTOR * SLOTS <= widest <= max(COPIES)


def test_no_workload_sends_an_avoided_trigger(tmp_path):
    def fields(folder):
        return {name for e in exchanges_to_resend(Record(folder)) for name in e.request.params}

    explored(tmp_path / "free", seconds=30)
    explored(tmp_path / "steered", seconds=30, avoid=[{"`logit_bias`"}, {"`top_k`", "`absent`"}])
    assert {"logit_bias", "top_k"} <= fields(tmp_path / "free")
    assert {"logit_bias", "top_k"} & fields(tmp_path / "steered") == {"top_k"}


def test_the_users_requests_are_mutated_but_never_saved_in_the_corpus(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Tell me of the xylophone merger.\n")
    assignment, _ = explored(tmp_path / "run", seconds=200, prompts=str(prompts), max_tokens=32)
    assert len({each.key for each in sent(tmp_path / "run", "prompts")}) > 1
    assert "xylophone" not in json.dumps([e.request.messages for e in sent(tmp_path / "run")])
    assert b"xylophone" not in msgspec.json.encode(assignment)


@pytest.mark.parametrize("offset", [-1, 0, 3])
def test_a_prompt_ends_exactly_at_its_offset_from_a_block(tmp_path, offset):
    *_, last = rendered(tmp_path, Step(tokens=100, boundary="block", offset=offset))
    assert last.reply.prompt_tokens % BLOCK == offset % BLOCK


def test_steps_of_one_topic_share_their_prefix_and_others_do_not(tmp_path):
    steps = Step(tokens=200), Step(tokens=300, fork=60), Step(tokens=200, topic=1)
    assert [each.hit for each in rendered(tmp_path, *steps)] == [False, True, False]


@pytest.mark.parametrize("variation", VARIATIONS)
def test_each_variation_can_be_encoded_together_with_each_feature(variation):
    profile = Profile(raw=True, tools=True, streams=True, logprobs=5, models=["m"], model="m")
    statuses = dict.fromkeys(by_name(), "works")
    plan = Plan(seed="", profile=profile, concurrency=4, context=4096, feature_statuses=statuses)
    bodies = set()
    for feature, seed in product(by_name().values(), range(12)):
        step = Step(raw=feature.raw, features=((feature.name, seed),), variation=(variation, seed))
        ((session,),) = Rendering((step,), plan, 0).waves()
        operation = operation_for(next(session), profile)
        traits.of_request(operation)
        bodies.add(msgspec.json.encode(operation.body))
    assert len(bodies) > 200


def test_a_strangers_corpus_cannot_name_a_route(tmp_path):
    planted = Step(given=Request(max_tokens=1, endpoint="/admin/shutdown", verbatim=True))
    write_json(tmp_path / CORPUS, Corpus(entries=[Entry((planted,)), Entry((Step(),))]))
    assert [entry.case for entry in read(tmp_path).entries] == [(Step(),)]


def test_every_mutant_is_a_case_that_can_be_saved_and_read_back():
    rng, cases = Random(0), [entry.case for entry in seeds()]
    mutator, features = Mutator(rng), [each for each in by_name().values() if each.combines]
    for _ in range(3000):
        cases.append(case := mutator.mutant(rng.choice(cases[-80:]), rng.choice(cases), features))
        assert msgspec.json.decode(msgspec.json.encode(case), type=Case) == case
        assert all(len(step.features) <= MOST_FEATURES for step in case)
    assert len(set(cases)) > 2000


def test_a_case_that_drew_something_new_is_picked_more_until_it_stops_paying():
    corpus, rng = Corpus(entries=[parent := Entry((Step(),))]), Random(0)
    corpus.consider((Step(reply=1),), parent, observed())
    corpus.consider((Step(reply=2),), parent, observed("suspicion:a"))
    _, promising = corpus.entries

    def share():
        return sum(corpus.pick(rng) is promising for _ in range(500)) / 500

    assert share() > 0.75
    for _ in range(300):
        corpus.consider((Step(reply=3),), promising, observed())
    assert share() < 0.25


def test_a_comparison_that_one_case_in_fifty_allows_gets_a_fair_share_of_the_time():
    corpus = Corpus(
        entries=[Entry((Step(topic=n, sampled=not n),), is_due=True) for n in range(50)]
    )
    guide, seeded = Guide(corpus, Growth({*DIMENSIONS}), Random(0)), 0
    for _ in range(1000):
        choice = guide.choose([])
        seeded += (is_seeded := any(step.sampled for step in choice.case))
        guide.learn(choice, observed(**{"seed" if is_seeded else "cache": 12}))
    assert 250 < seeded < 600


def test_the_best_case_for_a_comparison_outlives_the_pruning_of_the_corpus():
    rare = Entry((Step(sampled=True),), worth=0.1, exposure={"seed": 12})
    corpus = Corpus(entries=[Entry((Step(topic=n),)) for n in range(MOST_ENTRIES)])
    corpus.merge(Corpus(entries=[rare]))
    assert len(corpus.entries) == MOST_ENTRIES and corpus.best_for("seed") == [rare]
