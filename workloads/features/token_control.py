"""Fields that name tokens by their ids: `logit_bias` and `stop_token_ids`."""

from repro.core.reply import Reply
from repro.core.request import Json, reply_limit
from repro.workloads.features.feature import Feature, Group, setting
from repro.workloads.features.trial import (
    IGNORED,
    UNTESTED,
    WORKS,
    Trial,
    changed,
    differ,
    repeats_its_input,
)

# Every vocabulary has these ids, and in most they are ASCII characters.
FORCED, OTHER = 70, 75
FORCING = {"logit_bias": {str(FORCED): 100}}
CONSTRAINTS = ("response_format", "tools", "stop_token_ids")


def only_repeats(text: str) -> bool:
    periods = range(1, len(text) // 2 + 1)
    return len(text) <= 3 or any(text[period:] == text[:-period] for period in periods)


def is_one_token(body: Json, reply: Reply) -> str | None:
    """A bias of 100 leaves the model no other token."""
    bias = body.get("logit_bias")
    if not (isinstance(bias, dict) and list(bias.values()) == [100]):
        return None
    if any(name in body for name in CONSTRAINTS) or reply.finish_reason != "length":
        return None
    if 1 in (reply_limit(body), reply.completion_tokens):
        return None
    # A penalty can wear the bias down.
    if repeats_its_input(body) or any(name.endswith("_penalty") for name in body):
        return None
    for choice in reply.choices:
        text = choice.output.strip()  # The token may begin with a space, which this takes off.
        if not (only_repeats(text) or only_repeats(" " + text)):
            return f"With a bias of 100 on one token, a reply holds others: {text!r:.80}"
    return ""


def try_bias(plain: Json, used: list[Json]) -> Trial:
    unbiased = yield plain
    for token in (FORCED, OTHER):
        if differ(unbiased, (yield changed(plain, logit_bias={str(token): 100}))):
            return WORKS, ""
    return IGNORED, "The reply is the same with a bias of 100 on one token, and on another"


def try_stop_token(plain: Json, used: list[Json]) -> Trial:
    reply = yield used[0]
    if reply.finish_reason == "length" and not only_repeats(reply.output.strip()):
        return UNTESTED, "the token that was to stop the reply could not be forced"
    if reply.finish_reason == "length":
        return IGNORED, "A reply went on after the token that was to stop it"
    return WORKS, ""


FEATURES = (
    Feature(
        "logit_bias",
        Group.SAMPLING,
        setting(FORCING, {"logit_bias": {str(FORCED): -100, str(OTHER): 4}}),
        try_bias,
        is_one_token,
        owns=("bias", "grammar"),
        steers=True,
    ),
    Feature(
        "stop_token_ids",
        Group.LENGTH,
        setting(FORCING | {"stop_token_ids": [FORCED]}, {"stop_token_ids": [FORCED, OTHER]}),
        try_stop_token,
        needs="logit_bias",
        promised=False,
        owns=("bias", "grammar", "length"),
        steers=True,
    ),
)
