"""One boot of a hunt. It is an ordinary soak, in which mutated cases get most of the turns."""

import dataclasses
from collections import deque
from collections.abc import Container
from functools import partial
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from repro.analysis.privacy.prompts import OWN_WORKLOADS
from repro.core.events import ProfileLearned
from repro.core.exchange import Exchange
from repro.core.record import Item
from repro.core.trace import Operation
from repro.hunt import traits
from repro.hunt.cases import Case, Step
from repro.hunt.corpus import Corpus, Entry
from repro.hunt.feedback import Observer
from repro.hunt.mutators import Mutator
from repro.hunt.rendering import Rendering, decode_rate, estimated_seconds
from repro.runner.run import Run
from repro.workloads import feature_table
from repro.workloads.catalogue import LOAD, Workload
from repro.workloads.features import by_name, planning
from repro.workloads.plan import Plan, Waves

WORKLOAD = "mutants"
MUTANTS_WEIGHT, TURNS = 3, 3  # Mutants get this many times the others' time, in this many turns.
CONTROLS = 4  # A mutant is only judged by its controls, so they get this many times the usual time.
OTHER_WORKLOADS = 2  # A boot runs this many of a soak's workloads beside the mutants.
LOAD_SHARE = 0.1  # This share of the boots also have a soak's load.
# A boot lasts this many times its start-up with the preflight, and long enough for one client to
# get these tokens.
TIMES_START_UP, LEAST_TOKENS = 5, 8000
NOISE_SECONDS, TRIALS_SECONDS = 4, 10
# This share of the cases are sent again word for word, long after, and held to their first run.
RETURN_SHARE, REMEMBERED = 0.08, 100
MOST_GIVEN, LONGEST_GIVEN = 200, 4096  # So many of the user's requests are kept, up to this length.


class Assignment(Struct, kw_only=True):
    """What a boot is told of the hunt so far. It hands the same back, with what it has learned."""

    corpus: Corpus
    statuses: dict[str, str] = {}  # What each feature's trial showed, in any configuration.
    tried: set[str] = set()  # The features that have had their trial in this configuration.
    avoid: list[set[str]] = []  # A request that has all the traits of one of these is not sent.
    least_seconds: float = 0  # If given, the boot is cut to this, or to what a slow server needs.
    guided: bool = True  # Without guidance, cases are kept at random. It is for benchmarks.
    cases: int = 0  # The mutants of which the server served some part.


