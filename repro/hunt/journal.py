"""`hunt.json`: all that a hunt has done and found. Its summary and its page follow from this."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from repro.analysis.faults.listing import Fault
from repro.analysis.summary import Shrunk
from repro.core.record import FORMAT, RecordError, read_versioned
from repro.experiments.verdicts.journal import Name

HUNT = "hunt.json"
Status = Literal["waiting", "confirmed", "duplicate", "unconfirmed"]
# A finding's folder lies in one of these. It is an ordinary run folder, with the fault's shrink.
PLACES: dict[Status, str] = {
    "waiting": "unconfirmed",
    "confirmed": "findings",
    "duplicate": "duplicates",
    "unconfirmed": "unconfirmed",
}
NAME_CHARS = 48


class Finding(Struct, kw_only=True):
    name: Name
    fault: Fault
    status: Status = "waiting"
    found_seconds: float  # The hunt's time at which it was first seen.
    boots: int = 1  # The boots that showed it.
    arms: list[str]  # The configuration that showed it. Its reproducer is verified on that one.
    tries: int = 0  # The shrinks that have come to their end.
    obstacle: str = ""  # Why it is unconfirmed.
    shrunk: Shrunk | None = None
    trigger: list[str] = []  # The traits of the shrunk trace.
    avoided: list[str] = []  # No request with all of these traits is sent any more.
    flags_tried: bool = False
    flags_unsure: bool = False  # An arm stands in `needs` only because its boots could not tell.
    needs: list[str] = []  # Its script passed without each of these arms,
    cured_by: list[str] = []  # and with each of these.
    spare: list[str] = []  # Of those, the ones that a duplicate showed only this script to need.
    duplicate_of: str | None = None

    @property
    def conditions(self) -> dict[str, bool]:
        """Says of each arm that matters whether the bug needs it on or off."""
        of_script = dict.fromkeys(self.needs, True) | dict.fromkeys(self.cured_by, False)
        return {arm: wanted for arm, wanted in of_script.items() if arm not in self.spare}

    def applies_to(self, arms: Collection[str]) -> bool:
        """Whether a server with these arms is expected to have this bug."""
        return all((arm in arms) == wanted for arm, wanted in self.conditions.items())


class Boot(Struct, kw_only=True):
    arms: list[str]
    ended: float  # The hunt's time.
    seconds: float  # With its start-up.
    start_up: float = 0
    ready: bool = True
    requests: int = 0
    tokens: int = 0
    cases: int = 0
    doubt: str | None = None  # Why it tested too little to be called clean.
    gain: float = 0  # The worth of the signals and the findings that were new.
    signals: int = 0  # The signals that the hunt knew at its end.
    said: str = ""  # Why it did not start.


class Journal(Struct, kw_only=True):
    format: int = FORMAT
    version: str
    started_at: str
    seed: int
    options: dict[str, Any]  # Secrets are redacted.
    seconds: float = 0
    triage_seconds: float = 0  # The workers' time that went into findings that could wait.
    begun: int = 0  # The boots that were begun. Each has a seed of its own.
    introduction: str = ""  # The server's name, version and model.
    hosts: list[str] = []
    server: dict[str, Any] = {}  # The first boot states these two.
    flags: dict[str, Any] = {}
    has_gpu: bool = False
    boots: list[Boot] = []
    findings: list[Finding] = []
    statuses: dict[str, str] = {}  # What each feature's trial showed.
    tried: dict[str, set[str]] = {}  # The trials and the growth that each configuration has had.
    turns: dict[str, int] = {}  # The boots in which each of a soak's workloads has had a turn.
    passed: set[str] = set()  # The checks that have passed on some boot.
    unknown: dict[str, str] = {}  # Each of the others, with the last reason.

    def having(self, *statuses: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status in statuses]


def name_for(number: int, signature: str) -> str:
    words = "-".join(re.findall(r"[a-z0-9]+", signature.lower()))
    stem = words if len(words) <= NAME_CHARS else words[: NAME_CHARS + 1].rpartition("-")[0]
    return f"{number:02}-{stem}".rstrip("-")


def is_hunt(folder: Path) -> bool:
    return (folder / HUNT).exists()


def read(folder: Path) -> Journal:
    try:
        return read_versioned(folder / HUNT, Journal)
    except OSError as error:
        raise RecordError(f"{folder} is not a hunt's folder: {HUNT}: {error.strerror}.") from error


def folder_of(hunt: Path, finding: Finding) -> Path:
    """A hunt may have been killed between a change of the status and the folder's move."""
    places = (hunt / place / finding.name for place in PLACES.values())
    return next(filter(Path.is_dir, places), hunt / PLACES[finding.status] / finding.name)
