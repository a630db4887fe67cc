"""Splits a log into lines, and takes each message out of its colours, JSON, prefixes and quotes."""

import codecs
import re

from repro.monitors.logs.json_entries import read_entry
from repro.servers import log_patterns

ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# We chose this many characters as room for a pod's name, a time and a logger's name.
LONGEST_PREFIX = 200
MAX_NESTING = 3  # This allows for a logger's JSON inside Docker's, inside a collector's.
_ISO_TIME = r"\d{4}-\d\d-\d\dT[\d:.,]+(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = r"TRACE|DEBUG|DBG|INFO|INF|NOTICE|WARNING|WARN|WRN|ERROR|CRITICAL|CRIT|FATAL"
# A sentence such as "llama-server has stopped" begins as a pod and its container do.
_CONTAINER = r"(?![a-z]+ed |(?:has|is|was|process|runner|assert) )[a-z][a-z0-9-]* "
_WRAPPERS = (
    rf"(?!(?:{_LEVEL}) )(?:\d+\|)?\[?[\w.@-]*\]? *\| ",  # docker compose, swarm, podman, pm2
    r"\[pod/[^\]]+\] |\[[a-z][a-z0-9.]*-[a-z0-9.-]+(?: [a-z][\w-]*)?\] ",  # kubectl, kubetail
    rf"(?:{_ISO_TIME}|\S+ +\d+ \d\d:\d\d:\d\d(?:\.\d+)?) \S+ [\w.@-]+(?:\[\d+\])?: ",  # journal
    rf"{_ISO_TIME}[ \t](?:std(?:out|err) [FP] )?",  # docker -t, CRI
    r"(?:\d{4}[-/]\d\d[-/]\d\d )?\d\d:\d\d:\d\d(?:[.,]\d+)?(?: \| | )",  # Docker Desktop, ts
    r"\[\d\d-\d\d \d\d:\d\d:\d\d\] |[\w.-]+\[[\w.]+\]: ",
    r"\((?:[\w:.,= -]+ )?pid=\d+[^)]*\) |\([A-Za-z][\w-]*\) ",  # vLLM's processes, Ray, SkyPilot
    r"\[[a-z]+\d+\]: ?(?! )|\[rank\d+\]: |\[[a-z]+\d+\]:",  # torchrun
    r"\[\d+, ?\d+\] ?<std(?:out|err)>:|\[ *\d+\] ",  # Open MPI; MPICH and llama.cpp's router
    r" {0,4}\d{1,5}:(?: |$)",  # srun --label
    r"[\w./-]+\.(?:log|out|err|txt):(?:\d+:)?",  # grep
    r"(?:[a-z][a-z.-]*\d[a-z0-9.-]*|\d+(?:\.\d+){3}): ",  # pdsh, clush, DeepSpeed
    rf"[a-z][a-z0-9]*-[a-z0-9.-]+ {_CONTAINER}",  # stern
    rf"[a-z][a-z0-9-]* [a-z][a-z0-9]*-[a-z.-]*\d[a-z0-9.-]* {_CONTAINER}",  # stern, with namespaces
)
_WRAPPED = re.compile(f"(?:{'|'.join(_WRAPPERS)}){{1,8}}")
_LOGGER = re.compile(
    rf"(?P<python>{_LEVEL}) \d\d-\d\d [\d:.]+ \[?[\w./-]+:\d+\] ?"
    r"|\[\d{4}-\d\d-\d\d [\d:.,]+[^\]]*\] ?(?:(?P<after_time>DEBUG|INFO|WARNING|ERROR) \S+: )?"
    r"|(?:\d+\.\d\d\.\d{3}\.\d{3} )?(?P<ggml>[DIWE]) "
    r"|\d+\.\d\d\.\d{3}\.\d{3} "  # Another thread's abort came before the rest of the line.
    r"|time=\S+ level=(?P<go>[A-Z]+) "
    r"|\[?(?P<glog>[IWE])\d{3,4} [\d:.]+ "
    r"|\S+\.py:\d+: \w*(?P<warnings>W)arning: "
    r"|(?P<lower>[Ww]arn(?:ing)?|[Ii]nfo|[Dd]ebug)(?:: | - |\t)"
)
# For any other logger behind any other prefix, the first word that is a level counts.
_LEVEL_WORD = re.compile(
    rf"\[(?P<bracketed>(?i:{_LEVEL})|[DIWE]) *\] ?"
    rf"|(?<![^\s\[|])(?<!NCCL )(?P<word>{_LEVEL})\b\]?(?: *\| (?:\S+ - )?|(?::| -)? *)"
    rf"|\b(?:level|levelname|severity)(?:=|\\?\": ?\\?)\"?(?P<field>(?i:{_LEVEL}))\b\"? ?"
)
_NO_PREFIX = re.compile(r"^   |rror|xception|[Ff]ail|ssert|ASSERT|atal|panic|died|\.c\w*:\d+: ")
_LETTERS = {"T": "D", "N": "I", "C": "E", "F": "E"}


