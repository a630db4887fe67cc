"""The rule that a reply's token is not likelier than all of its top logprobs."""

import pytest

from repro.core.reply import Choice
from repro.workloads.features.logprobs import fault_in_entries


@pytest.mark.parametrize(("token", "is_wrong"), [("\ufffd", False), ("word", True)])
def test_parts_of_characters_may_displace_each_other_among_the_top_logprobs(token, is_wrong):
    choice = Choice(tokens=[token], logprobs=[-0.02], top=[{token: -7.2, "update": -5.6}])
    assert bool(fault_in_entries(choice, True, 1)) == is_wrong
