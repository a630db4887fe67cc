"""How long a prompt may rightly keep a server silent."""

from analysis.record import Ended, Started

ATTENTION_TOKENS = 16384  # The prompt length at which a token is taken to cost double.
TELLING_TOKENS = 4096  # A shorter prefill says little about a long one.
MAX_CONVERSATIONS = 20_000


class PrefillCost:
    """What a prompt token costs at a given length: a cautious guess, until replies show better."""

    def __init__(self) -> None:
        self._ease = 1.0  # The best cost seen, as a share of the guess. Queueing only adds.
        self._added: dict[int, int] = {}  # By request: the tokens that its parent did not have.
        self._sizes: dict[int, int] = {}  # By conversation.

    def seconds_a_token(self, length: float, rate: float) -> float:
        return max(1, self._ease * (1 + length / ATTENTION_TOKENS)) / rate

    def feed(self, item: Started | Ended, rate: float | None) -> None:
        if isinstance(item, Started):
            size = item.request.prompt_estimate
            self._added[item.id] = size - self._sizes.pop(item.conversation, size)
            self._sizes[item.conversation] = size
            if len(self._sizes) > MAX_CONVERSATIONS:
                del self._sizes[next(iter(self._sizes))]
            return
        reply, added = item.reply, self._added.pop(item.id, 0)
        if not (rate and reply.prompt_tokens and reply.chunk_ms):
            return
        if reply.cached_tokens is not None:
            added = reply.prompt_tokens - reply.cached_tokens
        if added >= TELLING_TOKENS:
            guess = added * (1 + reply.prompt_tokens / ATTENTION_TOKENS) / rate
            self._ease = min(self._ease, reply.chunk_ms[0] / 1000 / guess)
