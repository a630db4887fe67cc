"""A request whose client has left should stop, and free its place."""

from collections.abc import Generator
from functools import partial

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.reply import Reply
from repro.core.request import Json, Request
from repro.servers import named
from repro.workloads.features.feature import Feature, Group, Risk, Way
from repro.workloads.features.trial import BROKEN, UNTESTED, WORKS, Trial, limited
from repro.workloads.kit import probes

# The request that is left would run for about the first time, and must for the second.
WORK_SECONDS, LEAST_WORK_SECONDS = 10, 6
NOTICE_SECONDS = 4.5  # SGLang looks for a whole reply's closed connection every 4 seconds.
PAUSE_SECONDS, SETTLING_SECONDS = 0.25, 2.5
COUNTERS, LEAST_GAIN = ("steps", "generated_tokens"), 3  # Our own probe adds one or two.
MOST_SLOTS = 16  # Without metrics every slot has to be filled, which only works for so many.


def seconds_of(reply: Reply) -> float:
    return reply.chunk_ms[-1] / 1000 if reply.chunk_ms else 0


def seconds_until_free(probe: Json, idle: Reply, most: float) -> Generator[Json, Reply, float]:
    """Other requests keep coming meanwhile, as they would on a server in use."""
    seconds, last = 0.0, idle
    while seconds < most:
        reply = yield dict(probe, wait=PAUSE_SECONDS)
        seconds += PAUSE_SECONDS + seconds_of(reply)
        # A gauge that stays up while no counter moves is stuck, which is another fault.
        gains = [reply.metrics[n] - last.metrics.get(n, 0) for n in COUNTERS if n in reply.metrics]
        running = reply.metrics.get("running", 0) > idle.metrics.get("running", 0)
        if not running or max(gains, default=LEAST_GAIN) < LEAST_GAIN:
            break
        last = reply
    return seconds


def try_leaving(plain: Json, used: list[Json]) -> Trial:
    probe = dict(limited(plain, 1), metered=True)
    idle = yield probe
    usual, seen = seconds_of(idle), "running" in idle.metrics
    allowed = NOTICE_SECONDS + 5 * usual
    for again in (False, True):
        if again:  # The first request may still run, and would then hold up the second's probes.
            yield dict(probe, wait=SETTLING_SECONDS)
        leave = (
            {"chunks": 1}
            if used[0]["body"].get("stream")
            else {"seconds": round(0.1 + 2 * usual, 1)}
        )
        waited, waits = 0.0, []
        for request in used[:1] if seen else used:
            reply = yield dict(request, leave=leave)
            if reply.outcome == "completed":
                return UNTESTED, "the reply ended before it could be left"
            # A request that waits longer than the first did has found its slot still taken.
            waits.append(seconds_of(reply))
            waited = max(waits[-1] - waits[0], seconds_of((yield probe)))
            if waited > allowed:
                break
        seconds = max(waited, (yield from seconds_until_free(probe, idle, allowed)))
        if seconds < allowed:
            forced = {"ignore_eos", "min_tokens"} & set(used[0]["body"])
            return (WORKS, "") if forced else (UNTESTED, "a reply cannot be forced to run on")
    return BROKEN, f"A request went on for {seconds:.1f} s or more after its client had left"


def _ways(profile: Profile, stream: bool) -> list[Way] | str:
    rate = profile.decode_rate or 0
    tokens = int(min(WORK_SECONDS * rate, (profile.context_limit or 8192) - 256))
    if not rate or tokens < LEAST_WORK_SECONDS * rate / 2:
        return "no reply that fits the context runs for long enough"

    def way(request: Request) -> Request:
        long = replace(request, max_tokens=tokens, stream=stream)
        return probes.with_params(long, named(profile.dialect).full_length(tokens))

    return [way] * min(MOST_SLOTS, profile.batch_limit or MOST_SLOTS)


FEATURES = tuple(
    Feature(
        name,
        Group.STATE,
        partial(_ways, stream=stream),
        try_leaving,
        risk=Risk.STRESS,
        combines=False,
    )
    for name, stream in (("leaving a stream", True), ("leaving a whole reply", False))
)