class Explorer:
    """It sets a run up to be such a soak, and fills in the assignment as the run goes on."""

    def __init__(self, run: Run, assignment: Assignment) -> None:
        self._assignment, self._rng = assignment, Random(f"{run.options.seed}/hunt")
        self._mutator = Mutator(self._rng)
        self._recent = deque[tuple[Case, int]](maxlen=REMEMBERED)
        # The user's own requests are mutated too, but none is saved in the corpus.
        self._given = {name: Corpus(signals=assignment.corpus.signals) for name in OWN_WORKLOADS}
        self._observer = Observer(run)
        run.on_exchange.append(self._keep_if_given)
        run.listeners.append(partial(self._fit_duration, run))
        run.avoids = self._avoids
        run.workloads = self._workloads(run.workloads, run.info.users_workloads)

    def _workloads(self, given: list[Workload], users: Container[str]) -> list[Workload]:
        """`revisit` comes first, since the checks learn the server's noise from it."""
        own = [each for each in given if each.name in users]
        usual = [
            each for each in given if each not in own and each.name not in ("features", "load")
        ]
        others = self._rng.sample(usual[1:], min(OTHER_WORKLOADS, len(usual[1:])))
        others = [dataclasses.replace(each, first_turn=0, weight=1) for each in (*others, *own)]
        others += [
            Workload(each.name, partial(self._mutants, self._given[each.name]), 2)
            for each in own
            if each.name in self._given
        ]
        weight = MUTANTS_WEIGHT * (2 + len(others)) / TURNS
        waves = partial(self._mutants, self._assignment.corpus)
        mutants = Workload(WORKLOAD, waves, weight, controls=CONTROLS)
        first = [dataclasses.replace(w, first_turn=NOISE_SECONDS, weight=1) for w in usual[:1]]
        trials = Workload("features", self._trials, 1, first_turn=TRIALS_SECONDS, urgent=True)
        load = [LOAD] if LOAD in given and self._rng.random() < LOAD_SHARE else []
        half = len(others) // 2
        return [*first, trials, mutants, *others[:half], mutants, *others[half:], mutants, *load]

    def _fit_duration(self, run: Run, item: Item) -> None:
        least, most = self._assignment.least_seconds, run.options.duration
        if isinstance(item, ProfileLearned) and item.settled and least and most:
            start_up, rate = item.t - run.info.origin, decode_rate(item.profile)
            wanted = max(least, TIMES_START_UP * start_up, LEAST_TOKENS / rate)
            run.options.duration = run.info.options.duration = round(min(most, wanted), 1)

    def _trials(self, plan: Plan) -> Waves:
        """Tries the features that this configuration has not, and first those that none has."""
        assignment = self._assignment
        if plan.feature_statuses is not assignment.statuses:
            plan.feature_statuses.update(assignment.statuses)
            assignment.statuses = plan.feature_statuses
        if not plan.feature_statuses:
            yield feature_table.first_uses(plan)
        waiting = [each for each in by_name().values() if each.name not in assignment.tried]
        known = {
            name for name, status in assignment.statuses.items() if status != planning.ACCEPTED
        }
        for feature in sorted(waiting, key=lambda each: (each.lethal, each.name in known)):
            # It counts as tried beforehand, since its trial may be the boot's end.
            assignment.tried.add(feature.name)
            yield from feature_table.trial(plan, feature)

    def _mutants(self, corpus: Corpus, plan: Plan) -> Waves:
        rng = self._rng
        for entry in corpus.entries:
            entry.seconds = entry.seconds or estimated_seconds(entry.case, plan.profile)
        while corpus.entries:
            if self._recent and corpus is self._assignment.corpus and rng.random() < RETURN_SHARE:
                case, nonce = rng.choice(self._recent)
                yield from Rendering(case, plan, nonce).waves()
            parent, other = self._pick(corpus), rng.choice(corpus.entries)
            features = planning.combinable(plan.feature_statuses)
            case, nonce = (
                self._mutator.mutant(parent.case, other.case, features),
                rng.getrandbits(31),
            )
            # What other traffic has drawn is known from now on, and is not this case's merit.
            corpus.signals |= self._observer.take(corpus.signals)
            yield from Rendering(case, plan, nonce).waves()
            self._learn(corpus, case, parent, self._observer.seconds_in_flight())
            if corpus is self._assignment.corpus:
                self._recent.append((case, nonce))

    def _pick(self, corpus: Corpus) -> Entry:
        return (
            corpus.pick(self._rng) if self._assignment.guided else self._rng.choice(corpus.entries)
        )

    def _learn(self, corpus: Corpus, case: Case, parent: Entry, seconds: float) -> None:
        self._assignment.cases += self._observer.served
        new = self._observer.take(corpus.signals)
        if self._assignment.guided:
            corpus.consider(case, parent, new, seconds)
            return
        corpus.signals |= new
        if self._rng.random() < 0.25:
            corpus.entries.append(Entry(case))

    def _keep_if_given(self, exchange: Exchange) -> None:
        corpus, request = self._given.get(exchange.workload), exchange.request
        if corpus is None or not exchange.is_subject or len(corpus.entries) >= MOST_GIVEN:
            return
        if request.prompt_estimate <= LONGEST_GIVEN:
            given = replace(request, expect="", wait=0, not_before=0)
            corpus.entries.append(Entry((Step(given=given, stream=request.stream),)))

    def _avoids(self, operation: Operation) -> bool:
        if not self._assignment.avoid:
            return False
        found = traits.of_request(operation)
        return any(trigger <= found for trigger in self._assignment.avoid)
