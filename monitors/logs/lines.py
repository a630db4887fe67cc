"""Bytes to lines, and lines out of the wrappers that Docker, the journal and Ray put round them."""

import codecs
import re

import msgspec

MAX_LINE = 1 << 16
ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_ISO_TIME = r"\d{4}-\d\d-\d\dT[\d:.,]+(?:Z|[+-]\d\d:?\d\d)?"
_WRAPPERS = (
    r"[\w.-]* *\| ",  # docker compose
    r"\[pod/[^\]]+\] ",  # kubectl --prefix
    rf"(?:{_ISO_TIME}|\S+ +\d+ \d\d:\d\d:\d\d(?:\.\d+)?) \S+ [\w.@-]+(?:\[\d+\])?: ",  # journal
    rf"{_ISO_TIME} (?:std(?:out|err) [FP] )?",  # docker -t, CRI
    r"(?:\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d(?:[.,]\d+)?(?: \| | )",  # Docker Desktop, ts
    r"\[\d\d-\d\d \d\d:\d\d:\d\d\] |[\w.-]+\[\d+\]: ",
    r"\([\w:. -]+ pid=\d+[^)]*\) ",  # vLLM's processes, Ray
    r"\[rank\d+\]: ?",
    r"\[ ?\d{4,5}\] ",  # llama.cpp's router
)
_WRAPPED = re.compile(f"(?:{'|'.join(_WRAPPERS)})+")
_LOGGER = re.compile(
    r"(?P<python>DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[?[\w./-]+:\d+\] ?"
    r"|\[\d{4}-\d\d-\d\d [\d:.,]+[^\]]*\] ?(?:(?P<sglang>DEBUG|INFO|WARNING|ERROR) \S+: )?"
    r"|(?:\d+\.\d\d\.\d{3}\.\d{3} )?(?P<ggml>[DIWE]) "
    r"|\d+\.\d\d\.\d{3}\.\d{3} "  # Another thread's abort came before the rest of the line.
    r"|time=\S+ level=(?P<go>[A-Z]+) "
    r"|(?:- (?:[\w.]+ - )?|\[)?(?P<bare>DEBUG|INFO|WARNING|WARN|ERROR)\b(?:[:\]]| -)? *"
    r"|\[?(?P<glog>[IWE])\d{4} [\d:.]+ "
)


class _Entry(msgspec.Struct):
    """A line of the journal's JSON, of Docker's, or of a log shipper's."""

    MESSAGE: str | list[int] | None = None
    log: str | None = None
    message: str | None = None


_decode_entry = msgspec.json.Decoder(_Entry).decode


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, every other byte of a log in UTF-16 is zero. A crash leaves zeros in a row.
    even, odd = (start[first:400:2].count(0) for first in (0, 1))
    if max(even, odd) > min(len(start), 400) / 4 > 8 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


class LineSplitter:
    """Takes UTF-8 or UTF-16. An endless line is cut, not kept.

    A lone CR is a progress bar's, unless the log was `saved` and has no other line ending.
    """

    def __init__(self, saved: bool = False) -> None:
        self._decoder: codecs.IncrementalDecoder | None = None
        self._partial, self._splits_at_cr = "", saved

    def feed(self, data: bytes) -> list[str]:
        self._decoder = self._decoder or codecs.getincrementaldecoder(_encoding(data))("replace")
        # A truncated file that its writer goes on with begins with zeros, up to its old length.
        text = self._partial + self._decoder.decode(data).replace("\ufeff", "").replace("\0", "")
        self._splits_at_cr = self._splits_at_cr and "\n" not in text
        if self._splits_at_cr:
            text = text[:-1].replace("\r", "\n") + text[-1:]  # The last may be half of a CRLF.
        *lines, partial = text.split("\n")
        self._partial = partial[-MAX_LINE:] if "\r" in partial else partial[:MAX_LINE]
        if "\r" in text or max(map(len, lines), default=0) > MAX_LINE:
            return list(map(_cut, lines))
        return lines

    def flush(self) -> list[str]:
        partial, self._partial = _cut(self._partial), ""
        return [partial] if partial else []


def _cut(line: str) -> str:
    """What follows a long progress bar counts, and otherwise how a long line begins."""
    line = line.rstrip("\r")
    return line if len(line) <= MAX_LINE else line.rpartition("\r")[2][:MAX_LINE]


def uncoloured(text: str) -> str:
    """Also without a web page's spaces, or zeros."""
    text = ESCAPES.sub("", text) if "\x1b" in text else text
    return text.replace("\xa0", " ").replace("\0", "")


def plain(line: str) -> str:
    """Without colours, and out of any JSON."""
    if line.startswith("{"):
        try:
            entry = _decode_entry(line)
            message = entry.MESSAGE or entry.log or entry.message or line
            line = message if isinstance(message, str) else bytes(message).decode(errors="replace")
        except (ValueError, RecursionError, msgspec.MsgspecError):
            pass
    return uncoloured(line).rstrip()


def unwrap(line: str) -> tuple[str, str]:
    """The first letter of a plain line's log level, if it has one, and its message."""
    line = line.rpartition("\r")[2]  # What a progress bar left before it.
    if wrapped := _WRAPPED.match(line):
        line = line[wrapped.end() :]
    if logger := _LOGGER.match(line):
        return (logger[logger.lastgroup][0] if logger.lastgroup else ""), line[logger.end() :]
    return "", line
