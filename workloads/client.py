"""The streaming client. It reports what happened on the wire and judges nothing."""

import errno
import json
import time
from collections.abc import Mapping
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import msgspec

from workloads.body import LENGTH_FIELDS
from workloads.reading import ReplyReader, classify, error_message
from workloads.types import Json, Outcome, Reply

MAX_REPLY_BYTES = 64 << 20
MAX_PAGE_BYTES = 8 << 20
DEAD, NO_ANSWER = 0, -1  # Statuses of `get`: refused or dropped, and timed out or unroutable.


def base_url(text: str) -> str:
    """The server's root, from an address with or without a scheme, `/v1` or a route."""
    parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should look like http://localhost:8000")
    path = parts.path.rstrip("/")
    for suffix in ("/chat/completions", "/completions", "/models", "/v1"):
        path = path.removesuffix(suffix)
    return urlunsplit((parts.scheme, parts.netloc, path, "", ""))


async def _read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = b""
    while len(body) < limit and (data := await response.content.readany()):
        body += data
    return body


def _is_refusal(error: BaseException) -> bool:
    # With two addresses for a name, the errors of both come joined in one message.
    joined = f"[Errno {errno.ECONNREFUSED}]" in str(error)
    return joined or getattr(error, "errno", None) == errno.ECONNREFUSED


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


class Client:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            headers=headers,
            # A connection for each request: a kept one that the server has just timed out
            # fails exactly as a crash does.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(self, route: str, timeout: float = 5) -> tuple[int, str]:
        try:
            async with self._session.get(
                self.url + route, timeout=aiohttp.ClientTimeout(timeout), allow_redirects=False
            ) as response:
                body = await _read_up_to(response, MAX_PAGE_BYTES)
                return response.status, body.decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            reset = getattr(error, "errno", None) == errno.ECONNRESET
            dropped = reset or isinstance(error, aiohttp.ServerDisconnectedError)
            return DEAD if dropped or _is_refusal(error) else NO_ANSWER, _describe(error)

    async def get_json(self, route: str) -> object:
        status, text = await self.get(route)
        try:
            return json.loads(text) if status == 200 else None
        except (ValueError, RecursionError):
            return None

    async def send(self, route: str, body: Json, reply: Reply, chunks: int | None = None) -> None:
        """Fills `reply` as the answer comes, and hangs up after `chunks` chunks of output. If we
        are cancelled, the reply keeps what it has."""
        started = time.monotonic()
        try:
            async with self._session.post(
                self.url + route,
                data=aiohttp.BytesPayload(
                    msgspec.json.encode(body), content_type="application/json"
                ),
                allow_redirects=False,  # A redirect could take the API key to another host.
            ) as response:
                reply.status = response.status
                if response.status == 200:
                    limit = max(
                        n if isinstance(n := body.get(k), int) else 0 for k in LENGTH_FIELDS
                    )
                    await self._read_reply(response, reply, started, limit, chunks)
                else:
                    await self._read_refusal(response, reply)
        except (aiohttp.ClientError, OSError) as error:
            if reply.error is None:
                reply.outcome = Outcome.UNREACHABLE if _is_refusal(error) else Outcome.BROKEN
                reply.error = _describe(error)

    async def _read_reply(
        self,
        response: aiohttp.ClientResponse,
        reply: Reply,
        started: float,
        limit: int,
        chunks: int | None,
    ) -> None:
        reader, size = ReplyReader(reply), 0
        while not reply.done_marker and (data := await response.content.readany()):
            reader.feed(data, int((time.monotonic() - started) * 1000))
            if (
                chunks
                and len(reply.chunk_ms) >= chunks
                and not (reply.finish_reason or reply.error)
            ):
                response.close()
                return
            if (size := size + len(data)) > MAX_REPLY_BYTES:
                reply.malformed = f"a reply without end: more than {MAX_REPLY_BYTES >> 20} MiB"
                break
            # Generous, since a chunk may hold less than a token.
            if 0 < limit < len(reply.chunk_ms) // 8 - 32 and not reply.reasoned:
                reply.malformed = f"a reply without end: far past its {limit} tokens"
                break
        reader.finish(int((time.monotonic() - started) * 1000))
        if reply.error is None:
            reply.outcome = Outcome.COMPLETED

    async def _read_refusal(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        reply.error = error_message(await _read_up_to(response, 1 << 16)) or response.reason or ""
        wait = response.headers.get("Retry-After")
        reply.outcome = classify(response.status, reply.error, wait is not None)
        reply.retry_after = float(wait) if wait and wait.isdecimal() else None
