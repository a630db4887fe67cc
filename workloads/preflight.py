"""Learns how to talk to a server, and how fast it is, before any traffic is planned."""

import json
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from repro.client.http import Client
from repro.core.profile import Profile
from repro.core.reply import Outcome, Reply
from repro.core.request import PROBE, STILL_THERE, Json, Request
from repro.servers import DIALECTS, recognise
from repro.workloads.kit import probes
from repro.workloads.kit.conversation import MESSAGE_TOKENS
from repro.workloads.text.prompts import TOOLS
from repro.workloads.text.templates import filler


@dataclass(frozen=True)
class StepFailure:
    reason: str
    deliberate: bool = True  # The server refused or ignored the feature, and did not break on it.


StepSession = Generator[Request, Reply, StepFailure | None]
Step = Callable[[], StepSession]


def failure_of(reply: Reply) -> StepFailure | None:
    if reply.outcome is Outcome.COMPLETED:
        return None
    said = " ".join((reply.error or "").split())[:200].rstrip(".")
    if reply.outcome in (Outcome.BROKEN, Outcome.UNREACHABLE, Outcome.CANCELLED):
        return StepFailure(f"the request got no answer ({said})", deliberate=False)
    refused = reply.outcome in (Outcome.REFUSED, Outcome.TOO_LONG)
    return StepFailure(f"the server answered HTTP {reply.status}: {said}", deliberate=refused)


QUESTION = "Explain in a few sentences how billing handles each invoice."
RAW_TEXT = "The billing service accepts each"
OPTIONAL_FIELDS = ("stream_options", "seed", "temperature")
CONTEXT_LIMIT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
LONGEST_CONTEXT = 1 << 25  # A greater limit stands for none.
QUICK_SECONDS = 0.5
ALTERNATIVES = (10, 5, 1)  # These values of `top_logprobs` are tried in turn.
NO_REASONING: tuple[Json, ...] = (
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"reasoning_effort": "none"},
)
LONGEST_REASONING = 512


async def identify(client: Client, served_model: str | None) -> Profile:
    """A first profile, from the server's pages alone."""
    listing = await client.get_json("/v1/models")
    entries = listing.get("data") if isinstance(listing, dict) else listing
    models = [m for m in entries if isinstance(m, dict)] if isinstance(entries, list) else []
    names = [str(model["id"])[:1000] for model in models[:1000] if "id" in model]
    name = served_model or next((n for n in names if "embed" not in n.lower()), "default")
    model = next((m for m in models if m.get("id") == name), models[0] if models else {})
    (_, front_page), (_, metrics) = await client.get("/"), await client.get("/metrics")
    limits = [model[key] for key in CONTEXT_LIMIT_FIELDS if type(model.get(key)) is int]
    dialect = recognise(model.get("owned_by"), front_page, metrics)
    limit = next((limit for limit in limits if 0 < limit <= LONGEST_CONTEXT), None)
    listing = await client.get_json(dialect.adapters_route) if dialect.adapters_route else models
    entries = (
        [each for each in listing if isinstance(each, dict)] if isinstance(listing, list) else []
    )
    adapters = list(filter(None, map(dialect.adapter_fields, entries[:1000])))
    return Profile(
        dialect=dialect.name,
        model=name,
        owner=str(model.get("owned_by") or "")[:100],
        models=names,
        adapters=adapters,
        context_limit=limit,
    )


def _ask(profile: Profile, text: str, tag: str, max_tokens: int = 8, **params: object) -> Request:
    return Request(
        messages=[{"role": "user", "content": text}],
        max_tokens=max_tokens,
        params={"temperature": 0, "seed": 0, **params},
        tag=tag,
        prompt_estimate=MESSAGE_TOKENS + round(len(text) * profile.tokens_per_char),
    )


def still_there(profile: Profile) -> Generator[Request, Reply, Reply]:
    return (yield _ask(profile, QUESTION, STILL_THERE))


def _shows_reasoning(reply: Reply) -> bool:
    hidden = reply.finish_reason == "length" and not reply.output
    return reply.reasoned or hidden or reply.text.lstrip().startswith("<think>")


