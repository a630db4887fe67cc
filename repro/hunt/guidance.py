"""Chooses a boot's next case, from what the server has made of the earlier ones."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from repro.hunt.cases import Case, Step
from repro.hunt.corpus import Corpus, Entry
from repro.hunt.feedback import Observation
from repro.hunt.growth import Growth
from repro.hunt.mutators import Mutator
from repro.workloads.features.feature import Feature

GROWTH_SHARE = 0.25  # While records are being set, growing gets this share of the time.
UNCHANGED_SHARE = 0.5  # While some cases have never run, they get this share of the other picks.
# Made-up values must be tried by the thousand, so this share of the rest are one short request.
FRESH_SHARE = 0.4
# A rare fault takes much traffic of one kind to show, such as seeded repeats. So this share of the
# mutants serve the kind of exposure that has had the least time, and some only get new texts.
BALANCING_SHARE, NEW_TEXTS_SHARE = 0.7, 0.4
LEAST_SECONDS = 0.05


class Choice(NamedTuple):
    case: Case
    parent: Entry
    grown_in: str | None = None  # The dimension in which it is to set a record.
    aim: str | None = None  # The kind of exposure that it is to add to.


class Guide:
    def __init__(self, corpus: Corpus, growth: Growth, rng: Random) -> None:
        self.corpus, self._growth, self._rng, self._mutator = corpus, growth, rng, Mutator(rng)
        self._seconds = self._growth_seconds = 0.0
        self._seconds_for = defaultdict[str, float](float)  # By the kind of exposure.

    def choose(self, features: Sequence[Feature]) -> Choice:
        """`features` are those that the server accepts."""
        rng, corpus = self._rng, self.corpus
        may_grow = self._growth_seconds <= GROWTH_SHARE * self._seconds
        if may_grow and (grown := self._growth.next_case()):
            return Choice(grown[1], Entry((Step(),)), grown_in=grown[0])
        due = [entry for entry in corpus.entries if entry.is_due]
        if due and rng.random() < UNCHANGED_SHARE:
            entry = max(due, key=lambda each: each.weight * rng.uniform(0.5, 1))
            entry.is_due = False  # It counts as run beforehand, since it may be the boot's end.
            return Choice(entry.case, entry)
        parent, aim = corpus.pick(rng), None
        if rng.random() < FRESH_SHARE:
            return Choice(self._mutator.fresh(), Entry((Step(),), parent.worth, parent.seconds))
        if rng.random() < BALANCING_SHARE and (kinds := sorted(corpus.kinds_of_exposure())):
            aim = min(kinds, key=self._seconds_for.__getitem__)
            parent = rng.choice(corpus.best_for(aim))
            if rng.random() < NEW_TEXTS_SHARE:
                return Choice(parent.case, parent, aim=aim)
        mutant = self._mutator.mutant(parent.case, rng.choice(corpus.entries).case, features)
        return Choice(mutant, parent, aim=aim)

    def learn(self, choice: Choice, seen: Observation) -> None:
        self._seconds += seen.seconds
        self._growth_seconds += seen.seconds * bool(choice.grown_in)
        self._growth.note(seen.served, seen.seconds, choice.grown_in)
        # A kind that this boot cannot give, or whose cases are avoided, must not get all the picks.
        for kind in filter(None, {*seen.exposure, choice.aim}):
            self._seconds_for[kind] += max(seen.seconds, LEAST_SECONDS)
        self.corpus.consider(choice.case, choice.parent, seen)
