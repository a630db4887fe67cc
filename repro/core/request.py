"""A request as a workload plans it, before it is encoded for a particular server."""

from typing import Any

from msgspec import Struct

Json = dict[str, Any]

# The checks act on these tags. Any other tag only names a request's part in its workload.
PROBE = "probe"  # It tries a feature that the server is free to lack.
OVERLONG = "overlong"  # It is at or past the context limit, so the server may refuse or cut it.
CANARY = "canary"  # It is sent alone throughout a boot, and compared with its first reply.
PARITY = "parity"  # It is sent alone, and compared with the same request in other boots.
STALL = "stall"  # It is a long prompt, or a reply that decodes while one is admitted.
NEIGHBOUR = "neighbour"  # It is a plain request that runs beside one with features.
VARIED = "varied"  # It has valid but made-up values, so its reply may rightly be odd.
STILL_THERE = "still_there"  # It asks, after a fault, whether the server still serves.

# The record gives these as the workload of the requests that the harness sends for its own ends.
HARNESS_WORKLOADS = ("preflight", "canary", "control")
# Servers take the limit on a reply's length under any of these names.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens")
LIMIT_FIELDS = (*LENGTH_FIELDS, "min_tokens")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, EMBEDDINGS = "/v1/responses", "/v1/messages", "/v1/embeddings"


class Request(Struct, kw_only=True, omit_defaults=True):
    """A chat request, or with `prompt` a raw completion."""

    max_tokens: int  # With 0, the server decides.
    messages: list[Json] = []
    prompt: str | list[Any] | None = None  # A list holds token ids, texts or both.
    tools: list[Json] = []
    params: Json = {}  # Further fields of the body, such as temperature and seed.
    stream: bool = True
    endpoint: str = ""  # A route. Left empty, it follows from whether there is a `prompt`.
    logprobs: int = 0  # The number of top logprobs to ask for at each position.
    cold: bool = False  # Bypass the prefix cache, where the server has a way to.
    verbatim: bool = False  # `params` is the whole rest of the body, and nothing is added to it.

    # These are never sent to the server.
    tag: str = ""  # The request's part in its workload, such as "compaction".
    prompt_estimate: int = 0  # In tokens. It stands in until the server gives its own count.
    code_word: str = ""  # The one that was planted in this conversation.
    expect: str = ""  # The right answer, where there is one.
    metered: bool = False  # The server's metrics are read after it, and put into its reply.
    features: list[str] = []  # The names of the optional features that were added to it.
    level: int = 0  # Its metrics are tabulated under this concurrency.

    # These say when it is sent, and when the client disconnects.
    wait: float = 0  # Seconds to pause before sending.
    not_before: float = 0  # Seconds from the start of its wave.
    hang_up_ms: int | None = None  # Disconnect this long after sending.
    hang_up_chunks: int | None = None  # Disconnect once this many chunks of output have come.

    @property
    def greedy(self) -> bool:
        return bool(self.params.get("temperature") == 0)

    @property
    def is_trial(self) -> bool:
        """Whether it is a step in the trial of one feature."""
        return self.verbatim and bool(self.features)


def reply_limit(body: Json) -> int:
    """The most tokens that a body asks for in each choice, or 0 if it sets no limit."""
    return max(n if isinstance(n := body.get(name), int) else 0 for name in LIMIT_FIELDS)


def choice_count(body: Json) -> int:
    each, prompt = body.get("n"), body.get("prompt")
    prompts = sum(not isinstance(p, int) for p in prompt) if isinstance(prompt, list) else 1
    return max(1, prompts) * max(1, each if isinstance(each, int) else 1)