def greet(profile: Profile) -> Generator[Request, Reply, Reply]:
    """Find a plain request that the server takes. Returns its reply, or the first refusal."""
    reply = first = yield _ask(profile, QUESTION, "greeting", 32)
    if reply.status in (400, 422) and DIALECTS[profile.dialect].running_counts:
        profile.running_counts = False  # A gateway may take only the standard `stream_options`.
        reply = yield _ask(profile, QUESTION, "greeting", 32)
    fallbacks = ["max_completion_tokens", *OPTIONAL_FIELDS, "chat"]
    while reply.outcome is Outcome.REFUSED and fallbacks and reply.status not in (401, 403):
        # Give up what the refusal names, else the likeliest of what is left.
        named = [name for name in fallbacks if name in (reply.error or "")]
        choice = named[0] if named else "chat" if reply.status in (404, 405) else None
        choice = choice or next((n for n in fallbacks if n != "max_completion_tokens"), None)
        if choice not in fallbacks:
            break
        fallbacks.remove(choice)
        if choice != "max_completion_tokens":
            feature = "chat completions" if choice == "chat" else f"`{choice}`"
            profile.not_working[feature] = (
                f"a plain request got HTTP {reply.status} until it was left out"
            )
        if choice == "chat":
            profile.chat = False
        elif choice == "max_completion_tokens":
            profile.length_field = choice
        else:
            profile.refused_fields.append(choice)
        reply = yield _ask(profile, QUESTION, "greeting", 32)
    profile.reasons_first = _shows_reasoning(reply)
    return first if reply.outcome is Outcome.REFUSED else reply


def steps(profile: Profile, greeting: Reply, seed: int, largest: int) -> dict[str, Step]:
    """Returns the steps that fill in `profile`, with prompts of at most about `largest` tokens."""
    return {
        "timing": lambda: _time(profile, Random(f"{seed}/preflight"), greeting, largest),
        "system messages": lambda: _try_system_role(profile),
        "reasoning": lambda: _measure_reasoning(profile),
        "raw completions": lambda: _try_raw(profile),
        "logprobs in raw completions": lambda: _try_raw_logprobs(profile),
        "token ids": lambda: _try_token_ids(profile),
        "logprobs": lambda: _try_chat_logprobs(profile),
        "tools": lambda: _try_tools(profile, greeting),
        "a forced reply length": lambda: _try_full_length(profile),
    }


def _try_system_role(profile: Profile) -> StepSession:
    request = _ask(profile, QUESTION, PROBE, 1)
    request.messages.insert(0, {"role": "system", "content": "Be brief."})
    # Unless it is set, the message is joined to the user's, and the trial would always succeed.
    profile.system_role, works = True, False
    try:
        works = (failure := failure_of((yield request))) is None
    finally:  # The step is closed early if the server dies of this request.
        profile.system_role = works
    return failure


def _try_full_length(profile: Profile) -> StepSession:
    if not (fields := DIALECTS[profile.dialect].full_length(1)):
        return None
    profile.refused_fields = [name for name in profile.refused_fields if name not in fields]
    reply = yield _ask(profile, QUESTION, PROBE, 1, **fields)
    if reply.outcome is not Outcome.COMPLETED:
        profile.refused_fields += fields
    return failure_of(reply)


