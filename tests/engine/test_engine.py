"""No feature, batch or ordering may change what the engine says."""

from collections import Counter
from itertools import product
from random import Random

import pytest
import torch
from scipy.stats import chisquare

from repro.engine.sampler import uniform
from repro.engine.sequence import Sampling, Sequence
from repro.engine.stream import DeferredStream, ThreadStream
from tests.engine.helpers import (
    PLAIN,
    assert_nothing_held,
    assert_same_but_for_near_ties,
    chat,
    ids,
    make_engine,
    questions,
    run,
    start,
    watch,
)

BATCH = questions(5)


@pytest.fixture(scope="module")
def alone():
    engine = make_engine(**PLAIN)
    return [run(engine, [prompt], logprobs=2)[0] for prompt in BATCH]


@pytest.mark.parametrize(
    ("drafts", "overlap", "cache"), list(product([0, 3], *[[False, True]] * 2))
)
def test_greedy_output_is_the_same_under_every_switch(alone, device, drafts, overlap, cache):
    engine = make_engine(
        device=device, speculative_tokens=drafts, async_scheduling=overlap, prefix_caching=cache
    )
    assert_same_but_for_near_ties(run(engine, BATCH, logprobs=0), alone)
    assert_same_but_for_near_ties(run(engine, BATCH[:1], logprobs=0), alone[:1])
    counters = engine.scheduler.counters
    assert (counters.cache_hits > 0) == cache
    assert (sum(counters.accepted_by_position) > 0) == (drafts > 0)
    assert_nothing_held(engine)


@pytest.mark.parametrize("stream", [ThreadStream, lambda: DeferredStream(late=False)])
@pytest.mark.parametrize("settings", [{"speculative_tokens": 7}, {"prefill_chunk": 7}])
def test_nor_do_the_order_of_work_or_the_sizes_matter(alone, stream, settings):
    engine = make_engine(stream=stream(), max_num_seqs=3, **settings)
    assert_same_but_for_near_ties(run(engine, BATCH, logprobs=0), alone)


@pytest.mark.parametrize(("drafts", "window"), [(0, 16), (3, 16), (3, 4), (7, 32)])
def test_the_replay_window_changes_nothing_even_after_a_hit_inside_it(
    alone, device, drafts, window
):
    engine = make_engine(device=device, speculative_tokens=drafts, replay_window=window)
    assert_same_but_for_near_ties(run(engine, BATCH, logprobs=0), alone)
    extended, hits = [BATCH[0] + ids(alone)[0]], engine.scheduler.counters.cache_hits
    cold = run(make_engine(**PLAIN), extended, logprobs=2)
    assert_same_but_for_near_ties(run(engine, extended, logprobs=0), cold)
    assert engine.scheduler.counters.cache_hits - hits > len(BATCH[0])


@pytest.mark.parametrize(
    ("pinned", "expected"), [(None, [2048, 512, 512, 1927]), (2048, [2048, 2048, 903])]
)
def test_the_chunk_shrinks_while_others_decode_and_goes_on_from_its_cursor(pinned, expected):
    engine = make_engine(max_model_len=6000, prefix_caching=False, prefill_chunk=pinned)
    steps = watch(engine.runner, "launch", lambda step: step.chunks)
    other = start(engine, [1], 0, max_tokens=500, ignore_eos=True)
    long = start(engine, (BATCH[0] * 50)[:5000], 3, max_tokens=1)
    engine.scheduler.cancel(other)
    engine.generate([])
    chunks = [chunk for chunks in steps for chunk in chunks]
    assert [len(chunk.tokens) - 1 for chunk in chunks] == expected
    assert [token for chunk in chunks for token in chunk.tokens[:-1]] == long.tokens[:4999]


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 18, 32, 33])
def test_prompts_round_a_block_boundary(length):
    prompt, engine = [BATCH[0][:length]], make_engine()
    cold = run(make_engine(**PLAIN), prompt, logprobs=2, max_tokens=20)
    for _ in range(2):
        assert_same_but_for_near_ties(run(engine, prompt, logprobs=0, max_tokens=20), cold)
    assert engine.scheduler.counters.cache_hits == (length - 1) // 16 * 16


