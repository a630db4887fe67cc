"""One pass over a record, for its checks, counts and figures."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from analysis.checks.base import Finding, Result
from analysis.exposure import Tally
from analysis.figures import Meter
from analysis.judge import Judge
from analysis.meanwhile import has_spare_core, meanwhile
from analysis.record import Item, Record
from monitors.types import Event

ROUTINE = ("phase", "profile", "settings")  # Events that are many, and no evidence.
STRETCH = 256  # Lines. The interpreter is a third faster when one reader at a time takes many.
LONG = 200_000_000  # Bytes, from which the checks get a core of their own.


class Reading(NamedTuple):
    findings: list[Finding]
    checks: list[Result]
    tally: Tally
    meter: Meter
    events: list[Event]


def read(record: Record, also: Callable[[Item], None]) -> Reading:
    with _collecting_rarely():
        if record.size >= LONG and has_spare_core():
            with meanwhile(lambda: _check(record)) as checked:
                counted = _count(record, Judge(record.info, checks=()), also)
                findings, checks = checked()
        else:
            counted = _count(record, judge := Judge(record.info), also)
            findings, checks = _conclude(judge)
    return Reading(findings, checks, *counted)


def _count(
    record: Record, judge: Judge, also: Callable[[Item], None]
) -> tuple[Tally, Meter, list[Event]]:
    tally, meter, events = Tally(), Meter(record.info), list[Event]()
    for stretch in _stretches(record):
        for item, exchange in zip(stretch, judge.feed_all(stretch), strict=True):
            meter.feed(item, exchange)
        for feed in (tally.feed, also):
            for item in stretch:
                feed(item)
        events += [e for e in stretch if isinstance(e, Event) and e.kind not in ROUTINE]
    return tally, meter, events


def _check(record: Record) -> tuple[list[Finding], list[Result]]:
    judge = Judge(record.info)
    for stretch in _stretches(record):
        judge.feed_all(stretch)
    return _conclude(judge)


def _conclude(judge: Judge) -> tuple[list[Finding], list[Result]]:
    results = judge.results()  # Which settles the last findings.
    return judge.findings, results


def _stretches(record: Record) -> Iterator[list[Item]]:
    items = record.items()
    while stretch := list(islice(items, STRETCH)):
        yield stretch


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Lines come and go by the million, and looking for cycles would take a fifth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
