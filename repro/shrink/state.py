"""`shrink.json`: the best case so far, how surely it fails, and all that resuming needs."""

from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from repro.analysis.results import RequiredFeatures
from repro.core.record import FORMAT, RecordError, read_versioned
from repro.core.request import CHAT, COMPLETIONS, Json
from repro.core.trace import Disconnect, Notes, Operation, Start, Trace, key_of
from repro.shrink import texts

SHRINK, SCRIPT, CANDIDATE, ISSUE = "shrink.json", "reproducer.py", "candidate.py", "issue.md"
# Migrating a damaged file may raise any of these.
MALFORMED = (
    msgspec.ValidationError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
)
Count = Annotated[int, Meta(ge=1)]
Needed = Literal["each request", "concurrency", "sampling"]


class Hit(Struct):
    """A try in which the fault showed."""

    rounds: Count
    seconds: float


class BestCase(Struct, kw_only=True):
    """A trace that has shown the fault, on a fresh boot if the server can be restarted."""

    trace: Trace = field(name="case")
    hits: Annotated[list[Hit], Meta(min_length=1)]
    # The fault comes in the first round, after about as many rounds each time, or at random.
    # This is empty until it has been measured.
    comes: Literal["", "at once", "by count", "by chance"] = ""
    missed: Annotated[float, Meta(ge=0, lt=1)] = 0  # The share of boots that never show it.

    def __post_init__(self) -> None:
        if not self.trace.operations:
            raise ValueError("the case has no request")


class Reproducer(Struct, kw_only=True):
    """What `reproducer.py` holds, and how that very file fared."""

    trace: Trace = field(name="case")
    source: str  # The report and the issue show this text. It is never executed.
    rounds: Count  # The fault has this many rounds in which to show.
    rounds_sent: Count  # Some detectors need a few rounds more before they can tell.
    controls: int
    longest_prompt: int  # An estimate, in tokens.
    lines: int
    fresh: bool  # Each try had a boot of its own.
    tries: int
    hits: Annotated[list[Hit], Meta(min_length=1)]
    needs: list[Needed] = []  # The fault went away when one of these was taken from this trace.
    said: str  # What the script printed when the fault showed.
    log: str = ""  # The end of the server's log at that time.
    # These describe the server that it was verified on.
    command: str = ""  # It is empty if repro did not start the server.
    url: str = ""
    server: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    hardware: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if not self.trace.operations:
            raise ValueError("the case has no request")


class Shrink(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    signature: str
    recorded: int = 0  # The requests before the fault.
    own_text: bool = False  # Those requests held the user's traces or prompts.
    server: str = ""  # A digest of how it is started. What follows holds for that server alone.
    best: BestCase | None = None
    rejected: list[str] = []  # The digests of the candidates that did not show the fault.
    finished: bool = False  # No pass can make `best` simpler.
    reproducer: Reproducer | None = None
    flags: RequiredFeatures | None = None  # A hunt has run the reproducer under other flags.
    obstacle: str = ""  # Why the last shrink did not end in a reproducer.
    seconds: float = 0
    tries: int = 0
    boots: int = 0
    written: dict[str, str] = {}  # The digest of each file, to know one that was edited since.


def read(folder: Path) -> Shrink | None:
    path = folder / SHRINK
    try:
        document = read_versioned(path, dict[str, Any])
    except FileNotFoundError:
        return None
    except OSError as error:
        raise RecordError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        if document["format"] == 1:
            document = from_format_1(document, _unedited_script(folder, document)) | {
                "format": FORMAT
            }
        return msgspec.convert(document, Shrink)
    except MALFORMED as error:
        raise RecordError(f"{path} is damaged: {error}.") from error


def _unedited_script(folder: Path, document: dict[str, Any]) -> str:
    written = document.get("written", {}).get(SCRIPT)
    is_ours = written and digest_of_file(folder / SCRIPT) == written
    return (folder / SCRIPT).read_text(errors="replace") if is_ours else ""


def file_digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def digest_of_file(path: Path) -> str | None:
    try:
        return file_digest(path.read_bytes()) if path.is_file() else None
    except OSError:
        return None


def from_format_1(document: Json, script: str) -> Json:
    """`script` is the folder's reproducer.py, if that is still as it was written."""
    if best := document.get("best"):
        best["case"] = msgspec.to_builtins(_trace_of(best["case"]))
    if found := document.get("reproducer"):
        trace, symptom = _trace_of(found["case"]), found.pop("symptom")
        check, cut = symptom["check"], symptom.get("cut", 0)
        watched = {key_of(each.body) for each in trace.operations if each.notes.watched}
        fixed = {"acceptance": 2, "gauge": 1, "slowdown": 6 * max(1, cut)}
        fixed |= {"cache_miss": 1 + (cut or 5), "slow_level": 3 * (2 * cut + 1)}
        controlled = symptom.get("reference") or check == "decode"
        ratio = symptom.get("tokens_per_char", 0.35)
        found |= {
            "case": msgspec.to_builtins(trace),
            "source": script,
            "rounds_sent": found["rounds"] + (3 if check == "gauge" else 0),
            "controls": (len(watched) if controlled else 0) + fixed.get(check, 0),
            "longest_prompt": max(texts.prompt_tokens(body, ratio) for body in trace.bodies),
        }
    return document


def _trace_of(case: Json) -> Trace:
    first, *others = map(_wave, case["waves"])
    return replace(first.then(*others), isolation=case.get("isolation", ""))


def _wave(lanes: list[Json]) -> Trace:
    """The lanes of a wave began together, and each sent its steps in turn."""
    operations: list[Operation] = []
    last_of_lane: dict[int, int] = {}
    lanes, waited = sorted(lanes, key=lambda lane: lane["steps"][0].get("wait", 0)), 0.0
    for turn in range(max(len(lane["steps"]) for lane in lanes)):
        for at, lane in enumerate(lanes):
            for step in lane["steps"][turn : turn + 1]:
                wait = step.get("wait", 0)
                start = (
                    Start((last_of_lane[at],), delay=wait)
                    if turn
                    else Start(delay=round(wait - waited, 2))
                )
                last_of_lane[at], waited = len(operations) + 1, wait
                operations.append(_operation(step, last_of_lane[at], start, lane.get("copies", 1)))
    return Trace(operations=operations)


def _operation(step: dict[str, Any], number: int, start: Start, copies: int) -> Operation:
    leave = Disconnect(step.get("hang_up_chunks"), step.get("hang_up_seconds"))
    return Operation(
        id=number,
        endpoint=CHAT if "messages" in step["body"] else COMPLETIONS,
        body=step["body"],
        cold=step.get("cold", False),
        copies=copies,
        start=start,
        disconnect=leave if leave != Disconnect() else None,
        notes=Notes(watched=step.get("watched", False), refusable=step.get("refusable", False)),
    )
