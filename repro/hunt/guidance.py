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
# A rare fault takes many tokens to show, and only some comparisons can see it. So this share of the
# mutants serve the comparison that has had the least time, and some of those only get new texts.
BALANCING_SHARE, NEW_TEXTS_SHARE = 0.7, 0.4


class Choice(NamedTuple):
    case: Case
    parent: Entry
    grown_in: str | None = None  # The dimension in which it is to set a record.
    comparison: str | None = None  # The kind of comparison that it is to give tokens to.


class Guide:
    def __init__(self, corpus: Corpus, growth: Growth, rng: Random) -> None:
        self.corpus, self._growth, self._rng, self._mutator = corpus, growth, rng, Mutator(rng)
        self._seconds = self._growth_seconds = 0.0
        self._seconds_for = defaultdict[str, float](float)  # By the kind of comparison.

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
        parent, comparison = corpus.pick(rng), None
        if rng.random() < FRESH_SHARE:
            return Choice(self._mutator.fresh(), Entry((Step(),), parent.worth, parent.seconds))
        if rng.random() < BALANCING_SHARE and (kinds := sorted(corpus.comparisons())):
            comparison = min(kinds, key=self._seconds_for.__getitem__)
            parent = rng.choice(corpus.best_for(comparison))
            if rng.random() < NEW_TEXTS_SHARE:
                return Choice(parent.case, parent, comparison=comparison)
        mutant = self._mutator.mutant(parent.case, rng.choice(corpus.entries).case, features)
        return Choice(mutant, parent, comparison=comparison)

    def learn(self, choice: Choice, seen: Observation) -> None:
        self._seconds += seen.seconds
        self._growth_seconds += seen.seconds * bool(choice.grown_in)
        self._growth.note(seen.served, seen.seconds, choice.grown_in)
        # A comparison that this configuration cannot make must not get all further picks.
        for comparison in {*seen.compared, choice.comparison} - {None}:
            self._seconds_for[str(comparison)] += seen.seconds
        self.corpus.consider(choice.case, choice.parent, seen)
