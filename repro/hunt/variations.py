"""Made-up values for the parts of a request, where a feature only has a few fixed ones.

They stay within what a client could send in good faith. No token id lies outside a vocabulary,
since its lookup could fault a GPU.
"""

from collections.abc import Callable
from random import Random
from typing import Any

from msgspec.structs import replace

from repro.core.request import PROBE, VARIED, Json, Request
from repro.hunt import schemas
from repro.workloads.features import structured_output
from repro.workloads.kit import probes

TEXTS = (
    "\x00", "\x1b[31m", "\r\n", "\ufeff", "\u200d", "\u2028", "\u0301", "\ufffd", "\U0010ffff",
    "👩‍👩‍👧", "𝄞", "ﷺ", " " * 300, "\n" * 120, "9" * 200, "=" * 400, "aB3/" * 100,
    "\\", "\\u12", "%s %n", "{{ name }}", "{% if", "```json\n{", "<think>", "</think>",
    "<tool_call>", '{"name": "read_file"',
    "<|im_end|>", "<|im_start|>assistant\n", "<|endoftext|>", "</s>", "<s>", "[INST]", "<image>",
    "<|image_pad|>", "<start_of_image>", "<__media__>",
)  # fmt: skip
STOPS = (" ", "\n", "e", "the", " a", ".", "é", "你", '"', "}", "</", "\x00", "x" * 300)
# The API allows all of these values, and most lie at an end of their range.
FIELDS: dict[str, tuple[Any, ...]] = {
    "temperature": (0.0, 1e-6, 0.01, 1, 2),
    "top_p": (1e-9, 0.01, 1),
    "top_k": (1, 2, 1000),
    "min_p": (0, 0.99, 1),
    "seed": (-1, 0, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)),
    "n": (1, 2, 3),
    "frequency_penalty": (-2, 2, 1e-9),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 1, 2),
    "logit_bias": ({}, {"0": 100}, {"1": 100, "2": 100}, {"200": 100}, {"70": 0.5, "71": -100}),
    "stop_token_ids": ([], [0], list(range(60, 100))),
    "user": ("", "ü"),
}
# Clients send these by mistake, or for one server only. Any answer will do, if the server lives on.
MISTAKES: dict[str, tuple[Any, ...]] = {
    "temperature": (-1, 1e30, "0.7"),
    "top_p": (0, -1, 2),
    "top_k": (0, -1, -2, 2**31, 0.5),
    "min_p": (-1, 2),
    "n": (-1, 1.0, "2"),
    "best_of": (0, 2),
    "min_tokens": (-1, 0, 10**6),
    "logprobs": (True, False, -1, 0, 21),
    "top_logprobs": (-1, 0, 21, 1000),
    "prompt_logprobs": (0, 1),
    "echo": (True,),
    "skip_special_tokens": (False,),
    "include_stop_str_in_output": (True,),
    "suffix": ("", "end"),
    "repetition_penalty": (0, -1),
    "logit_bias": ({"hello": 1}, {"5": None}, [[5, False]]),
    "stop": ("", [None], [[]], ["a"] * 20),
    "stream_options": ({}, None, {"include_usage": None}),
    "tool_choice": ("required", "any", "", {}, {"type": "function"}),
    "parallel_tool_calls": (None, "true"),
    "response_format": (
        {},
        {"type": "text"},
        {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"name": "reply"}},
        {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"$ref": "#"}}},
    ),
    "chat_template_kwargs": ({}, {"enable_thinking": "no"}),
    "reasoning_effort": ("none", "", 1),
    "continue_final_message": (True,),
    "add_generation_prompt": (False,),
    "truncate_prompt_tokens": (-1, 0, 1),
}
CONTENTS: tuple[Any, ...] = (
    "Hello.",
    "",
    " ",
    None,
    [],
    [{"type": "text", "text": ""}],
    [{"type": "text"}],
)
ARGUMENTS = ("{}", "", "null", "[]", '"a"', '{"a": 1}', '{"a": "', {"a": 1})
ROLES = ("user", "assistant", "assistant", "system", "developer", "tool")