def uncoloured(text: str) -> str:
    """Removes colour codes and NUL bytes, and replaces a web page's non-breaking spaces."""
    text = ESCAPES.sub("", text) if "\x1b" in text else text
    return text.replace("\xa0", " ").replace("\0", "")


def plain(line: str, nesting: int = 0) -> str:
    """Takes a line out of its colours and any JSON. One JSON entry may give several lines."""
    line = uncoloured(line).rstrip()
    if not line.endswith(("}", "},")) or nesting == MAX_NESTING:
        return line
    wrapped = None if line[0] == "{" else _WRAPPED.match(line)
    if not (entry := read_entry(line[wrapped.end() if wrapped else 0 :].removesuffix(","))):
        return line
    level, text = entry
    lines = [plain(each, nesting + 1) for each in text.rstrip("\r\n").split("\n")]
    if level and not _LOGGER.match(lines[0]):
        lines = [f"[{level}] {each}" for each in lines]
    return "\n".join(lines)


def unwrap(line: str) -> tuple[str, str]:
    """Returns a plain line's log level (D, I, W or E, or empty) and its message."""
    line = line.rpartition("\r")[2]  # This drops what a progress bar left before it.
    if wrapped := _WRAPPED.match(line):
        line = line[wrapped.end() :]
    logger = _LOGGER.match(line)
    if not (logger and logger.lastgroup):
        line = line[logger.end() :] if logger else line
        logger = _LEVEL_WORD.search(line, 0, LONGEST_PREFIX)
        if not (logger and logger.lastgroup) or _is_message(line[: logger.start()]):
            return "", line
    letter = logger[logger.lastgroup][0].upper()
    return _LETTERS.get(letter, letter), line[logger.end() :]


def _is_message(text: str) -> bool:
    """Whether the text before a level is a message of its own, which another line ran into."""
    # "uvicorn.error" is only the name of a logger.
    return bool(text and _NO_PREFIX.search(text.replace("corn.error", "")))


# We chose this as longer than any listing of settings, and short enough to bound memory.
MAX_LINE = 1 << 16


class LineSplitter:
    """Bytes that do not decode are replaced, and an endless line is cut.

    A lone CR is a progress bar's, unless the log was `saved` and has no other line ending.
    """

    def __init__(self, encoding: str = "utf-8", saved: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        self._partial, self._splits_at_cr = "", saved

    def feed(self, data: bytes) -> list[str]:
        # A file that was truncated under its writer begins with zeros, up to its old length.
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
    """Keeps what follows a long progress bar, or else the start of a long line."""
    line = line.rstrip("\r")
    return line if len(line) <= MAX_LINE else line.rpartition("\r")[2][:MAX_LINE]


_OF_DIALECTS = "|".join(log_patterns("quotes"))
_TO_THE_END = rf"{_OF_DIALECTS}|^(?i:prompt|response|completion|user|assistant|question|answer): "
_FIELD = r"""\b(?:prompt|content|text|inputs?|outputs?|query|question|answer|completion)"""
_FIELD += r"""(?:\\?["'])? ?[:=] ?(?=\\?["'])"""
_REQUEST = r"\b[Rr]equest(?: body)?: "
_EXCEPTION = r"[\w.]*(?:Error|Exception)\b"

QUOTES_A_REQUEST = re.compile(rf'{_TO_THE_END}|{_FIELD}|"prompt":|{_REQUEST}(?!{_EXCEPTION})')
_MAY_QUOTE = re.compile(rf"""["']|equest|{_OF_DIALECTS}|^\w+: """)
_QUOTED = re.compile(
    rf"""({_TO_THE_END}).*
    |({_FIELD}|{_REQUEST})(?:"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|\\".*)
    |({_REQUEST}|"prompt":\ ?)(?!\{{["']error|\[[A-Za-z])(?:\{{.*\}}|\[.*\]|[{{\[].*)""".replace(
        "\n    ", ""
    ),
)
_UNQUOTED = re.compile(rf"({_REQUEST})(?!{_EXCEPTION}|…).*")
_FAILURE = re.compile(
    r"error|fail|exception|abort|fatal|crash|could not|cannot|unable|while |during ", re.I
)


def without_source_folder(line: str) -> str:
    """Cuts `/build/src/file.cpp:12: text` down to `file.cpp:12: text`."""
    return re.sub(r"^\S*/([\w.-]+:\d+:)", r"\1", line)


def without_quotes(level: str, message: str) -> str:
    """Leaves out a quoted request or reply, which could hold any alarming words."""
    if not _MAY_QUOTE.search(message):
        return message
    message = _QUOTED.sub(r"\1\2\3…", message)
    # After "Error processing request: " comes the error, and after "new request: " the request.
    bare = _UNQUOTED.search(message)
    if bare and level != "E" and not _FAILURE.search(message, 0, bare.start()):
        return f"{message[: bare.end(1)]}…"
    return message
