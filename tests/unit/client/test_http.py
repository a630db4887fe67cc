"""The client against the ways in which an HTTP response can be framed, and can end."""

import asyncio
import contextlib
import gzip
import tracemalloc

import pytest
import uvloop

from repro.client.http import MAX_PAGE_BYTES, Client
from repro.client.transport import proxy_for
from repro.core.reply import Outcome, Reply
from repro.core.request import CHAT

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
BODY = TOKEN * 3 + b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'
OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
GZIP = OK + b"Content-Encoding: gzip\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextlib.asynccontextmanager
async def serving(pieces, stay=False):
    """The server's address, and the heads of the requests that it gets."""
    heads = []

    async def answer(reader, writer):
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        if head.startswith(b"POST"):
            await reader.readuntil(b"}")
        with contextlib.suppress(ConnectionError, RuntimeError):  # The client may have hung up.
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0.01)
            await (reader.read() if stay else writer.drain())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def exchange(pieces, stay=False, chunks=None, body=None):
    async with serving(pieces, stay) as (address, heads):
        client = Client(f"http://me:p%40ss@{address}/llm", {"x-team": "a"})
        reply = Reply(outcome=Outcome.CANCELLED)
        await asyncio.wait_for(client.send(CHAT, body or {}, reply, chunks), 30)
    return reply, heads[0]


@pytest.mark.parametrize(
    ("pieces", "stay", "outcome", "text"),
    [
        ([CHUNKED, chunk(BODY[:9]), chunk(BODY[9:]), chunk(b"")], True, "completed", "aaa"),
        ([b"HTTP/1.0 200 OK\r\n\r\n", BODY], False, "completed", "aaa"),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", OK, b"\r\n", BODY], False, "completed", "aaa"),
        ([CHUNKED, chunk(BODY), chunk(b"data: [DO"), chunk(b"NE]\n\n")], True, "completed", "aaa"),
        ([CHUNKED, chunk(TOKEN), chunk(TOKEN)], False, "broken", "aa"),
        ([OK, b"Content-Length: 999\r\n\r\n", TOKEN], False, "broken", "a"),
        ([CHUNKED, chunk(TOKEN), b"0\r\nX: ", b"x" * (2 << 20)], True, "broken", "a"),
        ([CHUNKED, chunk(TOKEN), b"not a size\r\n"], True, "broken", "a"),
        ([CHUNKED + chunk(TOKEN) * 2], False, "broken", "aa"),
        ([CHUNKED + chunk(TOKEN) * 30_000 + chunk(b"")], False, "completed", "a" * 30_000),
        ([GZIP, gzip.compress(BODY)[:30], gzip.compress(BODY)[30:]], False, "completed", "aaa"),
        ([GZIP, BODY], True, "broken", ""),
        ([b"HTTP/1.1 200 OK\nX-Long: " + b"x" * 20_000 + b"\n\n", BODY], False, "completed", "aaa"),
        ([b"SSH-2.0\r\n"], True, "broken", ""),
        ([], False, "broken", ""),
        ([b"HTTP/1.1 429 Busy\r\nContent-Length: 0\r\n\r\n"], True, "busy", ""),
        ([b"HTTP/1.1 307 Go\r\nLocation: /x\r\nContent-Length: 0\r\n\r\n"], True, "refused", ""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_how_a_response_ends(pieces, stay, outcome, text):
    reply, _ = uvloop.run(exchange(pieces, stay))
    assert (reply.outcome, reply.text, len(reply.chunk_ms)) == (outcome, text, len(text))


def test_it_hangs_up_where_asked_and_sends_the_login_and_headers():
    reply, head = uvloop.run(exchange([CHUNKED, chunk(TOKEN * 2)], stay=True, chunks=2))
    assert (reply.outcome, reply.text) == ("cancelled", "aa")
    assert head.startswith(b"POST /llm/v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:")
    assert b"Authorization: Basic bWU6cEBzcw==\r\n" in head and b"X-Team: a\r\n" in head


@pytest.mark.parametrize(("choices", "endless"), [(1, True), (16, False)])
def test_each_choice_has_its_own_allowance(choices, endless):
    others = b'data: {"choices": [{"index": 1, "delta": {"content": "%s"}}]}\n\n' % (b"b" * 2000)
    pieces = [OK, b"\r\n", others * 1000, BODY]
    reply, _ = uvloop.run(exchange(pieces, body={"max_tokens": 64, "n": choices}))
    assert ("without end" in (reply.malformed or "")) == endless


@pytest.mark.parametrize(("echo", "endless"), [(False, True), (True, False)])
def test_a_prompt_that_is_echoed_with_logprobs_has_its_own_allowance(echo, endless):
    scores = b'data: {"choices": [], "scores": "%s"}\n\n' % (b"b" * 2000)
    body = {"max_tokens": 1, "prompt": " the" * 2000, "echo": echo}
    reply, _ = uvloop.run(exchange([OK, b"\r\n", scores * 1000, BODY], body=body))
    assert ("without end" in (reply.malformed or "")) == endless


def test_a_redirect_is_named_without_its_secrets():
    head = b"HTTP/1.1 308 Go\r\nLocation: https://me:pw@llm.example/v1?token=t\r\n\r\n"
    assert uvloop.run(exchange([head]))[0].error == "it redirects to https://llm.example/v1"


def test_the_size_limits_hold_after_decompression():
    async def page():
        async with serving([GZIP, bomb]) as (address, _):
            return await Client(f"http://{address}", {}).get("/metrics", timeout=60)

    bomb = gzip.compress(b"x" * (96 << 20))
    tracemalloc.start()
    reply, _ = uvloop.run(exchange([GZIP, bomb], body={"max_tokens": 8}))
    _, text = uvloop.run(page())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "without end" in reply.malformed
    assert MAX_PAGE_BYTES <= len(text) < 2 * MAX_PAGE_BYTES and peak < 48 << 20


def test_a_cancelled_request_keeps_what_had_come():
    async def scenario():
        async with serving([CHUNKED, chunk(TOKEN * 2)], stay=True) as (address, _):
            task = asyncio.create_task(Client(f"http://{address}", {}).send(CHAT, {}, reply))
            while not reply.text:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])

    reply = Reply(outcome=Outcome.CANCELLED)
    uvloop.run(scenario())
    assert (reply.outcome, reply.status, reply.text) == ("cancelled", 200, "aa")


@pytest.mark.parametrize(
    ("host", "direct"),
    [
        ("localhost", True), ("127.0.0.2", True), ("[::1]", True), ("0.0.0.0", True),
        ("gpu.corp.example", True), ("10.1.2.3", True), ("192.0.2.1", False),
        ("llm.example", False),
    ],
)  # fmt: skip
def test_loopback_and_the_hosts_in_no_proxy_are_reached_directly(monkeypatch, host, direct):
    monkeypatch.setenv("http_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", ".corp.example, 10.0.0.0/8")
    assert (proxy_for(f"http://{host}:8000") is None) == direct
