"""What chat completions and raw completions share: their options, and their chunks.

The readers allow for each server's habits, and reproducers copy them as source.
"""

import json
import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Annotated, Any, TypedDict

from msgspec import Meta

from repro.client.endpoint import Endpoint
from repro.client.sse import ServerEvent
from repro.core.profile import Profile
from repro.core.reply import Choice, Reply, ToolCall
from repro.core.request import LENGTH_FIELDS, Json, Request
from repro.servers import named

Count = Annotated[int, Meta(le=1 << 30)] | None


class Function(TypedDict, total=False):
    name: str | None
    arguments: str | Json | None


class Call(TypedDict, total=False):
    index: int | None
    id: str | None
    function: Function | None


class Delta(TypedDict, total=False):
    content: str | list[Json] | None
    reasoning: str | None
    reasoning_content: str | None
    refusal: str | None
    tool_calls: list[Call] | None


class Candidate(TypedDict, total=False):
    token: str | int | None
    logprob: float | None


TopLogprobs = list[Candidate] | dict[str, float | None] | None


class LogprobEntry(Candidate, total=False):
    id: int | None
    bytes: Any
    top_logprobs: TopLogprobs


class Logprobs(TypedDict, total=False):
    content: list[LogprobEntry] | None
    tokens: list[str | int | None] | None
    token_logprobs: list[float | None] | None
    top_logprobs: list[TopLogprobs] | None


class WireChoice(TypedDict, total=False):
    index: int | None
    delta: Delta | None
    message: Delta | None
    text: str | None
    finish_reason: str | None
    logprobs: Logprobs | list[Any] | None
    token_ids: list[int] | None
    prompt_token_ids: list[int] | None


class UsageDetails(TypedDict, total=False):
    cached_tokens: Count
    reasoning_tokens: Count


class Usage(TypedDict, total=False):
    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count
    prompt_tokens_details: UsageDetails | None
    completion_tokens_details: UsageDetails | None


class Timings(TypedDict, total=False):
    cache_n: Count
    prompt_n: Count
    predicted_n: Count


class Chunk(TypedDict, total=False):
    choices: list[WireChoice] | None
    usage: Usage | None
    timings: Timings | None
    error: Any
    object: str | None
    type: str | None


def messages_for(request: Request, profile: Profile) -> list[Json]:
    """A system message joins the first user message, if the chat template has no system role."""
    messages = request.messages
    if profile.system_role or len(messages) < 2:
        return messages
    if messages[0]["role"] != "system":
        return messages
    joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
    return [{"role": "user", "content": joined}, *messages[2:]]


def with_options(body: Json, request: Request, profile: Profile, logprobs: Json) -> Json:
    if request.tools:
        body["tools"] = request.tools
    if request.stream:
        body["stream"] = True
    if request.params.keys().isdisjoint(LENGTH_FIELDS):
        body[profile.length_field] = request.max_tokens
    if request.stream:
        body["stream_options"] = {"include_usage": True}
        body |= named(profile.dialect).running_counts if profile.running_counts else {}
    body |= request.params
    if request.logprobs:
        body |= logprobs
    return {name: value for name, value in body.items() if name not in profile.refused_fields}


def choices_in(chunk: Json) -> list[Json]:
    return [{**chunk, **choice} for choice in chunk.get("choices") or [{}]]


def delta_in(part: Json, so_far: object) -> Json:
    """Some servers end a stream with an empty `delta`, and the whole `message` again beside it."""
    repeated = so_far and part.get("delta") is not None
    return part.get("delta") or ({} if repeated else part.get("message")) or {}


def read_text(choice: Choice, part: Json) -> object:
    delta = delta_in(part, choice.text or choice.reasoning)
    text = delta.get("content") or delta.get("refusal") or part.get("text") or ""
    text = "".join(str(each.get("text", "")) for each in text) if isinstance(text, list) else text
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    if text and choice.finish_reason in ("stop", "length"):
        choice.malformed = choice.malformed or f"text after the finish reason: {text[:300]}"
    choice.text, choice.reasoning = choice.text + text, choice.reasoning + reasoning
    choice.declined |= bool(delta.get("refusal"))
    choice.finish_reason = part.get("finish_reason") or choice.finish_reason
    return text or reasoning


def note_quirk(choice: Choice, words: str) -> None:
    choice.quirks += [words] * (words not in choice.quirks)


