"""Removes the user's own prompts from the server's messages, which may quote any part of them.

Texts are compared by their letters and digits alone, so that escaping, case and spacing do not
hide a quotation.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from repro.core.options import TRAFFIC_FILES
from repro.core.record import Started

# It has no letters, so a reproducer that looks for an error's words does not look for it.
OMITTED = "[…]"
# These lengths count letters and digits. About four words in common are a quotation, and so is a
# shorter match with the start of a prompt.
QUOTATION, OPENING = 20, 10
KEPT_BYTES, KEPT_CONVERSATIONS = 4 << 20, 4096

_NOT_ALPHANUMERIC = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_TEXT_FIELDS = (
    "content",
    "text",
    "prompt",
    "arguments",
    "description",
    "reasoning_content",
    "input",
    "instructions",
    "system",
)
_PIECE = re.compile(
    r"\\++[nrt]|(?P<escaped>(?:\\++u[0-9a-fA-F]{4})+|\\++x[0-9a-f]{2})|\\++"
    r"|(?P<encoded>%[0-9A-F]{2})|(?P<plain>[A-Za-z0-9]+|[^\x00-\x7f])"
)
# A prompt about code may hold the same traceback that the server prints. That is evidence, so it
# stays.
_SERVERS_OWN = re.compile(r'Traceback \(most recent|File "[^"]*", line|\w+(?:Error|Exception): ')


def texts_in(value: object, field: str = "") -> Iterator[str]:
    """Yields the free text in a request body."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from texts_in(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item, field)
    elif isinstance(value, str) and field in _TEXT_FIELDS:
        yield value


def _letters(data: bytes) -> bytes:
    return data.translate(None, _NOT_ALPHANUMERIC).lower()


def _pieces(message: str) -> Iterator[tuple[re.Match[str], bytes]]:
    """Yields the message's words and other characters, each with its letters and digits."""
    for match in _PIECE.finditer(message):
        if match["plain"]:
            data = match[0].encode(errors="replace")
        elif match["encoded"]:
            data = unquote_to_bytes(match[0])
        elif match["escaped"]:
            digits = bytes.fromhex(re.sub(r"[\\ux]", "", match[0]))
            data = digits.decode("utf-16-be", "replace").encode() if "u" in match[0] else digits
        else:
            continue
        if letters := _letters(data):
            yield match, letters


def _quoted(message_letters: bytes, prompts: Iterable[bytes]) -> bytearray:
    """Marks each byte of the message that is part of a quotation."""
    places: dict[bytes, list[int]] = {}
    for at in range(len(message_letters) - OPENING + 1):
        places.setdefault(message_letters[at : at + OPENING], []).append(at)
    marks = bytearray(len(message_letters))
    for prompt in prompts:
        # Every quotation contains one of these samples, and is then extended from it both ways.
        for sample in range(0, len(prompt), QUOTATION - OPENING):
            found = places.get(prompt[sample : sample + OPENING])
            for at in found[-50:] if found else ():
                if marks[at] and marks[at + OPENING - 1]:
                    continue
                start, end, shift = at, at + OPENING, sample - at
                while (
                    start > max(0, -shift)
                    and message_letters[start - 1] == prompt[start - 1 + shift]
                ):
                    start -= 1
                last = min(len(message_letters), len(prompt) - shift)
                while end < last and message_letters[end] == prompt[end + shift]:
                    end += 1
                if end - start >= QUOTATION or start + shift == 0:
                    marks[start:end] = b"\1" * (end - start)
            if found and len(found) > 50:
                found[:] = [at for at in found if not marks[at]]
    return marks


def without_letters(message: str, prompts: list[bytes]) -> str:
    """Removes quotations of `prompts`, which are already reduced to their letters and digits."""
    if not prompts:
        return message
    pieces = list(_pieces(message))
    marks = _quoted(b"".join(letters for _, letters in pieces), prompts)
    spans: list[list[int]] = []
    at, quoting = 0, False
    for match, letters in pieces:
        was_quoting, quoting = quoting, all(marks[at : at + len(letters)])
        at += len(letters)
        if quoting and was_quoting and "\n" not in message[spans[-1][1] : match.start()]:
            spans[-1][1] = match.end()
        elif quoting:
            spans.append([*match.span()])
    parts, done = [], 0
    for start, end in spans:
        own = _SERVERS_OWN.search(message, message.rfind("\n", 0, start) + 1, end + 2)
        if not (own and own.start() == start):
            parts += [message[done:start], OMITTED]
            done = end
    return "".join([*parts, message[done:]])


def without_quotations(message: str, prompts: Iterable[str]) -> str:
    return without_letters(message, [_letters(text.encode(errors="replace")) for text in prompts])


def as_recorded(signature: str, recorded: str) -> str:
    """Returns `recorded` if `signature` equals it up to an omitted prompt, and else `signature`."""
    before, omitted, _ = recorded.partition(OMITTED)
    return recorded if omitted and signature.startswith(before) else signature


class RecentPrompts:
    """Remembers the latest of the user's own prompts in a run, by conversation."""

    def __init__(self) -> None:
        self._conversations: OrderedDict[int, set[bytes]] = OrderedDict()
        self._open: dict[int, set[bytes]] = {}  # The keys are the ids of open requests.
        self._size = 0

    def note(self, started: Started) -> None:
        # A control repeats another request, which may be one of the user's.
        if not (started.workload in TRAFFIC_FILES or (started.control and self._conversations)):
            return
        request = started.request
        body = {"messages": request.messages, "prompt": request.prompt, "tools": request.tools}
        body |= request.params
        texts = self._open[started.id] = self._conversations.pop(started.conversation, set())
        new = {_letters(text.encode(errors="replace")) for text in texts_in(body)} - texts
        texts |= new
        self._conversations[started.conversation] = texts
        self._size += sum(map(len, new))
        while len(self._conversations) > (KEPT_CONVERSATIONS if self._size < KEPT_BYTES else 1):
            self._size -= sum(map(len, self._conversations.popitem(last=False)[1]))

    def end(self, request: int) -> list[bytes]:
        """Closes a request, and returns the prompts of its conversation."""
        return list(self._open.pop(request, ()))

    def from_log(self, message: str) -> str:
        conversations = (*self._conversations.values(), *self._open.values())
        return without_letters(message, list(set().union(*conversations)))
