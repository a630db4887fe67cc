"""Disconnects requests in the queue, in prefill and in decode, and watches those that follow."""

from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from repro.core.request import Request
from repro.workloads.kit import probes
from repro.workloads.kit.prompt_pool import PromptPool
from repro.workloads.plan import Plan, Session, Waves

ROUNDS, RACES = 3, 100
# It is small, because some servers finish a request after its client has left.
ABANDONED_TOKENS = 96


def waves(plan: Plan) -> Waves:
    pool, rng = PromptPool(plan, "cancel", 5), Random(f"{plan.seed}/cancel")
    each = 1 if plan.slow else 3

    def clients(count: int, make: Callable[[Plan, Random], Request]) -> Waves:
        """Follows each disconnect by a probe, since it may harm the request that takes its
        place."""
        pairs = [[(make(plan, rng), pool.draw()) for _ in range(each)] for _ in range(count)]
        yield [probes.sequential([r for pair in client for r in pair]) for client in pairs]

    yield [pool.references()]
    for _ in range(ROUNDS):
        yield from clients(1, in_decode)
        yield from clients(plan.at_once(3), in_decode)
        yield from clients(plan.at_once(2), _in_prefill)
        if not plan.gentle:
            yield from _while_queued(plan, pool, rng)
        yield from clients(1, _unstreamed)
    if not plan.under_load:
        yield [_back_to_back(plan, rng)]


def _back_to_back(plan: Plan, rng: Random) -> Session:
    """The next request races with the end of the one that was left, so it takes many tries."""
    for _ in range(RACES // (10 if plan.slow or plan.gentle else 1)):
        yield in_decode(plan, rng)
        yield replace(probes.long_reply(plan.profile, rng, "cancel", probes.FEW_TOKENS), logprobs=0)


def in_decode(plan: Plan, rng: Random) -> Request:
    request = probes.long_reply(plan.profile, rng, "cancel_decode", ABANDONED_TOKENS)
    request = replace(request, max_tokens=ABANDONED_TOKENS, logprobs=0)
    return replace(probes.full_length(plan.profile, request), hang_up_chunks=rng.randint(1, 6))


def _in_prefill(plan: Plan, rng: Random) -> Request:
    length = min(plan.context / 3, plan.turn_tokens / 6, 3000)
    request = probes.long_reply(plan.profile, rng, "cancel_prefill", 16, length)
    seconds = rng.uniform(0.1, 0.7) * length / (plan.profile.prefill_rate or 1000)
    return replace(request, logprobs=0, hang_up_ms=max(1, round(1000 * seconds)))


def _unstreamed(plan: Plan, rng: Random) -> Request:
    seconds = rng.uniform(0.1, 0.4) * ABANDONED_TOKENS / (plan.profile.decode_rate or 100)
    request = replace(in_decode(plan, rng), tag="cancel_unstreamed", hang_up_chunks=None)
    return replace(request, stream=False, hang_up_ms=max(1, round(1000 * seconds)))


def _while_queued(plan: Plan, pool: PromptPool, rng: Random) -> Waves:
    """Sends more than one batch holds. Most disconnect in the queue, and the rest are probes."""
    count = plan.at_once(min(48, (plan.profile.batch_limit or 16) + 4) if not plan.slow else 8)
    requests = [
        replace(in_decode(plan, rng), tag="cancel_queued", hang_up_ms=rng.randint(5, 150))
        if number % 4
        else pool.draw()
        for number in range(count)
    ]
    yield [probes.sequential([request]) for request in requests]
