"""Response bodies, from healthy and from broken servers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.client.endpoints import chat, for_route
from repro.client.reading import ReplyReader, error_message
from repro.core.refusals import classify, stated_limit
from repro.core.reply import Outcome, Reply


def event(**choice):
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n"


def read(body, cuts=()):
    body = body if isinstance(body, bytes) else body.encode()
    reader = ReplyReader(chat.ENDPOINT, Reply(outcome=Outcome.COMPLETED))
    edges = [0, *sorted(cuts), len(body)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        if body[start:end]:
            reader.feed(body[start:end], 1)
    reader.finish(1)
    return reader.reply


def test_a_bare_error_object_in_a_stream_is_an_error():
    reply = read(
        event(delta={"content": "a"}) + 'data: {"message": "No.", "type": "server_error"}\n\n'
    )
    assert (reply.outcome, reply.error, reply.malformed) == (Outcome.ERROR, "No.", None)


STREAM = (
    ": keep-alive\n\nevent: ping\ndata: 12:00:01\n\n"
    + event(delta={"role": "assistant", "content": None})
    + event(delta={"reasoning_content": "hm"})
    + 'event: message\nid: 4\ndata:{"choices": [\ndata: {"delta": {"content": "Grü"}}]}\n\n'
    + event(delta={"content": "ße 世界"}, finish_reason="")
    + event(delta={}, finish_reason="stop")
    + 'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}\n\n'
    + "data: [DONE]"
)


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, len(STREAM))))
def test_any_legal_framing_cut_anywhere_reads_the_same(ending, cuts):
    reply = read("\ufeff" + STREAM.replace("\n", ending), cuts)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("Grüße 世界", "hm", "stop")
    assert (reply.prompt_tokens, reply.generated, len(reply.chunk_ms)) == (9, 5, 3)
    assert reply.done_marker and reply.malformed is None


@given(
    st.binary()
    | st.recursive(st.none() | st.integers() | st.text(), st.lists).map(json.dumps).map(str.encode)
)
def test_no_data_makes_the_reader_fail_or_invent_a_reply(data):
    assert read(b"data: " + data + b"\n\n").finish_reason is None


def test_tool_calls_are_joined_from_parts_and_told_apart():
    parts = [
        {"index": 0, "id": "a", "function": {"name": "read", "arguments": '{"p"'}},
        {"index": 0, "function": {"arguments": ": 1}"}},
        {"index": 0, "id": "b", "function": {"name": "list", "arguments": {"q": 2}}},
    ]
    calls = read("".join(event(delta={"tool_calls": [part]}) for part in parts)).tool_calls
    assert [(c.id, c.name, c.arguments) for c in calls] == [
        ("a", "read", '{"p": 1}'),
        ("b", "list", '{"q": 2}'),
    ]


def test_oddities_that_are_no_fault():
    infinite = read(event(text="a", logprobs={"token_logprobs": [float("-inf"), -1.0]}))
    assert (infinite.logprobs, infinite.malformed) == ([None, -1.0], None)
    whole = read(json.dumps({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}))
    assert (whole.text, whole.done_marker) == ("hi", True)
    packed = read((event(text="a") + event(text="b")).replace("\n\n", "\n") + "data: [DONE]\n")
    assert (packed.text, packed.done_marker, packed.malformed) == ("ab", True, None)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (event(delta={"content": 5}), "wrong shape"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "not JSON"),
        ("<html>Bad gateway</html>", "no event"),
        (event(text="a", finish_reason="stop") + event(text="b"), "after the finish"),
    ],
)
def test_what_is_not_the_protocol(body, words):
    assert words in read(body).malformed


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (
            400,
            b'{"object": "error", "message": "The input is longer than the context length"}',
            "too_long",
        ),
        (400, b'{"detail": "bad tools"}', "refused"),
        (429, b"", "busy"),
        (503, b'{"error": {"message": "The request queue is full."}}', "busy"),
        (503, b"engine dead", "error"),
        (500, b'{"error": {"message": "Context size has been exceeded."}}', "error"),
    ],
)
def test_refusals_are_told_from_errors(status, body, outcome):
    assert classify(status, error_message(body)) == outcome


def test_recorded_streams_of_real_servers(fixtures):
    replies = {path.stem: read(path.read_bytes()) for path in (fixtures / "streams").glob("*.sse")}
    assert [reply.malformed for reply in replies.values()] == [None] * len(replies)
    assert replies["llamacpp-error-mid-stream"].error == "Context size has been exceeded."
    assert replies["llamacpp-chat-logprobs"].cached_tokens == 36
    assert len(replies["llamacpp-completion-logprobs"].logprobs) == 3
    assert replies["llamacpp-reasoning"].reasoning.startswith("Easy")
    assert replies["llamacpp-tool-call"].tool_calls[0].name == "get_weather"
    assert replies["ollama-chat-logprobs-usage"].generated == 6
    assert not replies["ollama-repeat-cutoff"].done_marker
    refusal = error_message((fixtures / "streams/llamacpp-overlong-400.json").read_bytes())
    assert (classify(400, refusal), stated_limit(refusal)) == (Outcome.TOO_LONG, 512)


def test_a_whole_message_only_counts_where_there_is_no_delta():
    message = {"content": "Hi", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    last = event(delta={"role": "assistant"}, message=message, finish_reason="stop")
    assert read(event(delta=message) + last).output == "Hif{}"
    assert read(event(delta=None, message=message)).output == "Hif{}"
    assert read(event(delta={}, message=message)).output == "Hif{}"


@pytest.mark.parametrize("body", [b"", b"Cache flushed.\n", b'{"n_saved": 3}'])
def test_a_servers_own_route_may_answer_in_any_form(body):
    reader = ReplyReader(for_route("/flush_cache"), Reply(outcome=Outcome.COMPLETED))
    reader.feed(body, 1)
    reader.finish(2)
    assert reader.reply.done_marker and not reader.reply.malformed
