"""Trials, which tell whether a feature takes effect, and the helpers that they are written with.

A trial is a generator. It yields requests, is sent their replies, and returns a status with its
grounds. A request is a dictionary of its `route` and its `body`. It may also say that it is `cold`
or `metered`, that the server `may_refuse` it, how long to `wait` first, and when to `leave`.

The same generator plans the traffic, judges the record and runs in a reproducer. So it uses only
the standard library of Python 3.8.
"""

import re
from collections.abc import Callable, Generator
from os.path import commonprefix
from typing import Any

from repro.core.refusals import UNSUPPORTED
from repro.core.reply import Choice, Reply
from repro.core.request import LENGTH_FIELDS, Json, reply_limit

WORKS, REFUSED, IGNORED, BROKEN, UNTESTED = "works", "refused", "ignored", "broken", "untested"
Trial = Generator[Json, Reply, tuple[str, str]]
UNSTEADY = "a greedy reply does not repeat, so the effect cannot be told from chance"


def changed(request: Json, **fields: Any) -> Json:
    """A field that is set to None is left out."""
    body = {**request["body"], **fields}
    return dict(request, body={name: value for name, value in body.items() if value is not None})


def whole(request: Json) -> Json:
    return changed(request, stream=None, stream_options=None)


def limited(request: Json, tokens: int) -> Json:
    return changed(request, **{name: tokens for name in LENGTH_FIELDS if name in request["body"]})


def longer(request: Json, tokens: int) -> Json:
    return limited(request, reply_limit(request["body"]) + tokens)


def asking(request: Json, text: str) -> Json:
    """The request with another prompt."""
    if "prompt" in request["body"]:
        return changed(request, prompt=text)
    return changed(request, messages=[{"role": "user", "content": text}])


def with_logprobs(request: Json, count: int) -> Json:
    if "prompt" in request["body"]:
        return changed(request, logprobs=count)
    return changed(request, logprobs=True, top_logprobs=count)


def may_stop_early(body: Json) -> bool:
    """Whether a reply may rightly end with `stop` in the middle of what it says."""
    return bool(body.get("stop") or body.get("stop_token_ids"))


def repeats_its_input(body: Json) -> bool:
    """Whether a reply may rightly begin with text that it did not generate."""
    last = (body.get("messages") or [{}])[-1]
    return bool(body.get("echo")) or last.get("role") == "assistant"


def differ(one: Choice, other: Choice, within: int = 1 << 30) -> bool:
    """Whether the texts part `within` so many characters. One that is only shorter does not."""
    ours, theirs = one.output.strip()[:within], other.output.strip()[:within]
    same = len(commonprefix([ours, theirs]))
    return bool(ours) != bool(theirs) or same < min(len(ours), len(theirs))


def accepts_each(plain: Json, used: list[Json]) -> Trial:
    """The server may refuse some ways of using a feature, and must serve the others."""
    refused = []
    for request in used:
        reply = yield dict(request, may_refuse=True)
        refused += [reply] * (reply.outcome != "completed")
    if len(refused) == len(used):
        return REFUSED, what_came(refused[0])
    if refused:
        return WORKS, f"{len(refused)} of {len(used)} forms got {what_came(refused[0])}"
    return WORKS, ""


def what_came(reply: Reply) -> str:
    said = " ".join((reply.error or reply.malformed or "").split())[:200].rstrip(".")
    how = (
        "an error in the stream" if reply.status == 200 and reply.error else f"HTTP {reply.status}"
    )
    return f"{how}: {said}" if reply.status else f"no answer ({said})"


def is_refusal(reply: Reply, pattern: str = "") -> bool:
    said = reply.error or ""
    if reply.outcome == "error" and not reply.chunk_ms:
        lacks = reply.status == 501 or UNSUPPORTED.search(said)
        return bool(lacks or (pattern and re.search(pattern, said, re.I)))
    return reply.outcome in ("refused", "too_long")


def supervised(
    steps: Trial,
    plain: Json,
    rule: Callable[[Json, Reply], str | None] | None,
    violated: str,
    refusal: str,
) -> Trial:
    """Runs a trial, and settles it at a refusal, a failure or a reply that breaks the rule.

    Whatever went wrong must do so again at a second try.
    """
    request, kept = next(steps), rule is None
    while True:
        for _ in range(2):
            reply = yield request
            refused = is_refusal(reply, refusal)
            left = reply.outcome == "cancelled" and "leave" in request
            served = (left or reply.outcome == "completed") and not reply.malformed
            wrong = rule(request["body"], reply) if rule else None
            if not wrong and (served or refused):
                break
        if wrong:
            return violated, wrong
        if refused and not request.get("may_refuse"):
            return REFUSED, what_came(reply)
        if reply.outcome in ("busy", "cancelled") and not left:
            return UNTESTED, "the request was not served in time"
        if not (served or refused):
            if (yield plain).outcome != "completed":
                return UNTESTED, "the server failed plain requests too"
            return BROKEN, f"A request with it failed twice, with {what_came(reply)}"
        kept |= wrong == ""
        try:
            request = steps.send(reply)
        except StopIteration as end:
            status, grounds = end.value
            if status == WORKS and not kept:
                return UNTESTED, "it was accepted, but no reply showed its effect"
            return status, grounds