def _measure_reasoning(profile: Profile) -> StepSession:
    """Probes want the answer: switch the reasoning off for them, or else leave room for it."""
    if not profile.reasons_first:
        return None
    for fields in NO_REASONING:
        reply = yield _ask(profile, QUESTION, PROBE, 8, **fields)
        if reply.outcome is Outcome.COMPLETED and reply.text and not _shows_reasoning(reply):
            profile.no_reasoning = fields
            return None
    reply = yield probes.recall(profile, Random(0), PROBE, 0, LONGEST_REASONING)
    if probes.answer_of(reply):  # Otherwise no budget that we can afford would reach an answer.
        profile.reasoning_tokens = min(LONGEST_REASONING, reply.generated * 3 // 2)
    return failure_of(reply)


def _alternatives(request: Request) -> Generator[Request, Reply, tuple[int, StepFailure | None]]:
    """The most top logprobs that the server gives, or 0 and the reason."""
    for count in ALTERNATIVES:
        reply = yield replace(request, logprobs=count)
        if reply.outcome is Outcome.COMPLETED and any(v is not None for v in reply.logprobs):
            return count, None
        if reply.outcome not in (Outcome.REFUSED, Outcome.ERROR):
            break
    return 0, failure_of(reply) or StepFailure("they were asked for, and the reply had none")


def _try_chat_logprobs(profile: Profile) -> StepSession:
    if not profile.chat:
        return None
    profile.logprobs, failure = yield from _alternatives(probes.chat(profile, QUESTION, PROBE, 2))
    return failure


def _try_raw(profile: Profile) -> StepSession:
    failure = failure_of((yield replace(probes.raw(profile, RAW_TEXT, PROBE, 2), logprobs=0)))
    profile.raw = failure is None
    return failure


def _try_raw_logprobs(profile: Profile) -> StepSession:
    if not profile.raw:
        return None
    profile.raw_logprobs, failure = yield from _alternatives(
        probes.raw(profile, RAW_TEXT, PROBE, 2)
    )
    if not profile.chat:
        profile.logprobs = profile.raw_logprobs
    return failure


def _try_token_ids(profile: Profile) -> StepSession:
    """Learns how exactly a raw reply can be continued. Plain text will do, so nothing is lost."""
    for way in ("ids", "mixed") if profile.raw else ():
        trial = replace(profile, continues=way)
        request = probes.raw(trial, RAW_TEXT, PROBE, 2)
        reply = yield request
        if longer := probes.continuation(trial, request, reply, 1, 1):
            reply, first = (yield longer), reply
            if reply.outcome is Outcome.COMPLETED and probes.is_continuation(first, reply, 1):
                profile.continues = way
                return None
        if reply.outcome in (Outcome.BROKEN, Outcome.UNREACHABLE):
            return failure_of(reply)
    return None


def _time(profile: Profile, rng: Random, greeting: Reply, largest: int) -> StepSession:
    for chars in (1200, 8000):
        chars = min(chars, int(largest / profile.tokens_per_char))
        for _ in range(3):  # A weak model may have nothing to say to one text.
            # The number at the start keeps a cache hit from inflating the speed.
            text = f"Note {rng.getrandbits(32)}. {filler(rng, chars)}\n\n{QUESTION}"
            reply = yield _ask(profile, text, "timing", 24)
            if reply.outcome is not Outcome.COMPLETED or reply.generated >= 4:
                break
        if reply.outcome is not Outcome.COMPLETED or not reply.chunk_ms:
            return None if profile.prefill_rate else failure_of(reply)
        if reply.prompt_tokens and greeting.prompt_tokens and not profile.prefill_rate:
            ratio = (reply.prompt_tokens - greeting.prompt_tokens) / (len(text) - len(QUESTION))
            # Schemas and logs take more tokens than this prose, up to about one a byte.
            profile.tokens_per_char = min(max(ratio * 1.4, 0.1), max(ratio, 1.05))
        first, last = (max(ms, 1) / 1000 for ms in (reply.chunk_ms[0], reply.chunk_ms[-1]))
        prompt = reply.prompt_tokens or len(text) * profile.tokens_per_char
        profile.prefill_rate = max(1, prompt - (reply.cached_tokens or 0)) / first
        profile.decode_rate = reply.generated / (last - first if last > 1.1 * first else last)
        profile.streams = len(reply.chunk_ms) > 2
        if first > QUICK_SECONDS:
            break
    if last <= 1.1 * first:  # The prefill has hidden the decoding, so a short prompt must tell.
        reply = yield _ask(profile, QUESTION, "timing", 24)
        rate = 1000 * reply.generated / max([1, *reply.chunk_ms[-1:]])
        profile.decode_rate = max(profile.decode_rate or 0, rate)
    return None


def _try_tools(profile: Profile, greeting: Reply) -> StepSession:
    """A whole round of tool use must be accepted, and not just dropped by the chat template."""
    if not profile.chat:
        return None
    request = _ask(profile, QUESTION, PROBE, 1)
    request.tools = [tool.schema for tool in TOOLS[:2]]
    reply = yield request
    if failure := failure_of(reply):
        return failure
    plain, with_tools = greeting.prompt_tokens, reply.prompt_tokens
    if plain and with_tools and with_tools < plain + 20:
        return StepFailure("they were accepted, but the prompt did not grow by their schemas")
    call: Json = {"name": TOOLS[0].name, "arguments": json.dumps({"path": "README.md"})}
    calls = [{"id": "call00001", "type": "function", "function": call}]
    history: list[Json] = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call00001", "content": "Billing stores each invoice."},
    ]
    failure = failure_of((yield replace(request, messages=[*request.messages, *history])))
    profile.tools = failure is None
    return failure


