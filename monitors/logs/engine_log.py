"""Turns an engine's log into events and samples: settings, load, acceptance and fatal errors."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import islice

from repro.core.events import (
    Compiling,
    FatalLine,
    Gap,
    Sample,
    SettingsStated,
    Sink,
    WorkerRetiring,
)
from repro.monitors import settings
from repro.monitors.base import Status
from repro.monitors.logs import activity_lines
from repro.monitors.logs.backlog import MAY_BE_OLD, is_stale
from repro.monitors.logs.fatal_lines import OPENERS, Fatal, FatalReader
from repro.monitors.logs.lines import plain, unwrap, without_quotes
from repro.monitors.logs.prefilter import Prefilter
from repro.monitors.logs.sources import OnLines, Source
from repro.monitors.logs.supervisor_lines import RECYCLING
from repro.monitors.rate_limit import RateLimiter
from repro.servers.dialect import Settings

TAIL_LINES = 120  # We chose this to hold a whole traceback with the lines that led up to it.
AFTER_FATAL = 40  # An excerpt of a long dump ends at most this many lines after its fatal line.
LAST_LINES = 5  # We chose this many lines as the very end of a log.
# We chose these limits on what is kept, in characters. A line counts as at least `LINE_COST`.
AT_ONCE, A_SECOND, LINE_COST = 4 << 20, 200 << 10, 100
FLOODED = (
    f"The log floods. Beyond {A_SECOND >> 10} KiB a second, only fatal lines and those before "
    "them are kept."
)

_prefilter = cache(Prefilter)


def _cost(lines: Collection[str]) -> int:
    return max(sum(map(len, lines)), LINE_COST * len(lines))


def _message_of(line: str) -> str:
    return without_quotes(*unwrap(line))


class LogReader:
    """Takes the lines of one stream, from a launched server's own output or from a `Source`."""

    def __init__(self, sink: Sink, keep: OnLines | None = None) -> None:
        self._sink, self._keep = sink, keep
        self._fatals = FatalReader()
        self._reported: Fatal | None = None
        self._known: Settings = {}
        # These limit ordinary lines, fatal lines in a flood, and the lines before those.
        self._ordinary, self._fatal, self._before = (
            RateLimiter(AT_ONCE, A_SECOND) for _ in range(3)
        )
        self._held: deque[str] = deque(maxlen=TAIL_LINES)  # These are the latest lines of a flood.
        self._flooded = False
        # A boot compiles hundreds of kernels. Those that announce a long wait are counted apart.
        self._compiles = [RateLimiter(20, 1), RateLimiter(20, 1)]
        self._received = 0
        self.lines = 0  # This counts the lines that went into the tail.
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._tail_when_fatal: list[str] = []

    @property
    def excerpt(self) -> list[str]:
        """The tail, unless a long dump of stacks or registers has pushed the fatal line out."""
        fatal = self._fatals.current
        is_lost = fatal and self._received - fatal.line >= TAIL_LINES
        return self._tail_when_fatal if is_lost else list(self.tail)

    @property
    def saw_death(self) -> bool:
        return bool(self._reported and self._reported.deadly)

    def history(self, lines: list[str]) -> None:
        """Old lines tell how the server was started, but their faults are not this run's."""
        for at in _prefilter(settings.STATEMENTS).pick(lines):
            self._note_settings(_message_of(plain(lines[at])))

    def warn_if_fatal(self, lines: list[str]) -> None:
        """Warns of a fatal line that was taken for old, but may be a quiet log's first new one."""
        reader = FatalReader()
        for number, line in enumerate(lines):
            if not is_stale(line):
                reader.feed(number, plain(line))
        if fatal := reader.current:
            self._sink(Gap(f"A line is not judged, as {MAY_BE_OLD}: {fatal.text}", source="log"))

    def live(self, lines: list[str]) -> None:
        """Takes new lines. In a flood few are kept, but each that could be fatal is read."""
        first, self._received = self._received + 1, self._received + len(lines)
        if self._ordinary.take(_cost(lines)):
            self.catch_up()
            for start in range(0, len(lines), AFTER_FATAL):
                self._note_all(part := lines[start : start + AFTER_FATAL])
                for number, line in enumerate(part, first + start):
                    self._look_for_fatal(number, line)
            return
        if not self._flooded:
            self._flooded = True
            self._sink(Gap(FLOODED, source="log"))
        for at in islice(activity_lines.prefilter().pick(lines), 10):
            self._note_compiling(plain(lines[at]), _message_of(plain(lines[at])))
        start = 0
        for at in _prefilter(OPENERS).skim(lines, lambda: self._fatals.idle):
            if self._look_for_fatal(first + at, lines[at]) and self._fatal.take(_cost([lines[at]])):
                self._held.extend(lines[max(start, at - TAIL_LINES) : at])
                start, before = at + 1, self._release()
                kept = before if self._before.take(_cost(before)) else []
                self._note_all([*kept, lines[at]])
        self._held.extend(lines[max(start, len(lines) - TAIL_LINES) :])

    def catch_up(self) -> None:
        """Keeps the latest lines of a flood, which may be the last that the server wrote."""
        self._note_all(self._release())

    def _release(self) -> list[str]:
        held = list(self._held)
        self._held.clear()
        return held

    def _note_all(self, lines: list[str]) -> None:
        if self._keep and lines:
            self._keep(lines)
        for entry in lines:
            for line in plain(entry).split("\n"):
                self._note(line)

    def _note(self, line: str) -> None:
        self.lines += 1
        self.tail.append(line[:1000])
        message = _message_of(line)
        self._note_settings(message)
        if values := activity_lines.load(message):
            self._sink(Sample("log", values))
        if values := activity_lines.acceptance(message):
            self._sink(Sample("acceptance", values))
        self._note_compiling(line, message)
        if RECYCLING.search(message):
            self._sink(WorkerRetiring(line[:1000], source="log"))

    def _look_for_fatal(self, number: int, entry: str) -> bool:
        """A fatal error is reported at once, and again whenever a later line explains it better."""
        found = False
        for line in plain(entry).split("\n"):
            self._fatals.feed(number, line)
            if (fatal := self._fatals.current) and fatal != self._reported:
                self._report(fatal)
                found = True
        return found

    def explain_exit(self) -> None:
        """Call this when the server has exited. A traceback at the log's end then says why."""
        raised = self._fatals.raised
        if raised and not self._fatals.current and self._received - raised.line < LAST_LINES:
            self._report(raised)

    def _report(self, fatal: Fatal) -> None:
        self._reported, self._tail_when_fatal = replace(fatal), list(self.tail)
        self._sink(
            FatalLine(fatal.text, fatal.cause, fatal.deadly, fatal.rank, fatal.frame, source="log")
        )

    def _note_compiling(self, line: str, message: str) -> None:
        data = activity_lines.compiling(message)
        if data is not None and self._compiles[bool(data)].take(1):
            self._sink(Compiling(line[:1000], data.get("seconds", 0), source="log"))

    def _note_settings(self, message: str) -> None:
        found = settings.from_line(message)
        if found and settings.ECHO_LINE.search(message):
            self._sink(
                SettingsStated("The log repeats the command line.", found, source=settings.ECHO)
            )
        elif changed := {
            key: value for key, value in found.items() if self._known.get(key) != value
        }:
            self._known |= changed
            self._sink(SettingsStated("The log states settings.", changed, source="log"))


class EngineLog:
    """Monitors one log. With `stale`, its old lines are an earlier boot's, and are ignored."""

    name = "engine log"

    def __init__(self, source: Source, reader: LogReader, stale: bool = False) -> None:
        self._source, self._reader, self._stale = source, reader, stale
        self._opened = False

    async def open(self) -> str:
        await self._source.open(self._on_history)
        self._opened = True
        return self.status().detail

    def _on_history(self, lines: list[str]) -> None:
        if not self._stale:
            self._reader.history(lines)
        if self._opened:
            self._reader.warn_if_fatal(lines[-LAST_LINES:])

    def status(self) -> Status:
        return self._source.status()

    async def catch_up(self) -> None:
        await self._source.catch_up()

    async def run(self) -> None:
        await self._source.follow(self._reader.live)

    def close(self) -> None:
        self._source.close()