def test_a_hit_on_generated_text_equals_a_cold_run(device):
    engine = make_engine(device=device)
    (reply,) = ids(run(engine, BATCH[:1], max_tokens=50))
    extended = BATCH[0] + reply
    warm = run(engine, [extended], logprobs=0)
    assert engine.scheduler.counters.cache_hits == (len(extended) - 1) // 16 * 16 > len(BATCH[0])
    assert_same_but_for_near_ties(warm, run(make_engine(**PLAIN), [extended], logprobs=2))


def test_preemption_resumes_the_same_seeded_reply():
    sampling = {"temperature": 1.0, "seed": 3, "max_tokens": 120, "ignore_eos": True}
    sampling |= {"frequency_penalty": 0.5}
    short = [prompt[-30:] for prompt in BATCH]
    tight = make_engine(max_model_len=200, num_blocks=24)
    assert ids(run(tight, short, **sampling)) == ids(run(make_engine(), short, **sampling))
    assert tight.scheduler.counters.preemptions > 0
    assert_nothing_held(tight)


def test_cancels_and_evictions_leave_the_others_right_and_nothing_held(alone, device):
    rng = Random(0)
    engine = make_engine(
        device=device, max_model_len=320, num_blocks=48, max_num_seqs=4, num_snapshots=2
    )
    sequences = [Sequence(list(BATCH[n % 5]), Sampling(max_tokens=40)) for n in range(20)]
    for sequence in sequences:
        engine.add(sequence)
    while engine.busy:
        engine.step()
        if rng.random() < 0.25:
            engine.scheduler.cancel(rng.choice(sequences))
    assert {sequence.finish_reason for sequence in sequences} == {"abort", "length"}
    for n, sequence in enumerate(sequences):
        assert sequence.reply == ids(alone)[n % 5][: len(sequence.reply)]
    assert_nothing_held(engine)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.3},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.9},
        {"temperature": 0.7, "presence_penalty": 2.0, "frequency_penalty": 2.0},
        {"repetition_penalty": 5.0},
    ],
)
def test_drafts_do_not_change_a_seeded_reply(device, sampling):
    drafted = ids(run(make_engine(device=device), BATCH, seed=7, **sampling))
    assert drafted == ids(run(make_engine(device=device, **PLAIN), BATCH, seed=7, **sampling))
    assert drafted != ids(run(make_engine(device=device), BATCH))


def test_sampling_with_drafts_keeps_the_target_distribution():
    """The tested token is the second, which is the first that a draft can supply."""
    engine = make_engine(max_num_seqs=128, num_blocks=2048)
    text = "What would you change first in billing?"
    lead = ids(run(engine, [chat(text)], max_tokens=120))[0]
    (path,) = run(engine, [chat(text)], max_tokens=120, logprobs=20)
    at = next(
        n for n in range(2, len(path)) if path[n].logprob < -0.5 < -0.01 < path[n - 1].logprob
    )
    prompt, target = chat(text) + lead[: at - 1], dict(path[at].top)
    sequences = [
        Sequence(list(prompt), Sampling(max_tokens=3, temperature=1.0, seed=n)) for n in range(800)
    ]
    before = engine.scheduler.counters.accepted_by_position[0]
    engine.generate(sequences)
    drawn = Counter(s.reply[1] for s in sequences if s.reply[0] == lead[at - 1])
    accepted = engine.scheduler.counters.accepted_by_position[0] - before
    assert 50 < accepted < 750
    total = drawn.total()
    expected = {t: total * torch.tensor(p).exp().item() for t, p in target.items() if p > -4}
    *common, rarest = expected  # The tail joins the rarest cell.
    observed = [drawn[token] for token in common]
    wanted = [expected[token] for token in common]
    assert common and rarest
    assert (
        chisquare([*observed, total - sum(observed)], [*wanted, total - sum(wanted)]).pvalue > 0.01
    )


def test_random_numbers_are_uniform_over_counters_and_over_seeds():
    steps, zero = torch.arange(20000), torch.tensor(0)
    for values in (uniform(zero, steps), uniform(steps, zero)):
        assert values.min() > 0 and values.max() < 1
        assert chisquare(torch.histc(values, 50, 0, 1).double()).pvalue > 0.01


def test_min_tokens_holds_off_the_end():
    (free,) = run(make_engine(), BATCH[:1], max_tokens=300)
    (held,) = run(make_engine(), BATCH[:1], max_tokens=300, min_tokens=len(free) + 10)
    assert len(free) < 200 and len(held) >= len(free) + 10
