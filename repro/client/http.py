"""The streaming client. It reports what happened on the wire and judges nothing."""

import asyncio
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import responses
from time import monotonic
from urllib.parse import urlsplit, urlunsplit

import msgspec

from repro.client import endpoints
from repro.client.reading import ReplyReader, error_message, sanitize_json
from repro.client.transport import Failure, Transport, TransportError
from repro.core.refusals import NGINX_UNAVAILABLE, classify
from repro.core.reply import Outcome, Reply
from repro.core.request import LENGTH_FIELDS, Json, choice_count

MAX_REPLY_BYTES, MAX_PAGE_BYTES, MAX_REFUSAL_BYTES = 256 << 20, 8 << 20, 1 << 16
# A reply's size limit is the sum of these three parts.
BASE_BYTES, BYTES_PER_REQUEST_BYTE, BYTES_PER_TOKEN = 1 << 20, 16, 4 << 10
SCORED_PROMPT = 64  # A prompt that comes back with its logprobs counts this many times its size.
UNCOUNTED_TOKENS = 1 << 16  # Of reasoning, which some servers do not hold to the limit.
KEPT_CHARS = 1 << 14  # Of a reply without end.
DEAD, NO_ANSWER = 0, -1  # Statuses of `get`: refused or dropped, and timed out or unroutable.
READ_EVERY = 0.2
# A server counts as serving for this long after a reply, and once it has held a request this long.
SERVED_SECONDS, HELD_SECONDS = 10.0, 1.0
OUTCOMES = {
    Failure.NO_LISTENER: Outcome.UNREACHABLE,
    Failure.UNSENT: Outcome.BUSY,  # The server never saw it, so it is sent again.
}


def base_url(text: str) -> str:
    """The server's root, from an address with or without a scheme, `/v1` or a route."""
    text = re.sub(r"^:?(?=\d{2,5}(?:/|$))", "localhost:", text.strip().removeprefix("//"))
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host, port = "", None
    named = re.fullmatch(r"[\w.:%-]+", host) and host not in ("http", "https")
    if not named or port == 0 or parts.scheme not in ("http", "https") or " " in parts.path:
        raise ValueError("it should look like http://localhost:8000")
    path = re.sub(r"(?:/v1)*(?:(?:/chat)?/completions|/models)?/*$", "", parts.path, flags=re.I)
    return urlunsplit((parts.scheme, parts.netloc, path.rstrip("/"), "", ""))


def _redirection(location: str) -> str:
    """Without a login or a query, which may hold a secret."""
    return "it redirects to " + re.sub(r"(?<=//)[^/]*@|[?#].*", "", location)[:200]


