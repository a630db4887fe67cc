"""The defects that starve a request, or end it before it speaks."""

from repro.engine.sequence import Sampling, Sequence
from tests.engine.helpers import assert_nothing_held, ids, make_engine, questions, run, start

BATCH = questions(3)
TIGHT = {"max_model_len": 300, "num_blocks": 24}


def stuck(engine):
    """Whether there is work, but no step that could do any."""
    for _ in range(1000):
        engine.step()
    return engine.busy and engine.scheduler.schedule() is None


def test_the_waiting_request_and_the_running_one_wait_for_each_other(device):
    def crowded(defects, **settings):
        engine = make_engine(defects, device=device, **settings)
        start(engine, BATCH[0][-150:], 2, max_tokens=100, ignore_eos=True)
        engine.add(Sequence((BATCH[1] * 3)[-250:], Sampling(max_tokens=5)))
        return engine

    assert not stuck(crowded([], **TIGHT))
    assert not stuck(crowded(["scheduler-livelock"]))
    engine = crowded(["scheduler-livelock"], **TIGHT)
    scheduler = engine.scheduler
    assert stuck(engine) and len(scheduler.running) == len(scheduler.waiting) == 1
    assert scheduler.reserved and scheduler.cache.blocks.idle == 0


def test_each_cancel_loses_its_blocks_until_nothing_fits(device):
    def after_cancels(defects):
        engine = make_engine(defects, device=device, **TIGHT)
        run(engine, [BATCH[0][-100:]])
        assert_nothing_held(engine)
        for prompt in BATCH:
            engine.scheduler.cancel(start(engine, prompt[-90:], 2))
        idle = engine.scheduler.cache.blocks.idle
        start(engine, BATCH[0][-100:], 0)
        return idle, stuck(engine)

    assert after_cancels([]) == (23, False)
    assert after_cancels(["blocks-lost-on-cancel"]) == (23 - 3 * 7, True)


def test_rows_past_the_buffer_end_at_once(device):
    def silent(defects, requests):
        engine = make_engine(defects, device=device, max_num_seqs=64)
        prompts = [[*BATCH[0][:3], 300 + n, *BATCH[0][-12:]] for n in range(requests)]
        replies = ids(run(engine, prompts, max_tokens=3))
        return [row for row, reply in enumerate(replies) if reply == [*engine.config.end_tokens]]

    assert silent([], 64) == []
    assert silent(["empty-past-batch-limit"], 32) == []
    assert silent(["empty-past-batch-limit"], 64) == list(range(40, 64))
