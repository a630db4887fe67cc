"""One HTTP/1.1 exchange on a connection of its own, with the body handed over as it comes.

This is llhttp on a bare asyncio protocol. A streamed token then costs half the CPU that it does
through aiohttp, where each one also wakes a task.
"""

import asyncio
import base64
import ssl
from collections.abc import Mapping
from functools import cached_property
from urllib.parse import quote, unquote, urlsplit

import httptools

MAX_HEAD_BYTES = 1 << 20


class DisconnectedError(OSError):
    """The connection ended before the response did."""


class Response(asyncio.Protocol):
    """Subclasses take the body. The `on_` methods are the parser's."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.ended: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True
        )
        self.bodiless = 0  # Bytes since the last of the body. `on_body` sets it back.

    def end(self, error: OSError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    def data_received(self, data: bytes) -> None:
        self.bodiless += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            if not self.ended.done():  # Our own mistake, which must not pass for the server's.
                self.ended.set_exception(error.__context__ or error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.end(OSError(f"the response is not HTTP ({error})"))
        if self.bodiless > MAX_HEAD_BYTES:
            self.end(OSError("the response's headers do not end"))

    def connection_lost(self, error: Exception | None) -> None:
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        if isinstance(error, OSError):
            self.end(error)
        elif self.status is None or framed:
            when = "without a response" if self.status is None else "inside its response"
            self.end(DisconnectedError(f"the server closed the connection {when}"))
        self.end()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        if self.status is not None:
            self.end()


class Page(Response):
    """Keeps the body, up to about `limit` bytes."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.body, self._limit = bytearray(), limit

    def on_body(self, data: bytes) -> None:
        self.bodiless = 0
        self.body += data
        if len(self.body) >= self._limit:
            self.end()


class Origin:
    """Redirects are not followed, as one could take the API key to another host."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        self._secure, self._host = parts.scheme == "https", parts.hostname or ""
        self._port = parts.port or (443 if self._secure else 80)
        self._root = quote(parts.path, safe="/%:@!$&'()*+,;=")
        host = parts.netloc.rpartition("@")[2]
        # A kept connection that the server has just timed out would fail exactly as a crash does.
        fields = {
            "Host": host if host.isascii() else host.encode("idna").decode(),
            "User-Agent": "repro",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
            "Connection": "close",
        }
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            fields["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        fields |= {name.title(): value for name, value in headers.items()}
        self._fields = "".join(f"{name}: {value}\r\n" for name, value in fields.items())

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self._secure else None

    async def exchange(self, route: str, body: bytes | None, response: Response) -> None:
        """A GET, or with a body a POST. Raises OSError if the response does not come whole."""
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        head = f"{'GET' if body is None else 'POST'} {self._root}{route} HTTP/1.1\r\n"
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: response, self._host, self._port, ssl=self._tls
        )
        try:
            transport.write(f"{head}{self._fields}{length}\r\n".encode() + (body or b""))
            if error := await response.ended:
                raise error
        finally:
            response.end()
            transport.abort()
