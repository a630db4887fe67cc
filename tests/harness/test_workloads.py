import json
from itertools import pairwise
from random import Random

import pytest

from training.teacher import answer
from workloads import agent, grow
from workloads.text import codewords
from workloads.types import Outcome, Plan, Profile, Reply, ToolCall


def plan(seed="1", context=8192, **profile):
    return Plan(
        seed=seed, profile=Profile(**{"tools": True} | profile), concurrency=3, context=context
    )


def size(request):
    """A tokenizer much dearer than the profile's guess."""
    return len(json.dumps([request.messages, request.tools])) * 2 // 5


def taught(request):
    reply = answer(Random(len(request.messages)), request.messages, bool(request.tools))
    reply.text, reply.prompt_tokens = reply.text[: 2 * request.max_tokens], size(request)
    return reply


def play(script, server=taught):
    requests = [next(script)]
    try:
        while True:
            requests.append(script.send(server(requests[-1])))
    except StopIteration:
        return requests


@pytest.mark.parametrize("workload", [agent, grow])
def test_the_same_seed_plans_the_same_traffic(workload):
    def traffic(seed):
        return [play(script) for script in workload.scripts(plan(seed))]

    assert traffic("1") == traffic("1") != traffic("2")


@pytest.mark.parametrize("context", [2048, 8192, 65536, 262144])
def test_the_first_agent_fills_the_context_and_then_compacts(context):
    requests = play(agent.scripts(plan(context=context))[0])
    (at,) = (n for n, request in enumerate(requests) if request.tag == "compaction")
    assert 0.65 * context < max(size(r) + r.max_tokens for r in requests) <= context
    assert len(requests[at + 1].messages) == 2
    assert len(requests[0].tools) == 20 or context < 65536
    for earlier, later in pairwise(requests[: at + 1]):
        assert later.messages[: len(earlier.messages)] == earlier.messages
        assert later.messages[len(earlier.messages)]["content"] == taught(earlier).text


def test_each_conversation_keeps_one_code_word_of_its_own():
    found = []
    for requests in map(play, agent.scripts(plan(context=65536))):
        words = [set(codewords.CODE_WORD.findall(json.dumps(r.messages))) for r in requests]
        assert all(len(each) == 1 and each == words[0] for each in words)
        assert {"recall", "tool_result", "user"} <= {request.tag for request in requests}
        found += words[0]
    assert len(set(found)) == 3


def test_a_broken_call_is_fed_back_as_text_and_an_unknown_one_is_answered():
    calls = [ToolCall("a", "read_file", '{"pa'), ToolCall("", "fly", "{}")]
    script = agent.scripts(plan())[0]
    next(script)
    *_, said, result = script.send(Reply(outcome=Outcome.COMPLETED, tool_calls=calls)).messages
    assert said["content"] == 'read_file {"pa'
    assert [call["id"] for call in said["tool_calls"]] == [result["tool_call_id"]]
    assert "no tool of that name" in result["content"]


def test_without_tool_support_the_schemas_are_text():
    requests = play(agent.scripts(plan(tools=False))[0])
    assert '"read_file"' in requests[0].messages[0]["content"]
    assert not any(r.tools or any(m["role"] == "tool" for m in r.messages) for r in requests)


@pytest.mark.parametrize("workload", [agent, grow])
def test_a_script_ends_when_everything_is_refused(workload):
    requests = play(workload.scripts(plan())[0], lambda _: Reply(outcome=Outcome.TOO_LONG))
    assert len(requests) <= 16 and max(len(request.messages) for request in requests) == 2


def test_grow_is_one_conversation_of_long_warm_replies():
    (script,) = grow.scripts(plan(context=65536, dialect="vllm"))
    requests = play(script)
    shapes = {(r.max_tokens, r.params["min_tokens"], r.params["temperature"]) for r in requests}
    assert shapes == {(1000, 1000, 0.7)} and len(requests[-1].messages) == 32
