"""The cases that drew something new from a server, and how the next one to mutate is chosen."""

from collections import Counter
from heapq import nlargest
from pathlib import Path
from random import Random
from typing import Annotated

from msgspec import Meta, Struct

from repro.core.record import FORMAT, RecordError, read_versioned
from repro.core.trace import key_of
from repro.hunt.cases import Case
from repro.hunt.feedback import WORTH, Observation, kind_of

CORPUS = "corpus.json"
MOST_ENTRIES, MOST_SIGNALS = 2000, 200_000
SEED_WORTH, MOST_WORTH = 2.0, 30.0
OVERHEAD_SECONDS = 0.3  # This keeps the very cheapest cases from getting all the picks.
BEST = 3  # Each kind of exposure is sought from this many cases.
PATIENCE = 8  # After this many mutants with nothing new, a case is picked half as often.


class Entry(Struct, omit_defaults=True):
    case: Case
    worth: Annotated[float, Meta(gt=0, le=MOST_WORTH)] = SEED_WORTH
    seconds: Annotated[float, Meta(ge=0)] = 0  # What it takes to run, once that is known.
    barren: Annotated[int, Meta(ge=0)] = 0  # Its mutants since the last that drew a new signal.
    is_due: bool = False  # It has yet to be run unchanged.
    exposure: dict[str, Annotated[int, Meta(gt=0)]] = {}  # See `Observation`.

    def rate(self, kind: str) -> float:
        return self.exposure.get(kind, 0) / (OVERHEAD_SECONDS + self.seconds)

    @property
    def weight(self) -> float:
        return self.worth / (OVERHEAD_SECONDS + self.seconds) / (1 + self.barren / PATIENCE)


class Corpus(Struct, kw_only=True):
    format: int = FORMAT
    entries: list[Entry] = []
    signals: set[str] = set()  # All that have been seen.

    def pick(self, rng: Random) -> Entry:
        return rng.choices(self.entries, [entry.weight for entry in self.entries])[0]

    def kinds_of_exposure(self) -> set[str]:
        return {kind for entry in self.entries for kind in entry.exposure}

    def best_for(self, kind: str) -> list[Entry]:
        """The cases that give the most exposure of this kind, for their time."""
        able = (entry for entry in self.entries if kind in entry.exposure)
        return nlargest(BEST, able, key=lambda entry: entry.rate(kind))

    def consider(self, case: Case, parent: Entry, seen: Observation) -> None:
        """Keeps the case if it drew new signals, or is the best for some kind of exposure."""
        new = seen.new if len(self.signals) < MOST_SIGNALS else set()
        self.signals |= new
        parent.barren = 0 if new else parent.barren + 1
        if case == parent.case:
            parent.exposure = seen.exposure or parent.exposure
            return
        worth = min(MOST_WORTH, sum(WORTH[kind_of(signal)] for signal in new)) or SEED_WORTH
        entry = Entry(case, round(worth, 2), round(seen.seconds, 3), exposure=seen.exposure)
        if new or any(self._would_lead(entry, kind) for kind in seen.exposure):
            self.entries.append(entry)

    def _would_lead(self, entry: Entry, kind: str) -> bool:
        return all(entry.rate(kind) > e.rate(kind) for e in self.best_for(kind))

    def merge(self, other: "Corpus") -> None:
        """`other` is what a boot has made of an earlier state of this corpus."""
        by_case = {key_of(entry.case): entry for entry in (*self.entries, *other.entries)}
        self.entries = list(by_case.values())
        best = {id(entry) for each in self.kinds_of_exposure() for entry in self.best_for(each)}
        self.entries.sort(key=lambda entry: (id(entry) not in best, -entry.weight))
        del self.entries[MOST_ENTRIES:]
        self.signals |= other.signals

    def coverage(self) -> dict[str, int]:
        counts = Counter(map(kind_of, self.signals))
        return {kind: counts[kind] for kind in WORTH}


def read(folder: Path) -> Corpus:
    try:
        corpus = read_versioned(folder / CORPUS, Corpus)
    except OSError as error:
        raise RecordError(f"Cannot read the corpus of {folder}: {error.strerror}.") from error
    # We save no whole request. One in a stranger's file could name any route.
    corpus.entries = [e for e in corpus.entries if not any(step.given for step in e.case)]
    corpus.signals = {signal for signal in corpus.signals if kind_of(signal) in WORTH}
    return corpus
