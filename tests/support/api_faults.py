"""Narrow faults of the server in api_server.py, each with the one signature that must name it."""

import json

from repro.core.request import EMBEDDINGS, MESSAGES, RESPONSES
from tests.support.api_server import ApiServer, RefusalError


def without(body, *fields):
    return {name: value for name, value in body.items() if name not in fields}


def ignoring(*fields, when=lambda server, body: True):
    return {"understand": lambda s, route, body: without(body, *fields) if when(s, body) else body}


def failing(when, message="It broke."):
    def understand(server, route, body):
        if when(body):
            raise RefusalError(500, message)
        return body

    return {"understand": understand}


def rewriting(old, new, when=lambda route, body: True):
    """It replaces a piece of the JSON that it sends."""

    def emit(server, route, body, document):
        return json.loads(json.dumps(document).replace(old, new)) if when(route, body) else document

    return {"emit": emit}


def borrowing(field, when=lambda body: True):
    """Each request gets this field from any other in its batch."""

    def understand(server, route, body):
        lent = [each[field] for each in server.running if each.get(field) and when(body)]
        return {field: lent[0]} | body if lent else body

    return {"understand": understand}


def only_the_first_part(server, route, body):
    def cut(message):
        parts = message.get("content")
        several_texts = isinstance(parts, list) and all("text" in part for part in parts)
        return message | {"content": parts[:1]} if several_texts else message

    return body | {"messages": list(map(cut, body["messages"]))} if "messages" in body else body


def blank_logprobs(server, body, text, token, logprobs):
    entry = {"token": token, "logprob": 0, "top_logprobs": []}
    return {"content": text, "logprobs": [entry] * bool(body.get("logprobs"))}


def reversed_vectors(server, route, body, document):
    if route != EMBEDDINGS:
        return document
    return {"data": [each | {"index": at} for at, each in enumerate(document["data"][::-1])]}


def drops_a_schema(server, body):
    try:
        return ApiServer.constrained(server, body)
    except RefusalError:
        if "!$" not in str(body):
            raise
        return None


def error_field(server, route, body):
    try:
        return ApiServer.respond(server, route, body)
    except RefusalError as refusal:
        if body.get("stream") and refusal.status == 400:
            return [(0, b'error: {"code": 400, "message": "The context size is exceeded."}\n\n')]
        raise


def no_logprobs(overrides):
    """The same fault on a server that refuses logprobs."""

    def understand(server, route, body):
        if body.get("logprobs"):
            raise RefusalError(400, "Logprobs are not supported.")
        return overrides["understand"](server, route, body)

    return {"understand": understand}


def streamed(route, body):
    return bool(body.get("stream"))


# `--workload features` finds these.
ALWAYS = {
    **{
        f"conformance:{field}": ignoring(field)
        for field in ("n", "top_p", "logit_bias", "frequency_penalty", "presence_penalty", "echo")
    },
    "conformance:stop string": ignoring("stop"),
    "conformance:temperature": {"understand": lambda s, route, body: body | {"temperature": 0}},
    "conformance:no seed": {"understand": lambda s, route, body: {"seed": 0} | body},
    "conformance:max_completion_tokens": {
        "understand": lambda s, route, body: (
            {"max_tokens": 500} | without(body, "max_completion_tokens")
        )
    },
    "conformance:max_tokens": rewriting('"length"', '"stop"'),
    "conformance:content parts": {"understand": only_the_first_part},
    "conformance:null content": failing(
        lambda body: "'content': None}" in str(body), "NoneType has no len()"
    ),
    "conformance:cut-off call in history": failing(lambda body: "billing/qu'" in str(body)),
    "conformance:MCP schemas": failing(lambda body: "$defs" in str(body.get("tools"))),
    "conformance:tool_choice none": ignoring(
        "tool_choice", when=lambda s, body: body.get("tool_choice") == "none"
    ),
    "conformance:parallel_tool_calls": ignoring("parallel_tool_calls"),
    "conformance:two streamed tool calls have the same index": rewriting(
        '"index": 1, "id"', '"index": 0, "id"', streamed
    ),
    "conformance:tool call format": rewriting(
        '"finish_reason": "tool_calls"', '"finish_reason": "stop"', streamed
    ),
    "conformance:escapes in a schema": {"constrained": drops_a_schema},
    "conformance:logprobs": {"delta": blank_logprobs},
    "conformance:usage": {
        "emit": lambda s, route, body, document: None if document.get("choices") == [] else document
    },
    "conformance:streaming": {"delay": lambda s, at, count: count},
    "conformance:an error came in an `error:` field, which SSE clients drop": {
        "respond": error_field
    },
    "conformance:leaving a stream": {"frees_its_slot": lambda s, body: not body.get("stream")},
    f"conformance:{RESPONSES}": rewriting(
        "incomplete", "completed", lambda route, body: route == RESPONSES
    ),
    f"conformance:{MESSAGES}": {
        "emit": lambda s, route, body, document: (
            None if document.get("type") == "message_stop" else document
        )
    },
    f"conformance:{EMBEDDINGS}": {"emit": reversed_vectors},
    "divergence:LoRA adapters in the cache key": {
        "cache_key": lambda s, body: body.get("cache_salt")
    },
}
# These need two things to meet.
IN_PAIRS = {
    "error:It broke.": failing(lambda body: body.get("n", 1) > 1 and "response_format" in body),
    "protocol:stop string": ignoring("stop", when=lambda s, body: "frequency_penalty" in body),
    "protocol:JSON schema": ignoring(
        "response_format", when=lambda s, body: len(s.running) > 1 and "schema" in str(body)
    ),
    "divergence:greedy choice": borrowing("frequency_penalty", lambda body: "logprobs" in body),
    "divergence:beside frequency_penalty": no_logprobs(borrowing("frequency_penalty")),
    "slowdown:beside min_p": {
        "seconds_a_token": lambda s, body: (
            0.5 if any(each is not body and "min_p" in each for each in s.running) else 0.01
        ),
    },
}
HONEST = {
    "it refuses with a 500": failing(
        lambda body: "n" in body or "image" in str(body), "That is not supported."
    ),
    "it cannot take two features at once": failing(
        lambda body: "echo" in body and "n" in body, "`echo` does not support `n`."
    ),
    "it ignores what the API does not promise": ignoring(
        "seed", "top_k", "min_p", "repetition_penalty", "stop_token_ids"
    ),
}
