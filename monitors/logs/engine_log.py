"""The engine's log monitor: settings, load, acceptance and fatal errors."""

from collections import deque
from dataclasses import replace

from monitors import settings
from monitors.logs import stat_lines
from monitors.logs.fatal_lines import Fatal, FatalReader
from monitors.logs.fatal_rules import QUOTES_A_REQUEST
from monitors.logs.lines import plain, unwrap
from monitors.logs.sources import OnLine, Source
from monitors.types import Event, Sample, Sink

TAIL_LINES = 120
LAST_WORDS = 5  # Lines.


def _own_words(line: str) -> str:
    message = unwrap(line)[1]
    return "" if QUOTES_A_REQUEST.search(message) else message


class LogReader:
    """Takes the lines of one stream, from a launched server's own output or from a `Source`."""

    def __init__(self, sink: Sink, keep: OnLine | None = None) -> None:
        self._sink, self._keep = sink, keep
        self._fatals = FatalReader()
        self._reported: Fatal | None = None
        self._known: settings.Settings = {}
        self.lines = 0
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)

    @property
    def saw_death(self) -> bool:
        return bool(self._reported and self._reported.deadly)

    def history(self, line: str) -> None:
        """An old line tells how the server was started, but its faults are not this run's."""
        self._note_settings(_own_words(plain(line)))

    def live(self, line: str) -> None:
        if self._keep:
            self._keep(line)
        self.lines += 1
        line = plain(line)
        self.tail.append(line[:1000])
        message = _own_words(line)
        self._note_settings(message)
        if values := stat_lines.load(message):
            self._sink(Sample("log", values))
        if values := stat_lines.acceptance(message):
            self._sink(Sample("acceptance", values))
        self._fatals.feed(self.lines, line)
        # Reported at once, and again whenever a later line explains it better.
        if (fatal := self._fatals.current) and fatal != self._reported:
            self._report(fatal)

    def explain_exit(self) -> None:
        """The server ended itself. A traceback that was its last words then says why."""
        raised = self._fatals.raised
        if raised and not self._fatals.current and self.lines - raised.line < LAST_WORDS:
            self._report(raised)

    def _report(self, fatal: Fatal) -> None:
        self._reported = replace(fatal)
        data = {"cause": fatal.cause, "deadly": fatal.deadly, "rank": fatal.rank}
        self._sink(Event("log", "fatal", fatal.text, data | {"frame": fatal.frame}))

    def _note_settings(self, message: str) -> None:
        found = settings.from_line(message)
        if found and "non-default args" in message:  # vLLM may yet override these, and not say so.
            self._sink(Event(settings.ECHO, "settings", "The log repeats the command line.", found))
        elif changed := {
            key: value for key, value in found.items() if self._known.get(key) != value
        }:
            self._known |= changed
            self._sink(Event("log", "settings", "The log states settings.", changed))


class EngineLog:
    """`stale` says that what the source already holds is an earlier boot's, with other flags."""

    name = "engine log"

    def __init__(self, source: Source, reader: LogReader, stale: bool = False) -> None:
        self._source, self._reader, self._stale = source, reader, stale

    async def open(self) -> str:
        return await self._source.open((lambda _: None) if self._stale else self._reader.history)

    async def run(self) -> None:
        await self._source.follow(self._reader.live)

    def close(self) -> None:
        self._source.close()
