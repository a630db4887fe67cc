"""The rules for a reply's logprobs."""

import pytest

from repro.core.reply import Choice, Outcome, Reply
from repro.workloads.features.logprobs import fault_in_entries, has_real_logprobs


@pytest.mark.parametrize(("token", "is_wrong"), [("\ufffd", False), ("word", True)])
def test_parts_of_characters_may_displace_each_other_among_the_top_logprobs(token, is_wrong):
    choice = Choice(tokens=[token], logprobs=[-0.02], top=[{token: -7.2, "update": -5.6}])
    assert bool(fault_in_entries(choice, True, 1)) == is_wrong


def test_a_usage_that_counts_one_of_several_choices_is_not_held_against_the_logprobs():
    def entries(count):
        return {"text": "a" * count, "tokens": ["a"] * count, "logprobs": [-1.0] * count}

    body = {"logprobs": True}
    ended = {"outcome": Outcome.COMPLETED, "finish_reason": "stop", "completion_tokens": 3}
    assert (
        has_real_logprobs(body, Reply(**entries(9), **ended)) == "There are 9 logprobs for 3 tokens"
    )
    several = Reply(**entries(3), **ended, other_choices={1: Choice(**entries(9))})
    assert has_real_logprobs(body | {"n": 2}, several) == ""
