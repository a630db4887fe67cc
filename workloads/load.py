"""The background load that keeps a server busy, sized from its measured capacity."""

from collections.abc import Generator
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.reply import Outcome, Reply
from repro.core.request import NEIGHBOUR, Request
from repro.workloads import pairs
from repro.workloads.kit import probes
from repro.workloads.kit.prompt_pool import PromptPool
from repro.workloads.plan import Plan, Session

LEAST_CLIENTS, MOST_CLIENTS = 2, 256
STEP, LEAST_GAIN = 4, 1.3  # Four times the clients must give this many times the tokens a second.
SLOW_STEP_MS = 1500  # After a step that took this long, no larger one is tried.
MEASURING_SECONDS, REPLY_SECONDS = 0.1, 1.5  # Replies are sized to take about this long.
LEAST_TOKENS, MOST_TOKENS = 8, 512
FEATURE_PAUSE = 0.05
# A server is wide if a full batch gives this many times the tokens a second of a single request.
WIDE_GAIN = 6
LONGEST_STEADY_REPLY = 1024
CHECKED_SHARE = 1 / 8  # Logprobs cost both sides time, so only these replies have a reference.


@dataclass
class Capacity:
    clients: int = 1
    tokens_a_second: float = 0

    def is_wide(self, profile: Profile) -> bool:
        return 0 < WIDE_GAIN * (profile.decode_rate or 0) <= self.tokens_a_second

    @property
    def reply_tokens(self) -> int:
        tokens = REPLY_SECONDS * self.tokens_a_second / self.clients
        return int(min(MOST_TOKENS, max(LEAST_TOKENS, tokens)))


def _filler(plan: Plan, rng: Random, tokens: int) -> Request:
    tokens = min(tokens, plan.context // 8)
    request = probes.long_reply(plan.profile, rng, "load", probes.LONG_REPLY_TOKENS)
    request = replace(request, max_tokens=tokens, logprobs=0, expect="")
    sampled = probes.with_params(request, {"temperature": 0.7, "seed": rng.getrandbits(31)})
    return probes.full_length(plan.profile, sampled)


def measure(plan: Plan, found: Capacity) -> Generator[list[Session], None, None]:
    """Yields ever larger waves while they raise the throughput, and fills in `found`."""
    rng, rate = Random(f"{plan.seed}/capacity"), plan.profile.decode_rate or LEAST_TOKENS
    most = plan.at_once(min(MOST_CLIENTS, plan.profile.batch_limit or MOST_CLIENTS))
    tokens = int(min(MOST_TOKENS, max(LEAST_TOKENS, MEASURING_SECONDS * rate)))
    replies: list[Reply] = []

    def client() -> Session:
        replies.append((yield _filler(plan, rng, tokens)))

    while found.clients < most:
        clients = min(most, STEP * found.clients)
        replies.clear()
        yield [client() for _ in range(clients)]
        slowest = max([1, *(ms for reply in replies for ms in reply.chunk_ms[-1:])])
        throughput = 1000 * sum(reply.generated for reply in replies) / slowest
        if throughput < LEAST_GAIN * found.tokens_a_second:
            break
        found.clients, found.tokens_a_second = clients, throughput
        if slowest > SLOW_STEP_MS:
            break
    found.clients = plan.at_once(max(LEAST_CLIENTS, found.clients))


def background(plan: Plan, capacity: Capacity, pool: PromptPool) -> list[Session]:
    def client(number: int) -> Session:
        rng = Random(f"{plan.seed}/load/{number}")
        while True:
            if rng.random() < CHECKED_SHARE:
                yield replace(pool.draw(), tag=NEIGHBOUR)
            else:  # Lengths vary, so that requests join and leave the batch at every step.
                yield _filler(plan, rng, round(capacity.reply_tokens * rng.uniform(0.5, 1.5)))

    def with_features(number: int) -> Session:
        """These requests are short, and the pause keeps them from taking all the harness's time."""
        for request in pairs.endless(plan, Random(f"{plan.seed}/load/{number}")):
            yield replace(request, wait=FEATURE_PAUSE)
        yield from client(number)

    every = 4 if capacity.clients > 16 else 2
    return [(client if (n + 1) % every else with_features)(n) for n in range(capacity.clients)]


def steady(
    plan: Plan, capacity: Capacity, pool: PromptPool, number: int, seconds: float
) -> Session:
    """One client of a batch that stays full for `seconds`, with hardly a prefill to slow it.

    Its replies are sized to end with that time, so that the batch does not thin out slowly.
    """
    rng, rate = Random(f"{plan.seed}/steady/{number}"), capacity.tokens_a_second / capacity.clients
    while (tokens := int(min(LONGEST_STEADY_REPLY, rate * seconds))) >= LEAST_TOKENS:
        if rng.random() < CHECKED_SHARE:
            request = replace(pool.draw(), tag=NEIGHBOUR)
        else:
            request = _filler(plan, rng, tokens)
        reply = yield request
        if reply.outcome is not Outcome.COMPLETED or not reply.chunk_ms:
            return
        seconds -= max(1, reply.chunk_ms[-1]) / 1000
