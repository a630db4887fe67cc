"""The part of the preflight that learns how the prefix cache shows, is cut, and is bypassed."""

import math
from collections.abc import Generator
from random import Random

from msgspec.structs import replace

from workloads.client.dialects import DIALECTS
from workloads.kit import probes
from workloads.types import PROBE, Outcome, Profile, Reply, Request, Script

SHORTEST = 48
LONGEST_SECONDS = 2  # Of prefill, for one prompt of the search.


def survey(profile: Profile, rng: Random, stated_block: int | None, largest: int) -> Script:
    """Send ever longer prompts twice, until one hits. Hybrid models' blocks reach 8,000 tokens."""
    largest = min(largest, max(4 * SHORTEST, int(LONGEST_SECONDS * (profile.prefill_rate or 0))))
    length = max(SHORTEST, 5 * (stated_block or 0) // 2)
    request, reply = yield from _twice(profile, rng, length if length <= largest else SHORTEST)
    # Some leave the count out where it is 0.
    may_tell = reply.cached_tokens is not None or profile.dialect in ("vllm", "sglang")
    while may_tell and not reply.cached_tokens and length < largest:
        if reply.chunk_ms and reply.chunk_ms[0] > 1000 * LONGEST_SECONDS / 2:
            break
        length = min(4 * length, largest)
        request, reply = yield from _twice(profile, rng, length)
    if reply.cached_tokens is None:
        profile.hits_from = None
    if reply.cached_tokens:
        profile.cache_block = yield from _block(profile, rng, reply, length, stated_block)
    yield from _find_cold_switch(profile, request, hit=bool(reply.cached_tokens))


def _twice(
    profile: Profile, rng: Random, length: float
) -> Generator[Request, Reply, tuple[Request, Reply]]:
    request = replace(
        probes.recall(profile, rng, PROBE, length), max_tokens=probes.FEW_TOKENS, expect=""
    )
    yield request
    return request, (yield request)


def _block(
    profile: Profile, rng: Random, first: Reply, length: int, stated: int | None
) -> Generator[Request, Reply, int]:
    block = first.cached_tokens or 1
    if stated and block % stated == 0:
        return stated
    for share in (1.5, 1.2):
        if block > 1 and (first.prompt_tokens or 0) - (first.cached_tokens or 0) > 1:
            _, reply = yield from _twice(profile, rng, share * length)
            block = math.gcd(block, reply.cached_tokens or 0)
        else:  # All but the last token hit, which may have been a block's edge by chance.
            _, reply = yield from _twice(profile, rng, length + 7)
            return math.gcd(block, reply.cached_tokens or 0)
    return block


def _find_cold_switch(profile: Profile, cached: Request, hit: bool) -> Script:
    """A switch is believed where a hit is seen to vanish, or on the word of a known dialect."""
    switches = DIALECTS[profile.dialect].cold_switches
    for switch in switches if hit or len(switches) == 1 else ():
        profile.cold_switch = switch
        reply = yield replace(cached, cold=True)
        if reply.outcome is Outcome.COMPLETED and not reply.cached_tokens:
            return
    profile.cold_switch = None
