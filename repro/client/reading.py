"""Reads the body of a response into a `Reply`, through the endpoint's readers."""

import json
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from repro.client.endpoint import Endpoint
from repro.client.openai_format import note_quirk
from repro.client.sse import EventParser, ServerEvent
from repro.core.refusals import LOAD_SHED, classify
from repro.core.reply import Choice, Outcome, Reply
from repro.core.request import Json

EXCERPT_BYTES = 300
KEEP_ALIVES = (b"", b"ping", b"keep-alive", b"keepalive")
ERROR_FIELD = "an error came in an `error:` field, which SSE clients drop"
NO_BLANK_LINES = "events have no blank line between them"
UNSCRIPTED_QUIRKS = (NO_BLANK_LINES,)  # A reproducer reads line by line, and cannot see these.
UNDECODABLE = (ValueError, RecursionError, msgspec.MsgspecError)


@cache
def _decoder(chunk_type: Any) -> Callable[[bytes], Json]:
    return msgspec.json.Decoder(chunk_type, strict=False).decode


def sanitize_json(document: bytes | str) -> bytes:
    """Makes strict JSON of what Python servers write: NaN, -Infinity and lone surrogates."""
    value = json.loads(document, parse_constant=lambda _: None, parse_float=_finite_or_none)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _finite_or_none(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def error_message(body: bytes) -> str:
    """The message of an error body, which may be nested JSON, flat JSON or plain text."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    # A lone surrogate could not be written to the record.
    return str(found).strip()[:2000].encode(errors="replace").decode()


def is_error(chunk: Json) -> bool:
    named = chunk.get("object") == "error" or str(chunk.get("type")).endswith("error")
    return named or bool(chunk.get("error"))


class ReplyReader:
    """Reads the body of a 200, which is a stream of events or else one JSON object."""

    def __init__(self, endpoint: Endpoint, reply: Reply) -> None:
        self.reply, self._endpoint, self._decode = reply, endpoint, _decoder(endpoint.chunk_type)
        self._parser = EventParser()
        self._whole: list[bytes] | None = None  # The pieces of a body that is one JSON object.
        self._started = False

    def feed(self, data: bytes, elapsed_ms: int) -> None:
        if not self._started and data.strip():
            self._started = True
            self._whole = [] if data.lstrip().startswith(b"{") else None
        if self._whole is None:
            self._read_events(self._parser.feed(data), elapsed_ms)
        else:
            self._whole.append(data)

    def finish(self, elapsed_ms: int) -> None:
        reply = self.reply
        if self._whole is None and self._endpoint.any_body:
            self._whole = [b"{}"]
        if self._whole is not None:
            self._read_data(b"".join(self._whole), elapsed_ms)
            reply.done_marker = True
            return
        self._read_events(self._parser.flush(), elapsed_ms)
        # Unknown fields are legal, so a stray line only matters where the reply is missing.
        if self._parser.stray and not (reply.finish_reason or reply.done_marker):
            self._note_malformed("a line that is no event", self._parser.stray)

    def _read_events(self, events: list[ServerEvent], elapsed_ms: int) -> None:
        for event in events:
            if self._endpoint.is_chunk(event) or event.data == b"[DONE]":
                self._read_data(event.data, elapsed_ms)
        if self._parser.saw_error_field:
            note_quirk(self.reply, ERROR_FIELD)

    def _read_data(self, data: bytes, elapsed_ms: int) -> None:
        try:
            chunk = self._decode(data)
        except UNDECODABLE:
            self._read_other(data, elapsed_ms)
        else:
            self._read_chunk(chunk, data, elapsed_ms)

    def _read_other(self, data: bytes, elapsed_ms: int) -> None:
        """Reads data that is not strict JSON of the expected shape."""
        if data.strip() == b"[DONE]":
            self.reply.done_marker = True
            return
        if data.strip().lower() in KEEP_ALIVES:
            return
        try:
            chunk = self._decode(sanitize_json(data))
        except msgspec.ValidationError as error:
            self._note_malformed(f"a chunk of the wrong shape ({error})", data)
        except UNDECODABLE:
            lines = data.split(b"\n")
            if len(lines) > 1 and all(line.startswith((b"{", b"[DONE]")) for line in lines):
                note_quirk(self.reply, NO_BLANK_LINES)
                for line in lines:
                    self._read_data(line, elapsed_ms)
            else:
                self._note_malformed("a chunk that is not JSON", data)
        else:
            self._read_chunk(chunk, data, elapsed_ms)

    def _read_chunk(self, chunk: Json, data: bytes, elapsed_ms: int) -> None:
        reply, has_output = self.reply, False
        if is_error(chunk):
            self._read_error(data)
            return
        try:
            for part in self._endpoint.parts(chunk):
                index = part.get("index")
                choice = reply.other_choices.setdefault(index, Choice()) if index else reply
                for name, read in self._endpoint.readers.items():
                    target = reply if name == "usage" else choice
                    has_output |= bool(read(target, part)) and target is reply
        except (TypeError, AttributeError, LookupError, ValueError) as error:
            self._note_malformed(f"a chunk of the wrong shape ({error})", data)
        if has_output:
            reply.chunk_ms.append(elapsed_ms)

    def _read_error(self, data: bytes) -> None:
        """Some servers check a request only after they have sent the 200."""
        reply = self.reply
        reply.error = error_message(data)
        if code := re.search(rb'"(?:http_)?(?:status_)?code": ?"?([45]\d\d)\b', data):
            status = int(code[1])
        elif re.search(rb'invalid_request|length_exceeded|"error_type": ?"validation', data):
            status = 400
        else:
            status = 500
        broke_off = reply.chunk_ms and not LOAD_SHED.search(reply.error)
        reply.outcome = Outcome.ERROR if broke_off else classify(status, reply.error)

    def _note_malformed(self, what: str, data: bytes) -> None:
        if self.reply.malformed is None:
            self.reply.malformed = f"{what}: {data[:EXCERPT_BYTES].decode(errors='replace')}"