def read_tool_calls(choice: Choice, part: Json) -> object:
    calls, output = choice.tool_calls, ""
    for piece in delta_in(part, calls).get("tool_calls") or []:
        function, index, new_id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        name, arguments = function.get("name") or "", function.get("arguments")
        if index is None and part.get("delta"):
            note_quirk(choice, "a streamed tool call has no index")
        if isinstance(arguments, dict):
            note_quirk(choice, "a tool call's arguments are an object, and not a string")
        if index is None:  # In a whole reply, each entry is a call of its own.
            index = (
                max((call.index for call in calls), default=0) if part.get("delta") else len(calls)
            )
        call = next((call for call in reversed(calls) if call.index == index), None)
        # Some servers give every call the same index, so a new id and name also start a new one.
        if call is None or (name and new_id and call.id and new_id != call.id):
            if call and part.get("delta"):
                note_quirk(choice, "two streamed tool calls have the same index")
            calls.append(call := ToolCall(index=index))
        arguments = json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
        call.id = call.id or new_id or ""
        call.name += name if name != call.name else ""
        call.arguments += arguments
        output += name + arguments
    return output


def read_logprobs(choice: Choice, part: Json) -> None:
    """Chat has one entry for each token, and raw completions have parallel lists."""
    found = part["logprobs"] if isinstance(part.get("logprobs"), dict) else {}
    names, values = ("tokens", "token_logprobs", "top_logprobs"), found.get("token_logprobs") or []
    rows = list(zip_longest(*(found.get(name) or [] for name in names)))[: len(values)]
    entries = found.get("content") or []
    rows = rows or [(e.get("token"), e.get("logprob"), e.get("top_logprobs")) for e in entries]
    if any(has_other_bytes(each.get("token"), each.get("bytes")) for each in entries):
        note_quirk(choice, "a token's `bytes` do not spell it")
    for data in (each.get("bytes") for each in entries if isinstance(each.get("bytes"), list)):
        choice.wide_bytes += [byte for byte in data if isinstance(byte, int) and 127 < byte < 256]
    for token, value, top in rows:
        if not isinstance(top, dict):  # Of two tokens with one spelling, the likelier must stay.
            top = {str(each.get("token") or ""): each.get("logprob") for each in (top or [])[::-1]}
        choice.tokens.append(str(token or ""))
        choice.logprobs.append(finite(value))
        choice.top.append({t: v for t in top if (v := finite(top[t])) is not None})


def has_other_bytes(token: object, data: object) -> bool:
    """Only a plain word is judged, since servers spell spaces and parts of characters variously."""
    word = token.strip() if isinstance(token, str) else ""
    if not (word.isascii() and word.isalnum() and isinstance(data, list) and data):
        return False
    return any(byte not in data for byte in word.encode())


def finite(logprob: float | None) -> float | None:
    usable = logprob is not None and -math.inf < logprob < 500  # A larger one would overflow.
    return round(max(logprob or 0.0, -1e9), 5) if usable else None


def read_token_ids(choice: Choice, part: Json) -> object:
    found = part["logprobs"] if isinstance(part.get("logprobs"), dict) else {}
    beside_logprobs = [e["id"] for e in found.get("content") or [] if e.get("id") is not None]
    choice.token_ids += part.get("token_ids") or beside_logprobs
    choice.prompt_ids = part.get("prompt_token_ids") or choice.prompt_ids
    return part.get("token_ids")


def read_usage(reply: Reply, part: Json) -> object:
    """A count that rises in mid-reply shows output that a parser is holding back."""
    usage, timings, before = part.get("usage") or {}, part.get("timings"), reply.completion_tokens
    if usage.get("prompt_tokens") or usage.get("completion_tokens"):
        reply.prompt_tokens = count_in(usage, "prompt_tokens") or reply.prompt_tokens
        reply.completion_tokens = count_in(usage, "completion_tokens") or before
        reply.total_tokens = count_in(usage, "total_tokens")
        if (details := usage.get("prompt_tokens_details")) is not None:
            reply.cached_tokens = count_in(details, "cached_tokens")
        if (details := usage.get("completion_tokens_details")) is not None:
            reply.reasoning_tokens = count_in(details, "reasoning_tokens")
    elif timings:
        reply.completion_tokens = count_in(timings, "predicted_n") or before
        cached, fresh = count_in(timings, "cache_n"), count_in(timings, "prompt_n")
        if cached is not None and fresh is not None:
            reply.cached_tokens, reply.prompt_tokens = cached, cached + fresh
    rose = (reply.completion_tokens or 0) > (before or 0)
    return rose and part.get("choices") and not reply.finish_reason


def count_in(counts: Json, name: str) -> int | None:
    """Some servers write -1 for a count that they do not have."""
    count = counts.get(name)
    return count if isinstance(count, int) and 0 <= count <= 1 << 30 else None


def _is_chunk(event: ServerEvent) -> bool:
    """An event with a name of its own is a keep-alive or the like, unless it holds choices."""
    return event.name in ("", "message", "error") or b'"choices"' in event.data


def endpoint(route: str, encode: Callable[[Request, Profile], Json]) -> Endpoint:
    readers = {
        "text": read_text,
        "tool_calls": read_tool_calls,
        "logprobs": read_logprobs,
        "token_ids": read_token_ids,
        "usage": read_usage,
    }
    return Endpoint(route, encode, readers, choices_in, Chunk, _is_chunk)
