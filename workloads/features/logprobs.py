"""Logprobs: one real entry for each token, whether or not the reply is streamed."""

import re
from functools import partial

from msgspec.structs import replace

from repro.core.profile import Profile
from repro.core.reply import Choice, Reply
from repro.core.request import Json
from repro.workloads.features.feature import Feature, Group, Way
from repro.workloads.features.temperature import hot
from repro.workloads.features.trial import (
    BROKEN,
    IGNORED,
    UNSTEADY,
    UNTESTED,
    WORKS,
    Trial,
    asking,
    longer,
    repeats_its_input,
    whole,
)

ROUNDING = 0.011  # Some servers give logprobs to two decimals.
WIDE = "Repeat this exactly: 🙂 naïve 你好 🦜 Привет 𝄞."
# With these fields, the text may rightly hold what no entry spells.
TEXT_EDITING = ("echo", "stop", "tools", "response_format", "return_tokens_as_token_ids")


def fault_in_entries(choice: Choice, asked: bool, tokens: int | None) -> str:
    values, tops = choice.logprobs, choice.top
    blank = sum(values[at] == 0 and not top for at, top in enumerate(tops))
    if asked and blank > 1:
        return f"{blank} of {len(values)} tokens have a logprob of 0 and no top logprobs"
    for at, top in enumerate(tops):
        value = values[at]
        if max(value or 0, 0, *top.values()) > ROUNDING:
            return f"Token {at + 1} has a logprob above 0"
        # Top logprobs are keyed by text, so one part of a character may have displaced another.
        clashes = any(not text or "\ufffd" in text for text in top)
        if value is not None and top and not clashes and value > max(top.values()) + ROUNDING:
            return f"Token {at + 1} is likelier than all of its top logprobs, and not among them"
    if tokens and len(values) > tokens + 1:
        return f"There are {len(values)} logprobs for {tokens} tokens"
    return ""


def unspelled(choice: Choice, tokens: int | None) -> str:
    """Only ASCII letters and digits are matched, as tokens spell the others in many ways."""
    spelled = iter("".join(choice.tokens))
    text = re.sub("[^A-Za-z0-9]", "", choice.text)
    if not choice.text.isascii() or all(character in spelled for character in text):
        return ""
    if len(choice.tokens) >= (tokens or 0) and choice.text.startswith("".join(choice.tokens)):
        return ""  # Each token has its entry, and a gateway may have added the rest.
    return f"The logprobs' tokens {''.join(choice.tokens)!r:.80} do not spell {choice.text!r:.80}"


def has_real_logprobs(body: Json, reply: Reply) -> str | None:
    if not (body.get("logprobs") and reply.tokens and reply.finish_reason) or body.get("echo"):
        return None
    asked = body.get("top_logprobs") if body["logprobs"] is True else body["logprobs"]
    unedited = not any(name in body for name in TEXT_EDITING) and not reply.reasoned
    unedited &= not repeats_its_input(body)
    # A usage that leaves out some of several choices is a fault of its own.
    counted = None if reply.other_choices else reply.completion_tokens
    for choice in reply.choices:
        wrong = fault_in_entries(choice, bool(asked), counted)
        if wrong := wrong or (unspelled(choice, reply.completion_tokens) if unedited else ""):
            return wrong
    return ""


def has_its_bytes(body: Json, reply: Reply) -> str | None:
    """A token may hold a part of a character. Its `bytes` exist so that clients can join those."""
    given, characters = bytes(reply.wide_bytes), set(re.findall("[^\x00-\x7f\ufffd]", reply.text))
    if not (given and characters and reply.finish_reason):
        return None
    lost = sorted(each for each in characters if each.encode() not in given)
    if lost and "\ufffd".encode() in given:
        return f"The logprobs' `bytes` hold U+FFFD in place of the parts of {lost[0]!r}"
    return ""


def lists_as_many(body: Json, reply: Reply) -> str | None:
    """A sampler's fields may leave fewer candidates, and so may tokens that are spelled alike."""
    asked = body.get("top_logprobs") if body.get("logprobs") is True else body.get("logprobs")
    if not isinstance(asked, int) or not reply.top:
        return None
    if (most := max(map(len, reply.top))) > asked + 1:
        return f"{asked} top logprobs were asked for, and a token has {most}"
    if body.get("temperature") != 0 or "logit_bias" in body:
        return None
    counts = [len(top) for top in reply.top if top and all(t.strip() and t.isascii() for t in top)]
    if any(name in body for name in TEXT_EDITING) or asked < 3 or len(counts) < 3:
        return None
    if sum(count <= asked / 2 for count in counts) >= 3:
        return f"{asked} top logprobs were asked for, and several tokens have only {min(counts)}"
    return ""


def try_bytes(plain: Json, used: list[Json]) -> Trial:
    wide = asking(longer(used[0], 16), WIDE)
    yield whole(wide)
    yield hot(wide, 1)
    return WORKS, ""


def try_logprobs(plain: Json, used: list[Json]) -> Trial:
    for request in (longer(used[0], 16), whole(used[0])):
        reply = yield request
        if reply.text and not reply.reasoned and not any(v is not None for v in reply.logprobs):
            how = "streamed" if request["body"].get("stream") else "whole"
            return IGNORED, f"Logprobs were asked for, and a {how} reply has none"
    return WORKS, ""


def try_streamed_logprobs(plain: Json, used: list[Json]) -> Trial:
    """A token has no text of its own if it is special, or only a part of a character."""
    wide, compared = asking(longer(used[0], 16), WIDE), 0
    for request in (wide, longer(used[0], 16), hot(wide, 1), hot(used[0], 2)):
        streamed, unstreamed = (yield request), (yield whole(request))
        if streamed.output == unstreamed.output and not streamed.reasoned:
            compared += 1
            ours, theirs = len(streamed.tokens), len(unstreamed.tokens)
            # Either may leave out the last token, if that ended the reply or has no text yet.
            if abs(ours - theirs) > 1 or (
                ours != theirs
                and streamed.tokens[-1:] == unstreamed.tokens[-1:]
                and streamed.finish_reason == "length"
            ):
                return BROKEN, f"A reply has {ours} logprobs if streamed, and {theirs} if whole"
    return (WORKS, "") if compared else (UNTESTED, UNSTEADY)


def _ways(profile: Profile) -> list[Way]:
    most = profile.logprobs or 2
    return [partial(replace, logprobs=count) for count in (min(3, most), 1, most)]


FEATURES = (
    Feature("logprobs", Group.SAMPLING, _ways, try_logprobs, has_real_logprobs, BROKEN),
    # A server may always list a number of its own choosing.
    Feature(
        "top_logprobs",
        Group.SAMPLING,
        _ways,
        rule=lists_as_many,
        needs="logprobs",
        promised=False,
        combines=False,
    ),
    Feature(
        "logprob bytes",
        Group.SAMPLING,
        _ways,
        try_bytes,
        has_its_bytes,
        BROKEN,
        needs="logprobs",
        combines=False,
    ),
    Feature(
        "streamed logprobs",
        Group.SAMPLING,
        _ways,
        try_streamed_logprobs,
        needs="logprobs",
        combines=False,
    ),
)