class Generation:
    """The response to a request for tokens.

    Each piece is timed as it comes, but once tokens flow they are read a few times a second: done
    together, that work takes a fraction of the CPU.
    """

    def __init__(
        self,
        reader: ReplyReader,
        limit: int,
        asked: int,
        hang_up_chunks: int | None,
        choices: int = 1,
    ) -> None:
        """`limit` is in tokens for each choice, and 0 for none. `asked` is the request's size."""
        self.status: int | None = None
        self.headers: Mapping[str, str] = {}
        self.over = False  # Nothing more is wanted from the connection.
        self.hang_up: Callable[[], None] = lambda: None
        self._token_bytes = BYTES_PER_TOKEN * choices
        self._allowed = BASE_BYTES + BYTES_PER_REQUEST_BYTE * asked
        self._reply, self._limit, self._hang_up_chunks = reader.reply, limit, hang_up_chunks
        self._reader, self.started = reader, monotonic()
        self._unread: list[tuple[float, bytes]] = []
        self._size = self._read_size = 0
        self._late_read: asyncio.TimerHandle | None = None
        self._refusal = b""
        self._hung_up = self._endless = False

    def feed(self, data: bytes) -> None:
        self._unread.append((monotonic(), data))
        self._size += len(data)
        # The connection may stay open after `[DONE]`.
        if (
            self._late_read is None
            or b"[DONE]" in data
            or self._size > self._read_size + BASE_BYTES
        ):
            self.read()

    def read(self) -> None:
        reply, pieces, self._unread = self._reply, self._unread, []
        reply.status, self._read_size = self.status, self._size
        self._cancel_timer()
        for at, data in pieces:
            if self.status != 200:
                self._refusal += data[: MAX_REFUSAL_BYTES - len(self._refusal)]
            elif not reply.done_marker:
                self._reader.feed(data, int((at - self.started) * 1000))
        if self._is_over():
            self.over = True
        elif pieces and reply.chunk_ms and not self._hang_up_chunks:
            self._late_read = asyncio.get_running_loop().call_later(READ_EVERY, self._read_late)

    def _read_late(self) -> None:
        self.read()
        if self.over:  # The task that waits for the next piece may never get one.
            self.hang_up()

    def _cancel_timer(self) -> None:
        if self._late_read:
            self._late_read.cancel()
            self._late_read = None

    def _is_over(self) -> bool:
        reply, chunks = self._reply, len(self._reply.chunk_ms)
        tokens = (self._limit or UNCOUNTED_TOKENS // 4) + chunks
        allowed = min(MAX_REPLY_BYTES, self._allowed + self._token_bytes * tokens)
        # Generous, since a chunk may hold less than a token.
        most_chunks = 8 * (self._limit + 32) + UNCOUNTED_TOKENS * reply.reasoned
        if self._size > allowed:
            self._give_up(f"more than {allowed >> 20} MiB")
        elif self._limit and chunks > most_chunks:
            self._give_up(f"far past its {self._limit} tokens")
        elif self._hang_up_chunks and chunks >= self._hang_up_chunks:
            self._hung_up = self._hung_up or not (reply.finish_reason or reply.error)
            return self._hung_up or reply.done_marker
        else:
            return reply.done_marker or len(self._refusal) >= MAX_REFUSAL_BYTES
        return True

    def _give_up(self, how: str) -> None:
        reply, self._endless = self._reply, True
        reply.malformed = reply.malformed or f"a reply without end: {how}"
        for choice in reply.choices:
            choice.text, choice.reasoning = choice.text[:KEPT_CHARS], choice.reasoning[:KEPT_CHARS]
            for call in choice.tool_calls:
                call.arguments = call.arguments[:KEPT_CHARS]

    def close(self) -> None:
        """However the exchange ended, the reply keeps what had come."""
        self.read()
        self._cancel_timer()

    def conclude(self, error: TransportError | None) -> None:
        reply = self._reply
        if self._hung_up:
            return
        if self.status not in (200, None) and (self._refusal or not error):
            status, wait = self.status or 0, self.headers.get("retry-after")
            reply.error = error_message(self._refusal) or responses.get(status, "")
            if status // 100 == 3 and (location := self.headers.get("location")):
                reply.error = _redirection(location)
            reply.outcome = classify(status, reply.error, wait is not None)
            reply.retry_after = float(wait[:9]) if wait and wait.isdecimal() else None
        elif error and not reply.done_marker:
            if reply.error is None:
                reply.outcome, reply.error = OUTCOMES.get(error.failure, Outcome.BROKEN), str(error)
        else:
            if not self._endless:
                self._reader.finish(int((monotonic() - self.started) * 1000))
            reply.outcome = Outcome.COMPLETED if reply.error is None else reply.outcome


@dataclass
class Page:
    """The answer to a GET. If none came, `text` says why."""

    status: int
    text: str
    failure: Failure | None = None


class Client:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.url, self.transport = url, Transport(url, headers)
        self._open: set[Generation] = set()
        self._served_at = -math.inf

    async def page(self, route: str, timeout: float = 5) -> Page:
        body = bytearray()
        try:
            async with asyncio.timeout(timeout), self.transport.request(route) as response:
                while len(body) < MAX_PAGE_BYTES and (data := await response.content.readany()):
                    body += data
        except TimeoutError:
            return Page(NO_ANSWER, f"no answer in {timeout:g} s", Failure.OTHER)
        except TransportError as error:
            dead = error.failure in (Failure.NO_LISTENER, Failure.DROPPED)
            return Page(DEAD if dead else NO_ANSWER, str(error), error.failure)
        return Page(response.status, body.decode(errors="replace"))

    async def get(self, route: str, timeout: float = 5) -> tuple[int, str]:
        page = await self.page(route, timeout)
        return page.status, page.text

    async def get_json(self, route: str, timeout: float = 5) -> object:
        status, text = await self.get(route, timeout)
        try:
            return msgspec.json.decode(sanitize_json(text)) if status == 200 else None
        except (ValueError, RecursionError, msgspec.MsgspecError):
            return None

    async def send(
        self, route: str, body: Json, reply: Reply, chunks: int | None = None, bounded: bool = True
    ) -> None:
        """Fills `reply` as the answer comes, and hangs up after `chunks` chunks of output. If we
        are cancelled, the reply keeps what it has."""
        limit = max(n if isinstance(n := body.get(key), int) else 0 for key in LENGTH_FIELDS)
        data, failure = msgspec.json.encode(body), None
        reader = ReplyReader(endpoints.for_route(route), reply)
        scored = body.get("echo") or body.get("prompt_logprobs") is not None
        asked = len(data) * (SCORED_PROMPT if scored else 1)
        generation = Generation(reader, max(0, limit) * bounded, asked, chunks, choice_count(body))
        self._open.add(generation)
        try:
            async with self.transport.request(route, data) as response:
                generation.status, generation.headers = response.status, response.headers
                generation.hang_up = response.close
                while not generation.over and (piece := await response.content.readany()):
                    generation.feed(piece)
        except TransportError as error:
            failure = None if generation.over else error
        finally:
            self._open.remove(generation)
            generation.close()
            if reply.chunk_ms:
                self._served_at = monotonic()
        generation.conclude(failure)
        if NGINX_UNAVAILABLE.search(reply.error or "") and self._is_serving():
            reply.outcome = Outcome.BUSY

    def _is_serving(self) -> bool:
        """Whether other requests get through, which tells a gateway's limit from an outage."""
        now = monotonic()
        held = any(now - other.started > HELD_SECONDS for other in self._open)
        return held or now - self._served_at < SERVED_SECONDS
