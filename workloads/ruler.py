"""A prompt that is grown to exact lengths, by the server's own count of its tokens."""

from collections.abc import Generator
from random import Random

from msgspec.structs import replace

from workloads import probes
from workloads.text import codewords
from workloads.text.prose import filler
from workloads.types import OVERLONG, Outcome, Plan, Reply, Request

PADS = (" the", " and", " for")  # One token each in any vocabulary of words.
MOST_PADS = 48


class Ruler:
    """Prose brings it near a length, and pads of one token each make up the rest."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan, self._rng = plan, Random(f"{plan.seed}/sweep/{name}")
        self._word = codewords.draw(self._rng)
        self._body = codewords.plant(self._word) + "\n\nNotes:"
        self._chars_a_token = probes.PROSE_SHARE / plan.profile.tokens_per_char
        self._pads: tuple[str, ...] = PADS
        self.length = 0  # Of the last prompt, as the server counted it.
        self.stuck = False  # The server refused it, cut it, or gives no count.

    def start(self) -> Generator[Request, Reply, None]:
        yield from self._send("", 0, "sweep")
        before = self.length
        yield from self._send(self._padding(2), before + 2, "sweep")
        if self.length > before + 4:  # A token a byte, or nearly.
            self._pads = ("a", "e", "t")

    def approach(self, target: int) -> Generator[Request, Reply, None]:
        """To a little below `target`, in steps that keep the server answering."""
        rate = self._plan.profile.prefill_rate or 100
        step = min(self._plan.turn_tokens, 4096 if rate < 40_000 else 32768)
        while not self.stuck and (gap := target - self.length) > MOST_PADS:
            tokens, before = min(step, 0.9 * gap - 12), self.length
            more = " " + filler(self._rng, int(tokens * self._chars_a_token)).rpartition(" ")[0]
            yield from self._send(more.rstrip(), before + int(tokens), "sweep")
            if self.length > before:
                self._chars_a_token = len(more) / (self.length - before)

    def reach(self, target: int, tokens: int | None = None) -> Generator[Request, Reply, None]:
        yield from self.approach(target)
        if not self.stuck and target >= self.length:
            yield from self._send(self._padding(target - self.length), target, "sweep", tokens)

    def overshoot(self, target: int) -> Request:
        """A request that may not fit. It need not have been approached, as it is not read."""
        gap = target - self.length
        more = self._padding(gap) if gap <= MOST_PADS else self._padding(16) * (gap // 16 + 1)
        request = self._request(self._body + more, target, OVERLONG, 1)
        return replace(request, logprobs=0)

    def _padding(self, count: int) -> str:
        return "".join(self._rng.choices(self._pads, k=max(0, count)))

    def _request(self, body: str, length: int, tag: str, tokens: int | None) -> Request:
        request = probes.ask_for(self._plan.profile, self._word, body, tag)
        room = max(1, self._plan.context - length - 2 * MOST_PADS * (tokens is None))
        allowed = tokens or min(request.max_tokens, room)
        expect = request.expect if allowed >= request.max_tokens else ""
        estimate = length or request.prompt_estimate
        return replace(request, max_tokens=allowed, expect=expect, prompt_estimate=estimate)

    def _send(
        self, more: str, length: int, tag: str, tokens: int | None = None
    ) -> Generator[Request, Reply, None]:
        self._body += more
        reply = yield self._request(self._body, length, tag, tokens)
        counted = reply.prompt_tokens or length or probes.size(self._plan.profile, self._body)
        grew = counted > self.length or len(more) < 40
        self.stuck = reply.outcome is not Outcome.COMPLETED or not grew
        self.length = counted
