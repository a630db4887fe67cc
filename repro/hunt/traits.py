"""Names what sets a request apart from a plain one, whatever its words and its exact values.

The traits of a shrunk trace are its trigger. Two findings with one trigger are duplicates, and a
hunt steers away from the trigger of a known crash.
"""

from collections.abc import Iterator

from repro.core.request import CHAT, COMPLETIONS, LENGTH_FIELDS, Json
from repro.core.trace import Operation, Trace
from repro.shrink import texts
from repro.shrink.problem import SCHEMA_FIELDS

# Any request may have these, and a reproducer's own check needs some of them.
PLAIN_FIELDS = {
    *LENGTH_FIELDS, "model", "messages", "prompt", "stream", "stream_options", "logprobs",
    "top_logprobs", "return_token_ids", "timings_per_token", "seed", "temperature",
}  # fmt: skip
KEYWORDS = (
    "pattern", "format", "$ref", "anyOf", "allOf", "prefixItems", "enum", "const", "minItems",
    "maxItems", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum",
)  # fmt: skip
TINY_CHARS, LONG_CHARS = 40, 4000
SHARED_CHARS = 60


def _keywords(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"`{key}` in a schema" for key in KEYWORDS if key in value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _keywords(inner)


def _of_messages(messages: list[Json]) -> Iterator[str]:
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if role not in ("user", "system"):
            yield f"a message of the role `{role}`"
        if not (content and isinstance(content, str)):
            yield "content parts" if content else "a message without content"
        if "tool_calls" in message:
            yield "tool calls in the history"


def of_request(operation: Operation) -> set[str]:
    body = operation.body
    traits = {f"`{name}`" for name in body.keys() - PLAIN_FIELDS}
    traits.update(_keywords([body.get(name) for name in SCHEMA_FIELDS]))
    traits.update(_of_messages(body.get("messages", [])))
    chars = sum(map(len, texts.of(body)))
    facts = {
        f"the route `{operation.endpoint}`": operation.endpoint not in (CHAT, COMPLETIONS),
        "sampling": body.get("temperature") != 0,
        "a disconnect": operation.disconnect is not None,
        "a list as the prompt": isinstance(body.get("prompt"), list),
        "an empty prompt": body.get("prompt") == "",
        "a very short prompt": isinstance(body.get("prompt"), str) and chars < TINY_CHARS,
        "a long prompt": chars > LONG_CHARS,
    }
    return traits | {name for name, holds in facts.items() if holds}


def of_requests(trace: Trace) -> set[str]:
    """Returns the traits of the trace's most unusual request."""
    return max(map(of_request, trace.operations), key=len)


def of_trace(trace: Trace) -> set[str]:
    openings = ["\n".join(texts.of(each.body))[:SHARED_CHARS] for each in trace.operations]
    facts = {
        "requests at once": trace.concurrency > 1,
        "a shared prefix": len(set(openings)) < len(openings),
    }
    traits = set[str]().union(*map(of_request, trace.operations))
    return traits | {name for name, holds in facts.items() if holds}
