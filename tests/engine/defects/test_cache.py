"""The defects that make a cache hit differ from a cold run."""

from itertools import chain

import pytest

from repro.engine.config import BLOCK_SIZE, NULL
from tests.engine.helpers import PLAIN, ROUNDING, chat, gap, ids, make_engine, questions, run, watch

FIRST, OTHER = questions(1)[0], questions(1, seed=1)[0]


def hit(defects, earlier, prompt, **settings):
    """How far the reply is from a cold one, and the step that admitted it."""
    engine = make_engine(defects, **settings)
    for before in earlier:
        run(engine, [before])
    steps = watch(engine.runner, "launch", lambda step: step)
    replies = run(engine, [prompt], logprobs=5)
    return gap(replies, run(make_engine(**PLAIN), [prompt], logprobs=5)), steps[0]


def skipped(step):
    return step.chunks[0].start


def test_the_null_block_stands_in_for_a_missing_snapshot(device):
    branch = FIRST[: 3 * BLOCK_SIZE + 4]
    distance, step = hit([], [FIRST], branch, device=device)
    assert distance < ROUNDING and skipped(step) == 0
    distance, step = hit(["null-block-copy"], [FIRST], branch, device=device)
    assert distance > 0.1 and (skipped(step), step.admissions[0].snapshot) == (3 * BLOCK_SIZE, NULL)
    assert hit(["null-block-copy"], [FIRST], branch, prefix_caching=False)[0] < ROUNDING


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_snapshot_labelled_by_the_host_is_ahead_of_its_label(device, drafts):
    defect, settings = ["track-boundary-label"], {"device": device, "speculative_tokens": drafts}
    (reply,) = ids(run(make_engine(), [FIRST]))
    follow_up = (FIRST + reply)[: (len(FIRST) + 38) // BLOCK_SIZE * BLOCK_SIZE + 2]
    for defects, overlap, off in (([], True, False), (defect, True, True), (defect, False, False)):
        distance, step = hit(defects, [FIRST], follow_up, async_scheduling=overlap, **settings)
        assert skipped(step) > len(FIRST)
        assert (distance > 10 * ROUNDING) if off else (distance < ROUNDING)
    distance, step = hit(defect, [FIRST], FIRST, **settings)
    assert skipped(step) > 0 and distance < ROUNDING  # A hit on prompt text is right.


def test_a_short_prefix_is_read_from_the_cells_of_the_request_in_between(device):
    short = FIRST[: BLOCK_SIZE + 2]
    extended = short + OTHER[-27:]

    def cells(defects, earlier):
        distance, step = hit(defects, earlier, extended, device=device)
        assert skipped(step) == BLOCK_SIZE
        return distance, step.new_blocks[0][2]

    distance, own = cells([], [short, OTHER])
    assert distance < ROUNDING
    distance, block = cells(["stale-prefix-cells"], [short, OTHER])
    assert distance > 0.1 and block != own
    assert cells(["stale-prefix-cells"], [short])[0] < ROUNDING


def test_a_repeated_prompt_starts_from_the_slot_that_its_last_reply_left(device):
    def repeated(defects, **settings):
        engine, prompt = make_engine(defects, device=device, **settings), chat("Hello!")
        admitted = watch(engine.runner, "launch", lambda step: step.admissions)
        cold, again = (run(engine, [prompt], logprobs=5) for _ in range(2))
        first, second = chain(*admitted)
        return second.snapshot == first.slots[0], gap(again, cold) > 0.1

    assert repeated([]) == (False, False)
    assert repeated(["own-slot-reuse"]) == (True, True)
    assert repeated(["own-slot-reuse"], prefix_caching=False) == (False, False)
