"""The run folder's format, and how to read it back. Nothing in it is ever executed."""

import contextlib
import heapq
import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from repro.core.events import Event, EventLine, Sample, parse_event
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.refusals import TOO_LONG
from repro.core.reply import Outcome, Reply
from repro.core.request import OVERLONG, Request

FORMAT = 2
RUN, SUMMARY, REPORT, SERVER_LOG = "run.json", "summary.json", "report.html", "server.log"
REQUESTS, EVENTS, SAMPLES = "requests.jsonl", "events.jsonl", "samples.jsonl"
BASELINE = "baseline.json"
JOURNAL, BOOTS = "experiment.json", "boots"  # These lie in an experiment's folder.
DOCUMENT_BYTES = 256 << 20  # The limit for a file that is read whole, such as run.json.
T = TypeVar("T")


class RecordError(Exception):
    """The folder cannot be read or written. The message says why."""


class Control(Struct, frozen=True):
    """Says which follow-up asked for a request. `inquiry`, `of` and `step` together identify it."""

    inquiry: str  # The follow-up's name, such as "divergence/decode". It must never change.
    of: int  # The request that it is a control for.
    purpose: str = ""  # It is for people to read, and nothing matches on it.
    step: int | None = None  # Its index in the follow-up. Format 1 may lack it.


class Started(Struct, kw_only=True, omit_defaults=True, tag="start", tag_field="event"):
    """`request` holds what this turn adds: its messages follow the parent's first `kept`."""

    id: int
    t: float
    boot: int
    workload: str
    conversation: int
    parent: int | None
    kept: int
    same_tools: bool  # The tools are the parent's, and are not written again.
    request: Request
    control: Control | None = None
    limit_unknown: bool = False  # The server's context limit was not known when it was sent.


class Ended(Struct, kw_only=True, omit_defaults=True, tag="end", tag_field="event"):
    id: int
    t: float
    reply: Reply
    lag: float = 0  # The seconds of its time in which the harness was not listening.
    # How far the server's cache counters rose, if they were read around it while it ran alone.
    counter_gains: dict[str, float] = {}


Item = Started | Ended | Event | Sample


class ReplyInterpreter:
    """The record holds replies as they came. This adds what follows from the rest of the record."""

    def __init__(self) -> None:
        self.usage_counts_hits = False  # Some reply has said how many of its tokens were cached.
        self._may_overflow: set[int] = set()

    def __call__(self, item: T) -> T:
        if isinstance(item, Started) and (item.limit_unknown or item.request.tag == OVERLONG):
            self._may_overflow.add(item.id)
        elif isinstance(item, Ended):
            reply, may_overflow = item.reply, item.id in self._may_overflow
            self._may_overflow.discard(item.id)
            # Where the prompt may be past the limit, a 500 that speaks of length is only a refusal.
            failed = may_overflow and reply.outcome is Outcome.ERROR and not reply.chunk_ms
            if failed and TOO_LONG.search(reply.error or ""):
                return replace(item, reply=replace(reply, outcome=Outcome.TOO_LONG))
            cached = self._unstated_hits(item) if reply.outcome is Outcome.COMPLETED else None
            if cached is not None:
                return replace(item, reply=replace(reply, cached_tokens=cached))
        return item

    def _unstated_hits(self, ended: Ended) -> int | None:
        """Some servers leave out a count of zero, and others only have a counter in /metrics."""
        reply, gains = ended.reply, ended.counter_gains
        if reply.cached_tokens is not None:
            self.usage_counts_hits = True
            return None
        if self.usage_counts_hits and reply.prompt_tokens:
            return 0
        # The counters only tell if they have seen this prompt and no other.
        asked = gains.get("cache_queries", gains.get("prompt_tokens"))
        if "cache_hits" in gains and asked == reply.prompt_tokens:
            return int(gains["cache_hits"])
        return None


class RunInfo(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    command: str
    seed: int | None = None
    started_at: str  # The wall clock's time, in ISO 8601.
    origin: float  # The monotonic clock at that moment; every `t` is on that clock.
    options: Options = msgspec.field(default_factory=Options)  # Secrets are redacted.
    hardware: dict[str, Any] = {}
    remote: bool = False  # The server is on another host.
    server: dict[str, Any] = {}  # Here and in `flags`, None means that the server did not state it.
    flags: dict[str, Any] = {}
    profile: Profile | None = None

    @property
    def users_workloads(self) -> dict[str, str]:
        """The workloads that come from the user's files, each with the name that the user knows."""
        given = {name: f"--{name}" for name in self.options.traffic_files}
        given |= {"ticket": "the ticket"} if self.options.ticket else {}
        paths = map(Path, self.options.workload)
        return given | {path.stem: path.name for path in paths if path.suffix == ".py"}


class _Versioned(Struct):
    format: int


def read_versioned(path: Path, kind: type[T]) -> T:
    with path.open("rb") as file:
        data = file.read(DOCUMENT_BYTES + 1)
    if len(data) > DOCUMENT_BYTES:
        raise RecordError(f"{path} is larger than the limit of {DOCUMENT_BYTES >> 20} MiB.")
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
            raise RecordError(
                f"{path.parent} has format {found}, and this release reads up to {FORMAT}. "
                "Upgrade repro."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise RecordError(f"{path} is damaged: {error}.") from error


class Record:
    """Reads whatever is there: the machine may have gone down in the middle of a line."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: dict[str, set[int]] = {}  # The unreadable lines of each file.
        try:
            self.info = read_versioned(folder / RUN, RunInfo)
        except OSError as error:
            if (folder / JOURNAL).exists():
                words = f"{folder} is an experiment. Give one of the runs in {folder / BOOTS}."
                raise RecordError(words) from error
            words = f"{folder} is not a run folder: {RUN}: {error.strerror}."
            raise RecordError(f"{words} Give the folder that a run recorded to.") from error

    def requests(self) -> Iterator[Started | Ended]:
        items = self._read(REQUESTS, Started | Ended)
        # Format 1 holds replies that were interpreted already. Its counts from /metrics would pass
        # for the server's own, and every unknown count after them would become a miss.
        return items if self.info.format == 1 else map(ReplyInterpreter(), items)

    def events(self) -> Iterator[Event]:
        return map(parse_event, self._read(EVENTS, EventLine))

    def samples(self) -> Iterator[Sample]:
        return self._read(SAMPLES, Sample)

    def items(self) -> Iterator[Item]:
        """Everything, in the order in which the live checks saw it."""
        return heapq.merge(self.requests(), self.events(), self.samples(), key=attrgetter("t"))

    def _read(self, name: str, kind: Any) -> Iterator[Any]:
        decode = msgspec.json.Decoder(kind).decode
        if not (self.folder / name).is_file():
            return
        with (self.folder / name).open("rb", buffering=1 << 18) as file:
            for number, line in enumerate(file, 1):
                try:
                    yield decode(line)
                except (msgspec.MsgspecError, UnicodeError, RecursionError):
                    if line.strip():
                        self.damaged.setdefault(name, set()).add(number)


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new, never a part. A link is replaced, not followed."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise RecordError(f"Cannot write {path}: {error.strerror}.") from error


def write_json(path: Path, value: object) -> None:
    write_whole(path, as_json(value))


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
