"""One boot of a hunt. It is an ordinary soak, in which mutated cases get most of the turns."""

import dataclasses
from collections import deque
from collections.abc import Container
from functools import partial
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from repro.core.events import ProfileLearned
from repro.core.exchange import Exchange
from repro.core.options import TRAFFIC_FILES
from repro.core.record import Item
from repro.core.trace import Operation
from repro.hunt import traits
from repro.hunt.cases import Case, Step
from repro.hunt.corpus import Corpus, Entry
from repro.hunt.feedback import Observer
from repro.hunt.growth import DIMENSIONS, Growth
from repro.hunt.guidance import Choice, Guide
from repro.hunt.rendering import Rendering, decode_rate, estimated_seconds
from repro.runner.run import Run
from repro.runner.scheduler import FIRST_TURN_SHARE, LONGEST_TURN
from repro.workloads import feature_table
from repro.workloads.catalogue import LOAD, Workload
from repro.workloads.features import by_name, planning
from repro.workloads.plan import Plan, Waves

WORKLOAD = "mutants"
SET_APART = ("features", "load")  # These workloads take no part in the rotation.
MUTANTS_WEIGHT, TURNS = 36, 3  # Mutants get this weight in each round, in this many turns.
CONTROLS = 4  # A mutant is only judged by its controls, so they get this many times the usual time.
# Beside the mutants, a boot runs this many of a soak's workloads, or all that have never run.
OTHER_WORKLOADS, WORKLOAD_SECONDS = 2, 12
# On a slow server one wave of a workload can take minutes. So none begins there until the mutants
# have had this share of the time.
SLOW_SHARE = 0.5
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
    # In this configuration: the features that have had their trial, and the growth that has ended.
    tried: set[str] = set()
    turns: dict[str, int] = {}  # The boots in which each of a soak's workloads has had a turn.
    avoid: list[set[str]] = []  # A request that has all the traits of one of these is not sent.
    least_seconds: float = 0  # If given, the boot is cut to this, or to what a slow server needs.
    cases: int = 0  # The mutants of which the server served some part.


def _key(workload: Workload) -> str:
    """A workload with a cheap and an expensive part is listed twice under its name."""
    return f"{workload.name}.{workload.waves.__name__}"


def _turn(workload: Workload, turns: dict[str, int]) -> float:
    """Each boot starts a workload afresh, so it only gets further if its turn doubles each time."""
    if not (earlier := turns.get(_key(workload))):
        return workload.first_turn
    return min(LONGEST_TURN, max(workload.first_turn, NOISE_SECONDS) * 2.0 ** min(earlier, 8))


