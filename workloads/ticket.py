"""Sends a ticket's requests: first as they were, and then repeated, cached and beside others."""

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.request import Request
from repro.workloads.files.request_bodies import fitted
from repro.workloads.kit import probes
from repro.workloads.kit.prompt_pool import PromptPool
from repro.workloads.plan import Plan, Session, Waves

WORKLOAD = "ticket"
TRIES = 3
# The tag of each try, and how the verdict tells of it.
WORDS = {
    "as_it_was": "at the first try",
    "repeated": "when it was repeated",
    "cached": "when it was repeated on a warm cache",
    "beside": "beside other traffic",
}


def _session(requests: list[Request], profile: Profile, tag: str, times: int = 1) -> Session:
    sent = [replace(fitted(each, profile), tag=tag, cold=tag == "repeated") for each in requests]
    return probes.sequential(sent * times)


def as_it_was(requests: list[Request], profile: Profile) -> Session:
    """Many a ticket needs a second try, and the preflight could meet the same fault before that."""
    yield from _session(requests, profile, "as_it_was")
    yield from _session(requests, profile, "cached")


def waves(requests: list[Request], rounds: int, plan: Plan) -> Waves:
    profile, pool = plan.profile, PromptPool(plan, "other traffic", 3)
    yield [pool.references()]
    for _ in range(rounds):
        yield [_session(requests, profile, "repeated", TRIES)]
        yield [_session(requests, profile, "cached", TRIES)]
        for copies in (1, 2, 1):
            others = range(plan.concurrency - copies)
            yield [
                *(probes.sequential([pool.draw(), pool.draw()]) for _ in others),
                *(_session(requests, profile, "beside") for _ in range(copies)),
            ]
