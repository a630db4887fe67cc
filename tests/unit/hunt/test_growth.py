"""What a record makes a hunt send next."""

from repro.core.exchange import Exchange
from repro.core.reply import Outcome, Reply
from repro.core.request import Request
from repro.hunt.growth import DIMENSIONS, FACTOR, LONGEST_SECONDS, Growth

OTHERS = DIMENSIONS.keys() - {"batch size"}


def batch(running, queued=0):
    """The queued requests are sent with the others, but get their first token after those end."""

    def served(first_ms):
        reply = Reply(outcome=Outcome.COMPLETED, chunk_ms=[first_ms], prompt_tokens=10)
        return Exchange(0, "", Request(max_tokens=1), reply, 0, first_ms / 1000 + 0.5)

    return [served(0)] * running + [served(1000 * (1 + number)) for number in range(queued)]


def next_copies(growth):
    return (due := growth.next_case()) and due[1][0].copies


def test_a_batch_grows_until_its_requests_only_wait_in_the_queue():
    growth = Growth(ended := {*OTHERS})
    growth.note(batch(3), 0.1, None)
    assert next_copies(growth) == 3 * FACTOR
    growth.note(batch(8, queued=4), 0.1, "batch size")
    assert next_copies(growth) == 8 * FACTOR
    growth.note(batch(8, queued=24), 0.1, "batch size")
    assert next_copies(growth) is None and "batch size" in ended


def test_a_case_that_killed_its_boot_is_not_grown_to_again():
    growth = Growth(ended := {*OTHERS})
    growth.note(batch(3), 0.1, None)
    assert next_copies(growth)
    later = Growth(ended)
    later.note(batch(3), 0.1, None)
    assert next_copies(later) is None


def test_a_slow_case_grows_less_and_a_slower_one_not_at_all():
    for seconds, copies in ((LONGEST_SECONDS / 2, 8), (LONGEST_SECONDS, None)):
        (growth := Growth({*OTHERS})).note(batch(4), seconds, None)
        assert next_copies(growth) == copies
