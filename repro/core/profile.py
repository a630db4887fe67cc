"""What the preflight has learned about a server."""

from msgspec import Struct


class Profile(Struct, kw_only=True):
    """Only the preflight writes it. None means that the server did not show the value."""

    dialect: str = "openai"
    model: str = ""
    owner: str = ""  # What /v1/models gives as the model's `owned_by`.
    models: list[str] = []  # Every model that the server lists.
    # Each LoRA adapter that it lists, as the body fields that select it.
    adapters: list[dict[str, object]] = []
    chat: bool = True  # It is False where only raw completions work, as without a chat template.
    context_limit: int | None = None
    tools: bool = False
    logprobs: int = 0  # The number of top logprobs that it gives in a chat.
    raw_logprobs: int = 0  # The number that it gives in a raw completion.
    raw: bool = False  # It has raw completions.
    # How a reply is continued exactly: "ids" (all token ids), "mixed" (text, then ids) or "text".
    continues: str = "text"
    reasons_first: bool = False
    reasoning_tokens: int = 0  # Allow this many before the answer to an easy question.
    no_reasoning: dict[str, object] = {}  # The fields that switch reasoning off.
    cold_switch: str | None = None  # The field that bypasses the prefix cache.
    hits_from: str | None = None  # What proves a cache hit: "usage" or "metrics".
    cache_block: int | None = None  # Cache hits are multiples of it. It is None if none was seen.
    cache_tokens: int | None = None  # The size of the KV cache.
    prompt_cache_mib: int = 0  # The host memory that it may fill with cached prompts.
    batch_limit: int | None = None
    # A hybrid model may save its state only every so many tokens of a reply.
    decode_cache_block: int | None = None
    replicas: int = 1  # The engines behind the one address, each with its own prefix cache.
    prefill_chunk: int | None = None
    streams: bool = False  # Tokens come as they are generated, and not all at the end.
    running_counts: bool = True  # It takes its dialect's fields for token counts in every chunk.
    system_role: bool = True
    length_field: str = "max_tokens"
    refused_fields: list[str] = []  # These optional fields are left out of every body.
    # The features that were tried and did not work, each with what happened.
    not_working: dict[str, str] = {}
    tokens_per_char: float = 0.35
    prefill_rate: float | None = None  # Tokens a second, for an isolated request.
    decode_rate: float | None = None
