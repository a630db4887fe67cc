"""What only raw completions have: prompts as token ids, and `echo`."""

from msgspec.structs import replace

from repro.core.reply import Reply
from repro.core.request import Json, Request
from repro.workloads.features.feature import Feature, Group, setting
from repro.workloads.features.trial import BROKEN, UNTESTED, WORKS, Trial, whole

IDS = list(range(66, 90))  # Every vocabulary has these, and in most they are ASCII characters.


def try_token_ids(plain: Json, used: list[Json]) -> Trial:
    counted = (yield used[0]).prompt_tokens
    if not counted:
        return UNTESTED, "it was accepted, but the server counts no tokens"
    if not len(IDS) <= counted <= len(IDS) + 2:  # The server may add a first and a last token.
        return BROKEN, f"A prompt of {len(IDS)} token ids is counted as {counted} tokens"
    return WORKS, ""


def echoes(body: Json, reply: Reply) -> str | None:
    prompt = body.get("prompt")
    if not (body.get("echo") and isinstance(prompt, str) and reply.finish_reason):
        return None
    if body.get("return_token_ids"):
        return None  # vLLM then echoes the prompt as ids, and leaves its text out on purpose.
    if all(prompt.strip() in choice.text for choice in reply.choices):
        return ""
    return f"With `echo`, a reply does not hold its prompt: {reply.text!r:.80}"


def try_echo(plain: Json, used: list[Json]) -> Trial:
    yield whole(used[0])
    yield used[0]
    return WORKS, ""


def _as_ids(request: Request) -> Request:
    return replace(request, prompt=IDS, code_word="")


FEATURES = (
    Feature(
        "token ids",
        Group.MESSAGES,
        lambda _: [_as_ids],
        try_token_ids,
        raw=True,
        owns=("prompt",),
        steers=True,
    ),
    Feature(
        "echo",
        Group.MESSAGES,
        setting({"echo": True}),
        try_echo,
        echoes,
        raw=True,
        steers=True,
        cacheable=False,
    ),
)
