"""The streaming client. It reports what happened on the wire and judges nothing."""

import asyncio
import errno
import json
from collections.abc import Mapping
from http.client import responses
from socket import gaierror
from time import monotonic
from urllib.parse import urlsplit, urlunsplit

import msgspec

from workloads.client.body import LENGTH_FIELDS
from workloads.client.reading import ReplyReader, classify, error_message
from workloads.types import Json, Outcome, Reply
from workloads.client.wire import DisconnectedError, Origin, Page, Response

MAX_REPLY_BYTES, MAX_PAGE_BYTES, MAX_REFUSAL_BYTES = 64 << 20, 8 << 20, 1 << 16
DEAD, NO_ANSWER = 0, -1  # Statuses of `get`: refused or dropped, and timed out or unroutable.
OUR_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
READ_EVERY = 0.2


def base_url(text: str) -> str:
    """The server's root, from an address with or without a scheme, `/v1` or a route."""
    parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should look like http://localhost:8000")
    path = parts.path.rstrip("/")
    for suffix in ("/chat/completions", "/completions", "/models", "/v1"):
        path = path.removesuffix(suffix)
    return urlunsplit((parts.scheme, parts.netloc, path, "", ""))


def _is_refusal(error: BaseException) -> bool:
    # With two addresses for a name, the errors of both come joined in one message.
    joined = f"[Errno {errno.ECONNREFUSED}]" in str(error)
    return joined or getattr(error, "errno", None) == errno.ECONNREFUSED


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


class Generation(Response):
    """The response to a request for tokens.

    Each piece is timed as it comes, but once tokens flow they are read a few times a second: done
    together, that work takes a fraction of the CPU.
    """

    def __init__(self, reply: Reply, limit: int, hang_up_chunks: int | None) -> None:
        super().__init__()
        self._reply, self._limit, self._hang_up_chunks = reply, limit, hang_up_chunks
        self._reader, self._started = ReplyReader(reply), monotonic()
        self._unread: list[tuple[float, bytes]] = []
        self._size = 0
        self._late_read: asyncio.TimerHandle | None = None
        self._refusal = b""
        self._hung_up = False

    def on_body(self, data: bytes) -> None:
        self._unread.append((monotonic(), data))
        if self._late_read is None or b"[DONE]" in data:  # The connection may stay open after it.
            self.read()

    def read(self) -> None:
        reply, pieces, self._unread = self._reply, self._unread, []
        reply.status = self.status
        self._cancel_timer()
        for at, data in pieces:
            self._size += len(data)
            if self.status != 200:
                self._refusal += data[: MAX_REFUSAL_BYTES - len(self._refusal)]
            elif not reply.done_marker:
                self._reader.feed(data, int((at - self._started) * 1000))
        if self._is_over():
            self.end()
        elif pieces and reply.chunk_ms and not self._hang_up_chunks:
            self._late_read = asyncio.get_running_loop().call_later(READ_EVERY, self.read)

    def _cancel_timer(self) -> None:
        if self._late_read:
            self._late_read.cancel()
            self._late_read = None

    def _is_over(self) -> bool:
        reply, chunks = self._reply, len(self._reply.chunk_ms)
        if self._size > MAX_REPLY_BYTES:
            reply.malformed = f"a reply without end: more than {MAX_REPLY_BYTES >> 20} MiB"
        # Generous, since a chunk may hold less than a token.
        elif 0 < self._limit < chunks // 8 - 32 and not reply.reasoned:
            reply.malformed = f"a reply without end: far past its {self._limit} tokens"
        elif self._hang_up_chunks and chunks >= self._hang_up_chunks:
            self._hung_up = self._hung_up or not (reply.finish_reason or reply.error)
            return self._hung_up or reply.done_marker
        else:
            return reply.done_marker or len(self._refusal) >= MAX_REFUSAL_BYTES
        return True

    def close(self) -> None:
        """However the exchange ended, the reply keeps what had come."""
        self.read()
        self._cancel_timer()

    def conclude(self, error: OSError | None) -> None:
        reply = self._reply
        if self._hung_up:
            return
        if self.status not in (200, None) and (self._refusal or not error):
            status, wait = self.status or 0, self.headers.get("retry-after")
            reply.error = error_message(self._refusal) or responses.get(status, "")
            reply.outcome = classify(status, reply.error, wait is not None)
            reply.retry_after = float(wait) if wait and wait.isdecimal() else None
        elif error and not reply.done_marker:
            if reply.error is None:
                reply.outcome = Outcome.UNREACHABLE if _is_refusal(error) else Outcome.BROKEN
                if isinstance(error, gaierror) or error.errno in OUR_OWN_LIMITS:
                    reply.outcome = Outcome.BUSY  # The server never saw it, so it is sent again.
                reply.error = _describe(error)
        else:
            self._reader.finish(int((monotonic() - self._started) * 1000))
            reply.outcome = Outcome.COMPLETED if reply.error is None else reply.outcome


class Client:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.url, self._origin = url, Origin(url, headers)

    async def get(self, route: str, timeout: float = 5) -> tuple[int, str]:
        page = Page(MAX_PAGE_BYTES)
        try:
            async with asyncio.timeout(timeout):
                await self._origin.exchange(route, None, page)
        except OSError as error:
            dropped = isinstance(error, ConnectionResetError | DisconnectedError)
            return DEAD if dropped or _is_refusal(error) else NO_ANSWER, _describe(error)
        return page.status or NO_ANSWER, page.body.decode(errors="replace")

    async def get_json(self, route: str, timeout: float = 5) -> object:
        status, text = await self.get(route, timeout)
        try:
            return json.loads(text) if status == 200 else None
        except (ValueError, RecursionError):
            return None

    async def send(
        self, route: str, body: Json, reply: Reply, chunks: int | None = None, bounded: bool = True
    ) -> None:
        """Fills `reply` as the answer comes, and hangs up after `chunks` chunks of output. If we
        are cancelled, the reply keeps what it has."""
        limit = max(n if isinstance(n := body.get(key), int) else 0 for key in LENGTH_FIELDS)
        response, failure = Generation(reply, limit * bounded, chunks), None
        try:
            await self._origin.exchange(route, msgspec.json.encode(body), response)
        except OSError as error:
            failure = error
        finally:
            response.close()
        response.conclude(failure)
