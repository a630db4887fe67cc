"""Sends more live context than the KV cache holds, so that the server must evict and preempt."""

import math
from random import Random

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.request import Request
from repro.workloads import pairs
from repro.workloads.features import by_name
from repro.workloads.kit import probes
from repro.workloads.plan import Plan, Session, Waves

OVERFILL = 1.3
HELD_SHARE = 0.88  # Of that text, this share is in the requests with long replies.
# A wave may cost this much prefill, or a tenth of the soak's age if that is more.
PREFILL_SECONDS = 4
# A wave may cost this many times more, if that is what it takes to overfill the cache.
OVERFILL_ALLOWANCE = 6
# Until then the allowance is smaller, so that the other workloads get their turn.
FIRST_ROUND_SECONDS = 120
REPLY_TOKENS = 192
USUAL_CHUNK, TOKENS_A_STEP = 8192, 4  # With drafts, a reply gains up to this many tokens a step.
LONGEST_SHARE = 0.8  # Of the context, for one prompt.
USUAL_LIMIT = 256
CHURNED_ROUNDS, CHURNED_CONTEXT = 6, 8192  # A small shared pool is overfilled this many times.
OPENING_TOKENS = 512  # Only so much of each prompt is its own text, since text is slow to make.


def _rate(profile: Profile) -> float:
    """It is rounded, so that noise in its measurement seldom changes what a seed plans."""
    return float(2 ** math.floor(math.log2(max(profile.prefill_rate or 0, 32))))


def shortfall(profile: Profile, tried: bool) -> str | None:
    """Says what it would take to fill the cache, if the soak cannot have done so."""
    if not (size := profile.cache_tokens):
        return None
    batch, context = profile.batch_limit or USUAL_LIMIT, profile.context_limit or size
    if size > LONGEST_SHARE * batch * context:
        return (
            f"The KV cache of {size:,} tokens cannot be filled by {batch:,} requests of "
            f"{context:,} tokens. To test preemption, give the server a smaller cache."
        )
    return None if tried else (
        f"The KV cache of {size:,} tokens was never filled. That takes up to "
        f"{OVERFILL * size / _rate(profile):,.0f} s of prefill, and `--workload pressure` does it."
    )  # fmt: skip


def waves(plan: Plan) -> Waves:
    profile, rng = plan.profile, Random(f"{plan.seed}/pressure")
    affordable = _rate(profile) * max(PREFILL_SECONDS, plan.age / 10)
    # If the server does not state the cache's size, its slots may share just one context's worth.
    sizes = [profile.cache_tokens] if profile.cache_tokens else [plan.context, 5 * plan.context]
    most = affordable * (OVERFILL_ALLOWANCE if plan.age > FIRST_ROUND_SECONDS else 2)
    totals = [OVERFILL * n for n in sizes if plan.patient or OVERFILL * n <= most]
    for total in totals or ([] if profile.cache_tokens or plan.slow else [affordable]):
        yield _overfill(plan, rng, total)
    if totals and totals[0] <= OVERFILL * CHURNED_CONTEXT and not plan.slow:
        yield [_churn(plan, Random(rng.random()), totals[0]) for _ in range(plan.at_once(4))]


def _overfill(plan: Plan, rng: Random, total: float) -> list[Session]:
    """Long replies alone overfill the cache, since a server only preempts those that grow in it.

    The first of them must still be running when the last prompt has been prefilled. A few short
    requests arrive while the others hold the cache.
    """
    profile, held = plan.profile, total * HELD_SHARE
    holders = max(2, math.ceil(held / min(0.45 * plan.context, 4096)))
    holders = plan.at_once(min(holders, profile.batch_limit or USUAL_LIMIT))
    clients = plan.at_once(holders + max(1, holders // 6))
    steps = total / (profile.prefill_chunk or USUAL_CHUNK)
    tokens = max(REPLY_TOKENS // (3 if plan.slow else 1), int(OVERFILL * TOKENS_A_STEP * steps))
    each = min(LONGEST_SHARE * plan.context / 1.1, held / holders)
    shared = probes.prose(profile, rng, 1.1 * each)
    sessions = []
    for client in range(clients):
        length = each * rng.uniform(0.9, 1.1)
        own, request = min(length, OPENING_TOKENS), None
        if client >= holders and (client - holders) % 2 == 0:
            request = replace(probes.recall(profile, rng, "pressure", own), wait=0.05)
        elif client >= holders:
            request = pairs.request_with_one_of(plan, rng, by_name(), own)
        if request is None:
            request = probes.long_reply(
                profile, rng, "pressure", min(tokens, plan.context // 8), own
            )
            request = probes.full_length(profile, request)
        more = shared[: int(len(shared) * (length - own) / (1.1 * each))].rpartition(" ")[0]
        sessions.append(probes.sequential([_lengthened(request, more)]))
    return sessions


def _lengthened(request: Request, more: str) -> Request:
    """Puts more text before the prompt's last paragraph, which holds its question."""
    start, gap, question = (probes.text_of(request) or "").rpartition("\n\n")
    return probes.with_text(request, f"{start} {more}{gap}{question}") if more and gap else request


def _churn(plan: Plan, rng: Random, total: float) -> Session:
    """Prompts of all sizes come and go, so that the cache runs out in the middle of anything."""
    for _ in range(CHURNED_ROUNDS):
        length = min(0.7 * plan.context, total * rng.uniform(0.03, 0.5))
        yield replace(probes.long_reply(plan.profile, rng, "pressure", 16, length), logprobs=0)
