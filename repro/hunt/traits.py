"""Names what sets a request apart from a plain one, whatever its words and its exact values.

The traits of a shrunk trace are its trigger. Two findings with one trigger are duplicates, and a
hunt steers away from the trigger of a known crash.
"""

import re
from collections.abc import Iterator

from repro.core.request import CHAT, COMPLETIONS, LENGTH_FIELDS, Json
from repro.core.trace import Operation, Trace
from repro.shrink import texts
from repro.shrink.problem import SCHEMA_FIELDS
from repro.shrink.schema_pass import CONSTRAINTS

# Any request may have these, and a reproducer's own check needs some of them.
PLAIN_FIELDS = {
    *LENGTH_FIELDS, "model", "messages", "prompt", "stream", "stream_options", "logprobs",
    "top_logprobs", "return_token_ids", "timings_per_token", "seed", "temperature",
}  # fmt: skip
AT_ONCE, LONG_PROMPT = "requests at once", "a long prompt"
# These traits are too common to avoid by themselves, or to show that two findings are one.
COMMON = {
    "sampling", "`min_tokens`", "`ignore_eos`", "`chat_template_kwargs`", "`reasoning_effort`",
    AT_ONCE,
}  # fmt: skip
IN_A_SCHEMA, VERY_SHORT = " in a schema", "a very short prompt"
MANY = 8  # A bug that needs more requests at once than this is one of large batches.
LARGE_BATCH, SHARED_PREFIX = f"more than {MANY} requests at once", "a shared prefix"
TINY_CHARS, LONG_CHARS = 40, 4000
SHARED_CHARS = 60


def _keywords(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"`{key}`" for key in CONSTRAINTS if key in value)
        if isinstance(value.get("type"), list):
            yield "a list of types"
        if isinstance(names := value.get("properties"), dict):
            yield from ("an unusual key" for name in names if not re.fullmatch(r"\w+", name, re.A))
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
    traits.update(t + IN_A_SCHEMA for t in _keywords([body.get(name) for name in SCHEMA_FIELDS]))
    traits.update(_of_messages(body.get("messages", [])))
    chars = sum(map(len, texts.of(body)))
    facts = {
        f"the route `{operation.endpoint}`": operation.endpoint not in (CHAT, COMPLETIONS),
        "sampling": body.get("temperature") != 0,
        "a disconnect": operation.disconnect is not None,
        "a list as the prompt": isinstance(body.get("prompt"), list),
        "an empty prompt": body.get("prompt") == "",
        VERY_SHORT: isinstance(body.get("prompt"), str) and chars < TINY_CHARS,
        LONG_PROMPT: chars > LONG_CHARS,
    }
    return traits | {name for name, holds in facts.items() if holds}


def of_requests(trace: Trace) -> set[str]:
    """Returns the traits of the trace's most unusual request."""
    return max(map(of_request, trace.operations), key=len)


def of_trace(trace: Trace) -> set[str]:
    openings = ["\n".join(texts.of(each.body))[:SHARED_CHARS] for each in trace.operations]
    facts = {
        AT_ONCE: trace.concurrency > 1,
        LARGE_BATCH: trace.concurrency > MANY,
        SHARED_PREFIX: len(set(openings)) < len(openings),
    }
    traits = set[str]().union(*map(of_request, trace.operations))
    return traits | {name for name, holds in facts.items() if holds}