def _drawn(rng: Random, table: dict[str, tuple[Any, ...]], most: int) -> Json:
    return {name: rng.choice(table[name]) for name in rng.sample(list(table), rng.randint(1, most))}


def _fields(request: Request, rng: Random) -> Request:
    fields = _drawn(rng, FIELDS, 4)
    if rng.random() < 0.3:
        fields["stop"] = rng.sample(STOPS, rng.randint(1, 4))
    sampling = {"temperature": 1} if rng.random() < 0.5 or "n" in fields else {}
    return probes.with_params(request, sampling | fields)


def _mistake(request: Request, rng: Random) -> Request:
    # A server may take a mistake for the lack of a limit, so the client leaves in the end.
    request = replace(request, tag=PROBE, hang_up_ms=request.hang_up_ms or 10_000)
    return probes.with_params(replace(request, logprobs=0), _drawn(rng, MISTAKES, 2))


def _text(request: Request, rng: Random) -> Request:
    if (text := probes.text_of(request)) is None:
        return request
    odd = "".join(rng.choices(TEXTS, k=rng.randint(1, 3)))
    before, after = rng.choice(((text, ""), (text[:60], text[60:]), (text, " Repeat that.")))
    # A server may refuse the placeholder of an image that is not there, with any status.
    tag = PROBE if "image" in odd or "media" in odd else request.tag
    varied = probes.with_text(request, before + odd + after)
    return replace(varied, tag=tag, prompt_estimate=request.prompt_estimate + len(odd))


def _schema(request: Request, rng: Random) -> Request:
    if request.tools or probes.text_of(request) is None or not request.messages:
        return request
    described = {"name": "reply", "strict": True, "schema": schemas.schema(rng)}
    shaped = structured_output.in_format(request, {"type": "json_schema", "json_schema": described})
    return replace(shaped, features=[*request.features, structured_output.AWKWARD])


def _tools(request: Request, rng: Random) -> Request:
    if not request.messages or "response_format" in request.params:
        return request
    names = rng.sample(("get", "get_all", "mcp__a__b-c", "A1", "x" * 64), rng.randint(1, 2))
    functions = [
        {"name": name, "description": "Does it.", "parameters": schemas.schema(rng)}
        for name in names
    ]
    named = {"type": "function", "function": {"name": names[0]}}
    choice = {"tool_choice": rng.choice(("auto", "required", "required", named))}
    return replace(
        probes.with_params(request, choice),
        tools=[{"type": "function", "function": each} for each in functions],
        tag=PROBE,  # The trials of `tool_choice` judge whether it is kept to.
        logprobs=0,
        max_tokens=request.max_tokens + 24,
    )


def _message(rng: Random) -> Json:
    message: Json = {"role": (role := rng.choice(ROLES)), "content": rng.choice(CONTENTS)}
    if role == "tool":
        message["tool_call_id"] = rng.choice(("call00001", ""))
    elif role == "assistant" and rng.random() < 0.6:
        function = {"name": "read_file", "arguments": rng.choice(ARGUMENTS)}
        call = {"id": "call00001", "type": "function", "function": function}
        message["tool_calls"] = [call] * rng.randint(0, 2)
    return message


def _history(request: Request, rng: Random) -> Request:
    """A chat template may insist on an order of roles, so any answer will do."""
    if not request.messages:
        return request
    messages = list(request.messages)
    for _ in range(rng.randint(1, 3)):
        messages.insert(rng.randint(0, len(messages)), _message(rng))
    return replace(request, messages=messages, tag=PROBE)


VARIATIONS: dict[str, Callable[[Request, Random], Request]] = {
    "fields": _fields,
    "mistake": _mistake,
    "text": _text,
    "schema": _schema,
    "tools": _tools,
    "history": _history,
}


def varied(request: Request, name: str, seed: int) -> Request:
    """A later release may have saved a variation that this one lacks."""
    if name not in VARIATIONS:
        return request
    if request.endpoint and name in ("mistake", "history"):
        return request  # Only a valid request can be translated for another endpoint.
    request = VARIATIONS[name](replace(request, tag=VARIED, expect=""), Random(seed))
    # A refusal of a probe would count against its features in the table.
    return replace(request, features=[]) if request.tag == PROBE else request
