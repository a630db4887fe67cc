"""The harmless controls move logprobs, and only as far as they say."""

from tests.engine.helpers import ROUNDING, gap, ids, make_engine, questions, run

BATCH = questions(2)
FIRST_TOKEN = {"max_tokens": 1, "logprobs": 5}


def test_numeric_noise_differs_by_boot_and_by_batch_shape(device):
    def noisy(seed, prompts):
        engine = make_engine(["numeric-noise"], device=device, seed=seed)
        return run(engine, prompts, **FIRST_TOKEN)[:1]

    first = noisy(1, BATCH[:1])
    assert ROUNDING < gap(first, run(make_engine(), BATCH[:1], **FIRST_TOKEN)) <= 0.12
    assert gap(noisy(1, BATCH[:1]), first) == 0
    assert gap(noisy(2, BATCH[:1]), first) > ROUNDING
    assert gap(noisy(1, BATCH), first) > ROUNDING


def test_cache_drift_is_alike_on_prompt_text_and_on_generated_text(device):
    engine = make_engine(["cache-drift"], device=device)
    cold = run(engine, BATCH[:1], logprobs=5)
    assert gap(cold, run(make_engine(), BATCH[:1], logprobs=5)) < ROUNDING
    for prompt in (BATCH[0], BATCH[0] + ids(cold)[0][:35]):
        warm, again = (run(engine, [prompt], **FIRST_TOKEN) for _ in range(2))
        assert ROUNDING < gap(warm, run(make_engine(), [prompt], **FIRST_TOKEN)) <= 0.08
        assert gap(again, warm) < ROUNDING