class Explorer:
    """Turns a run into such a soak, and fills in the assignment as the run goes on."""

    def __init__(self, run: Run, assignment: Assignment) -> None:
        self._run, self._assignment = run, assignment
        self._rng = Random(f"{run.options.seed}/hunt")
        self._observer = Observer(run, (WORKLOAD, *TRAFFIC_FILES))
        self._guide = Guide(assignment.corpus, Growth(assignment.tried), self._rng)
        self._mutants_seconds = 0.0
        self._unsettled: tuple[Guide, Choice] | None = None  # The case that was sent last.
        self._recent = deque[tuple[Case, int]](maxlen=REMEMBERED)
        # The user's own requests are mutated too, but none is saved in the corpus.
        self._given = {name: Corpus(signals=assignment.corpus.signals) for name in TRAFFIC_FILES}

    def attach(self) -> None:
        run = self._run
        self._observer.attach()
        run.on_exchange.append(self._keep_if_given)
        run.listeners.append(self._fit_duration)
        run.avoids = self._avoids
        run.workloads = self._workloads(run.workloads, run.info.users_workloads)

    def _workloads(self, given: list[Workload], users: Container[str]) -> list[Workload]:
        """`revisit` comes first, since the checks learn the server's noise from it."""
        own = [each for each in given if each.name in users]
        usual = [each for each in given if each not in own and each.name not in SET_APART]
        others = [*self._least_run(usual[1:]), *own]
        others += [
            Workload(each.name, partial(self._mutants, self._guide_for(each.name)))
            for each in own
            if each.name in self._given
        ]
        waves = partial(self._mutants, self._guide)
        mutants = Workload(WORKLOAD, waves, MUTANTS_WEIGHT / TURNS, controls=CONTROLS)
        first = [dataclasses.replace(w, first_turn=NOISE_SECONDS, weight=1) for w in usual[:1]]
        trials = Workload("features", self._trials, 1, first_turn=TRIALS_SECONDS, urgent=True)
        load = [LOAD] if LOAD in given and self._rng.random() < LOAD_SHARE else []
        half = len(others) // 2
        return [*first, trials, mutants, *others[:half], mutants, *others[half:], mutants, *load]

    def _guide_for(self, users_workload: str) -> Guide:
        """The user's requests are not grown, since a grown case is a plain one."""
        return Guide(self._given[users_workload], Growth(ended={*DIMENSIONS}), self._rng)

    def _least_run(self, usual: list[Workload]) -> list[Workload]:
        """They keep the order of a soak, which has the cheap ones first."""
        turns, before = self._assignment.turns, dict(self._assignment.turns)

        def counted(workload: Workload, plan: Plan) -> Waves:
            elapsed = self._run.clock() - self._run.ready_at
            if plan.slow and self._mutants_seconds < SLOW_SHARE * elapsed:
                return
            turns[_key(workload)] = before.get(_key(workload), 0) + 1
            yield from workload.waves(plan)

        never = sum(_key(each) not in turns for each in usual)
        ranked = sorted(usual, key=lambda each: turns.get(_key(each), 0) + self._rng.random())
        chosen = ranked[: max(never, OTHER_WORKLOADS)]
        return [
            dataclasses.replace(w, waves=partial(counted, w), first_turn=_turn(w, before))
            for w in usual
            if w in chosen
        ]

    def _fit_duration(self, item: Item) -> None:
        """How long a boot should last is only known once the preflight has timed the server."""
        run, least, most = self._run, self._assignment.least_seconds, self._run.options.duration
        if isinstance(item, ProfileLearned) and item.settled and least and most:
            wanted = max(
                least,
                TIMES_START_UP * (item.t - run.info.origin),
                LEAST_TOKENS / decode_rate(item.profile),
                WORKLOAD_SECONDS * len({each.name for each in run.workloads}),
                max(each.first_turn for each in run.workloads) / FIRST_TURN_SHARE,
            )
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

    def _mutants(self, guide: Guide, plan: Plan) -> Waves:
        rng, corpus, is_main = self._rng, guide.corpus, guide is self._guide
        for entry in corpus.entries:
            entry.seconds = entry.seconds or estimated_seconds(entry.case, plan.profile)
        while corpus.entries:
            self._settle()
            if self._recent and is_main and rng.random() < RETURN_SHARE:
                case, nonce = rng.choice(self._recent)
                yield from Rendering(case, plan, nonce).waves()
                self._settle()
            choice = guide.choose(planning.combinable(plan.feature_statuses))
            # What other traffic has drawn is known from now on, and is not this case's merit.
            corpus.signals |= self._observer.take(corpus.signals).new
            self._unsettled, nonce = (guide, choice), rng.getrandbits(31)
            if is_main:
                self._recent.append((choice.case, nonce))
            yield from Rendering(choice.case, plan, nonce).waves()

    def _settle(self) -> None:
        """Tells the guide what the last case drew, even if an earlier turn ended on that case."""
        if self._unsettled:
            (guide, choice), self._unsettled = self._unsettled, None
            guide.learn(choice, seen := self._observer.take(guide.corpus.signals))
            self._assignment.cases += bool(seen.served)
            self._mutants_seconds += seen.seconds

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
