"""What a check is given and what it returns."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from analysis.record import Item, RunInfo

_VARYING = re.compile(r"0x[0-9a-fA-F_]+|\b(?=[a-f-]*\d)[0-9a-f-]{8,}\b|\d+(?:\.\d+)?")


class Verdict(StrEnum):
    PASS = "pass"
    UNKNOWN = "unknown"
    FAIL = "fail"


class Result(Struct):
    name: str
    verdict: Verdict
    reason: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One symptom. Those close in time are joined into a fault."""

    kind: str
    t: float  # When it was seen.
    summary: str
    signature: str
    weight: int = 0  # Among findings of one kind, the heaviest names the fault.
    since: float | None = None  # When it began, if that was earlier.
    request: int | None = None

    @property
    def onset(self) -> float:
        return self.t if self.since is None else self.since


def generalise(text: str) -> str:
    """Without the addresses, ids, ranks and sizes that differ between two cases of one fault."""
    return " ".join(_VARYING.sub("N", text).split())[:160]


class Check(ABC):
    name: str

    def __init__(self, info: RunInfo) -> None:
        self.info = info
        self.findings: list[Finding] = []

    @abstractmethod
    def feed(self, item: Item) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """The record has ended: settle whatever was waiting for more."""

    @abstractmethod
    def otherwise(self) -> tuple[Verdict, str]:
        """The result when there is no finding. No evidence is not a pass."""

    def result(self) -> Result:
        if self.findings:
            heaviest = max(self.findings, key=lambda finding: finding.weight)
            return Result(self.name, Verdict.FAIL, heaviest.summary)
        return Result(self.name, *self.otherwise())
