"""`cache_miss`: a prompt that was just sent is not cached, where others of its size were."""

from functools import partial

from msgspec.structs import replace

from repro.analysis.checks.base import CROWDED, Check, FaultKind, Severity, Verdict
from repro.analysis.checks.reproduction import (
    RecordedFault,
    Reproduction,
    Server,
    UncheckableError,
    expect,
    next_round,
)
from repro.analysis.oracles.follow_up import FollowUp, Impact, Priority, again, ask
from repro.analysis.thresholds import LEAST_MISSES, MISS_SECONDS, MOST_MISSES, USUAL_HITS
from repro.core.exchange import Exchange
from repro.core.profile import Profile
from repro.core.request import Json
from repro.workloads.features import used_in
from repro.workloads.kit import probes

CONTROL_SECONDS = 3  # A prompt that takes longer to prefill is not followed up.


def tries_for(length: int, profile: Profile) -> int:
    seconds = length / (profile.prefill_rate or 100) + probes.FEW_TOKENS / (
        profile.decode_rate or 5
    )
    affordable = min(MOST_MISSES, int(MISS_SECONDS / seconds))
    return max(LEAST_MISSES, affordable, 2 * profile.replicas + 1)


def misses(cached: int | None, shared: int, block: int) -> bool:
    """The last block of a shared prefix cannot hit, and speculative decoding may cost one more."""
    return cached is not None and cached < (shared - 2 * block - 8) / 2


async def find_cache_miss(server: Server, canary: Json, block: int, tries: int) -> str | None:
    async def hits() -> bool:
        for _ in range(tries):  # Behind a balancer, each replica misses once.
            reply = expect(await server.send(canary))
            if reply.cached_tokens and not misses(
                reply.cached_tokens, reply.prompt_tokens or 0, block
            ):
                return True
        return False

    if not await hits():
        raise RuntimeError("a repeated prompt does not hit the cache to begin with")
    while await next_round(server):
        if not await hits():
            return "a prompt that was just sent is not cached, though it was before these requests"
    return None


class CacheMiss(Check):
    """A repeated prompt misses the cache on every try, although prompts of its length have hit.

    Each replica behind a load balancer misses once. So the prompt is sent {LEAST_MISSES} to
    {MOST_MISSES} times, as {MISS_SECONDS} s allow, and more than twice for each replica that the
    server reports.
    """

    name = "cache_miss"
    kind = FaultKind(
        "cache_miss",
        rank=120,
        happened="The server's prefix cache failed to hit",
        grounds="The same prompt missed on more tries than replicas could explain.",
        severity=Severity.MILD,
        seen_late=True,
    )

    def boot(self) -> None:
        self._hits = self._cleared = 0
        self._shortest, self._longest = 1 << 62, 0  # Of the prompts that hit.
        self._crowded = False

    def _misses(self, exchange: Exchange, shared: int) -> bool:
        return misses(exchange.reply.cached_tokens, shared, self.profile.cache_block or 1)

    def review(self, exchange: Exchange) -> None:
        request, reply, parent = exchange.request, exchange.reply, exchange.parent
        length = reply.prompt_tokens
        if not (length and parent and exchange.completed and parent.completed) or request.cold:
            return
        if reply.cached_tokens is None or not (shared := _shared(parent, exchange)):
            return
        if request.is_trial or not all(feature.cacheable for feature in used_in(request)):
            return
        self._crowded |= exchange.foreign_traffic
        if not self._misses(exchange, shared):
            # Only exact repeats count, since the controls are exact repeats too.
            if exchange.hit and parent.key == exchange.key:
                self._hits += 1
                self._shortest = min(self._shortest, length)
                self._longest = max(self._longest, length)
            return
        # A longer prompt may not fit the cache, and a shorter one may not be worth keeping.
        usual = self._hits >= USUAL_HITS and self._shortest <= length <= 1.25 * self._longest
        cheap = length / (self.profile.prefill_rate or 100) < CONTROL_SECONDS
        # Some misses are normal and hit at the next try, so only a few are followed up.
        due = self._cleared < 3 or exchange.number % 16 == 0
        if usual and cheap and due and not exchange.foreign_traffic:
            self.follow_ups.open(
                self.name, exchange, self._follow_up(exchange, length), Priority.SUSPECT
            )

    def _follow_up(self, subject: Exchange, length: int) -> FollowUp:
        request = replace(again(subject), max_tokens=probes.FEW_TOKENS, logprobs=0)
        tries = tries_for(length, self.profile)
        for attempt in range(1, tries + 1):
            retry = yield from ask(f"the same again, {attempt}", request)
            if retry.foreign_traffic or not self._misses(retry, length):
                self._cleared += 1
                return
        words = (
            f"A prompt of {length:,} tokens had {retry.reply.cached_tokens:,} of them cached, "
            f"though it had just been sent. {self._hits} prompts of {self._shortest:,} to "
            f"{self._longest:,} tokens had hit before."
        )
        self.report(subject, words, "repeat not cached", impact=Impact(None, tries, tries))

    def otherwise(self) -> tuple[Verdict, str]:
        if self._crowded:
            return Verdict.UNKNOWN, CROWDED
        if self._hits < USUAL_HITS:
            shown = self.profile.hits_from
            return (
                Verdict.UNKNOWN,
                "too few repeats hit the cache" if shown else "hits are not reported",
            )
        return Verdict.PASS, f"{self._hits:,} repeats hit, and no prompt missed time after time"

    @classmethod
    def reproduction(cls, fault: RecordedFault) -> Reproduction:
        subject, profile = fault.subject, fault.profile
        if profile.hits_from != "usage":
            raise UncheckableError("its replies do not say what was cached")
        canary = fault.canary(replace(subject.request, max_tokens=probes.FEW_TOKENS))
        tries = tries_for(subject.reply.prompt_tokens or 0, profile)
        return Reproduction(
            "After these requests, a repeated prompt no longer hits the cache.",
            partial(find_cache_miss, canary=canary, block=profile.cache_block or 1, tries=tries),
            reads=("usage",),
            controls=1 + tries,
        )


def _shared(parent: Exchange, child: Exchange) -> int:
    """Estimates how many of the child's first tokens the parent has just put in the cache."""
    before, after = parent.request, child.request
    if before.cold or before.code_word != after.code_word or not before.code_word:
        return 0
    if parent.key == child.key or len(after.messages) > len(before.messages) > 0:
        return parent.reply.prompt_tokens or 0
    grown = (child.reply.prompt_tokens or 0) - (parent.reply.prompt_tokens or 0)
    return max(0, (parent.reply.prompt_tokens or 0) - 32) if grown >= 0 else 0
