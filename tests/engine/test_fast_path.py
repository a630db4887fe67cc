"""What only a GPU has: CUDA graphs, and a host that can be made to wait."""

import pytest
import torch

from repro.engine.graphs import batch_sizes
from tests.engine.helpers import ids, make_engine, questions, run, watch

pytestmark = pytest.mark.gpu
BATCH = questions(7)
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 1.0, "logprobs": 3}


@pytest.mark.parametrize("overlap", [False, True])
def test_graphs_replace_every_decode_step_and_change_no_token(overlap):
    def serve(eager):
        engine = make_engine(device="cuda", enforce_eager=eager, async_scheduling=overlap)
        traced = watch(engine.runner.executor, "claim", len)
        replies = [ids(run(engine, BATCH, **sampling)) for sampling in ({}, SAMPLED)]
        return replies, {size for _, size, *_ in engine.runner.graphs.captured}, len(traced) > 0

    replies, *how = serve(eager=True)
    assert how == [set(), True]
    assert serve(eager=False) == (replies, set(batch_sizes(16)), False)


@pytest.mark.parametrize("settings", [{}, {"enforce_eager": True}, {"replay_window": 0}])
def test_the_host_waits_only_on_its_own_events(settings):
    """Through admissions, hits, prefill, penalties and logprobs too, and not only in decode."""
    engine = make_engine(device="cuda", **settings)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            engine.runner.executor.io.counts.tolist()
        assert all(run(engine, BATCH) + run(engine, BATCH, **SAMPLED))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.scheduler.counters.cache_hits > 0
