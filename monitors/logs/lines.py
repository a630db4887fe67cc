"""Bytes to lines, and lines out of the wrappers that Docker, the journal and Ray put round them."""

import codecs
import json
import re

MAX_LINE = 1 << 16
ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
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


class LineSplitter:
    """Takes UTF-8, or UTF-16 with a byte order mark. An endless line is cut, not kept."""

    def __init__(self) -> None:
        self._decoder: codecs.IncrementalDecoder | None = None
        self._partial = ""

    def feed(self, data: bytes) -> list[str]:
        if self._decoder is None:
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            self._decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8-sig")(
                "replace"
            )
        *lines, partial = (self._partial + self._decoder.decode(data)).split("\n")
        self._partial = partial[-MAX_LINE:] if "\r" in partial else partial[:MAX_LINE]
        return [line.rstrip("\r")[:MAX_LINE] for line in lines]

    def flush(self) -> list[str]:
        partial, self._partial = self._partial.rstrip("\r"), ""
        return [partial] if partial else []


def plain(line: str) -> str:
    """Without colours or a web page's spaces, and out of the journal's or Docker's JSON."""
    if line.startswith("{"):
        try:
            entry = json.loads(line)
            message = next(entry[key] for key in ("MESSAGE", "log", "message") if key in entry)
            line = message if isinstance(message, str) else bytes(list(message or ())).decode()
        except (ValueError, TypeError, StopIteration, RecursionError):
            pass
    return (ESCAPES.sub("", line) if "\x1b" in line else line).replace("\xa0", " ").rstrip()


def unwrap(line: str) -> tuple[str, str]:
    """The first letter of a plain line's log level, if it has one, and its message."""
    line = line.rpartition("\r")[2]  # What a progress bar left before it.
    if wrapped := _WRAPPED.match(line):
        line = line[wrapped.end() :]
    if logger := _LOGGER.match(line):
        return (logger[logger.lastgroup][0] if logger.lastgroup else ""), line[logger.end() :]
    return "", line
