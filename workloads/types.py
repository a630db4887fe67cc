"""What a workload plans, what comes back, and what is known about the server."""

from collections.abc import Generator
from enum import StrEnum
from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Request(Struct, kw_only=True, omit_defaults=True):
    """A chat request, or with `prompt` a raw completion."""

    max_tokens: int
    messages: list[Json] = []
    prompt: str | list[int] | None = None
    tools: list[Json] = []
    params: Json = {}  # Further fields of the body, such as temperature and seed.
    stream: bool = True
    tag: str = ""  # The request's part in its workload, such as "compaction".
    prompt_estimate: int = 0  # In tokens; stands in until the server gives its own count.


class Outcome(StrEnum):
    """How an exchange ended on the wire. Whether that is a fault is for the checks to say."""

    COMPLETED = "completed"  # HTTP 200, read to its end.
    TOO_LONG = "too_long"  # Refused as longer than the context.
    BUSY = "busy"  # Refused as overload; worth sending again.
    REFUSED = "refused"  # Any other 3xx or 4xx.
    ERROR = "error"  # A 5xx, or an error object inside a 200.
    BROKEN = "broken"  # The connection failed.
    UNREACHABLE = "unreachable"  # Nothing listens on the port.
    CANCELLED = "cancelled"  # We hung up.


class ToolCall(Struct):
    id: str = ""
    name: str = ""
    arguments: str = ""


class Reply(Struct, kw_only=True, omit_defaults=True):
    """Filled in as the bytes arrive, so that a reply cut short keeps what it had."""

    outcome: Outcome
    status: int | None = None
    error: str | None = None
    retry_after: float | None = None
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    done_marker: bool = False  # The stream said `[DONE]`.
    malformed: str | None = None  # The first thing received that is not the protocol.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    token_ids: list[int] = []
    logprobs: list[float | None] = []
    chunk_ms: list[int] = []  # When each chunk with output came, from the request's start.

    @property
    def generated(self) -> int:
        """The server's count, else one token a chunk, which is a lower bound."""
        return self.completion_tokens or max(len(self.token_ids), len(self.chunk_ms))

    @property
    def reasoned(self) -> bool:
        """Then `max_tokens` proves nothing, as some servers do not count reasoning against it."""
        return bool(self.reasoning or self.reasoning_tokens)


class Profile(Struct, kw_only=True):
    """What the preflight learned. None means that the server did not show it."""

    dialect: str = "openai"
    model: str = ""
    chat: bool = True  # False where only raw completions work, as without a chat template.
    context_limit: int | None = None
    tools: bool = False
    logprobs: bool = False
    reasons_first: bool = False
    streams: bool = False  # Tokens come as they are made, and not all at the end.
    system_role: bool = True
    length_field: str = "max_tokens"
    refused_fields: list[str] = []  # Optional fields that are left out of every body.
    tokens_per_char: float = 0.35
    prefill_rate: float | None = None  # Tokens a second, alone.
    decode_rate: float | None = None


class Plan(Struct, kw_only=True, frozen=True):
    """All that a workload may depend on. Equal plans and equal replies give equal requests."""

    seed: str
    profile: Profile
    concurrency: int
    context: int  # Prompt plus reply stay within this many tokens.
    turn_tokens: int = 32768  # The most that one turn may add; less for a slow server.
    max_tokens: int | None = None  # The user's bound on a reply.


Script = Generator[Request, Reply, None]
"""One client's side of a conversation: it yields requests and is sent their replies."""