SHORTEST = 48
LONGEST_SECONDS = 2  # The search stops at prompts that take longer than this to prefill.


class CacheSurvey:
    def __init__(
        self, profile: Profile, rng: Random, stated_block: int | None, largest: int
    ) -> None:
        self._profile, self._rng = profile, rng
        self._stated_block, self._largest = stated_block, largest
        self._request: Request | None = None  # The one that hit, or else the last that was tried.

    @property
    def steps(self) -> dict[str, Step]:
        return {"repeated prompts": self._find_hit, "bypassing the cache": self._find_cold_switch}

    def _find_hit(self) -> StepSession:
        """Repeats ever longer prompts, until one hits. Hybrid models' blocks reach 8,000 tokens."""
        profile = self._profile
        affordable = int(LONGEST_SECONDS * (profile.prefill_rate or 0))
        largest = min(self._largest, max(4 * SHORTEST, affordable))
        length = max(SHORTEST, 5 * (self._stated_block or 0) // 2)
        self._request, reply = yield from self._repeat(length if length <= largest else SHORTEST)
        # Some leave the count out where it is 0.
        may_tell = (
            reply.cached_tokens is not None or DIALECTS[profile.dialect].omits_zero_cached_tokens
        )
        while may_tell and not (reply.cached_tokens or failure_of(reply)) and length < largest:
            if reply.chunk_ms and reply.chunk_ms[0] > 1000 * LONGEST_SECONDS / 2:
                break
            length = min(4 * length, largest)
            self._request, reply = yield from self._repeat(length)
        if (failure := failure_of(reply)) and not failure.deliberate:
            return failure
        if reply.cached_tokens is None:
            profile.hits_from = None
        if reply.cached_tokens:
            profile.cache_block = yield from self._block(reply, length)
        return None

    def _repeat(self, length: float) -> Generator[Request, Reply, tuple[Request, Reply]]:
        recall = probes.recall(self._profile, self._rng, PROBE, length)
        request = replace(recall, max_tokens=probes.FEW_TOKENS, expect="")
        reply = yield request
        for _ in range(self._profile.replicas):  # Each replica misses once.
            if (reply := (yield request)).cached_tokens:
                break
        return request, reply

    def _block(self, first: Reply, length: int) -> Generator[Request, Reply, int]:
        block, stated = first.cached_tokens or 1, self._stated_block or 1
        # A hybrid model saves its state less often than the stated page size, if that is small.
        uncached = (first.prompt_tokens or 0) - block
        if stated > 1 and block % stated == 0 and uncached <= 2 * stated:
            return stated
        for share in (1.5, 1.2):
            if block > 1 and uncached > 1:
                _, reply = yield from self._repeat(share * length)
                block = math.gcd(block, reply.cached_tokens or 0)
            else:  # All but the last token hit, which may have been a block's edge by chance.
                _, reply = yield from self._repeat(length + 7)
                return math.gcd(block, reply.cached_tokens or 0)
        return block

    def _find_cold_switch(self) -> StepSession:
        """Finds the field that bypasses the cache, by a hit that vanishes or by the dialect."""
        profile, failure = self._profile, None
        switches = DIALECTS[profile.dialect].cold_switches
        if self._request is None or not (profile.cache_block or len(switches) == 1):
            return None
        for _ in range(profile.replicas if profile.cache_block else 0):
            yield self._request  # The cache may have lost it since, as in a restart.
        for switch in switches:
            profile.cold_switch, works = switch, False
            try:
                reply = yield replace(self._request, cold=True)
                works = not ((refused := failure_of(reply)) or reply.cached_tokens)
            finally:  # The step is closed early if the server dies of this request.
                profile.cold_switch = switch if works else None
            if works:
                return None
            ignored = StepFailure(f"a prompt sent with `{switch}` still hit the cache")
            failure = failure or refused or ignored
        return failure
