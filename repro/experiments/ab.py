"""`repro ab`: a pilot, and then rounds in which each arm gets one fresh boot on the same seed.

The pilot finds out which fault to follow, and how many tokens a boot needs to show it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from repro.analysis.checks.registry import FATAL
from repro.analysis.thresholds import MIN_TOKENS
from repro.analysis.wording import counted
from repro.core.options import Options, SetupError
from repro.core.record import Record
from repro.experiments import switches
from repro.experiments.arms import ArmSetup
from repro.experiments.driver import (
    AMPLE_TOKENS,
    MARGIN,
    TIMINGS,
    TRIES,
    Driver,
    ample_for,
    budget_for,
    ends_by_itself,
    is_steady,
    reach_for,
)
from repro.experiments.jobs import Job
from repro.experiments.verdicts import readback
from repro.experiments.verdicts.comparison import FIRST_BOOTS, MOST_BOOTS, next_look
from repro.experiments.verdicts.journal import PILOT
from repro.experiments.verdicts.survival import SurvivalObservation
from repro.experiments.verdicts.trials import UNREADY, Trial, start_up, worst_signatures

# The fewest boots per arm that can show a difference in a fault: four deaths against four clean
# boots give p = 0.029, just under the first look's 3%.
FEWEST_BOOTS = 4


class AbExperiment:
    def __init__(self, driver: Driver, setups: Sequence[ArmSetup]) -> None:
        self._driver, self._journal, self._setups = driver, driver.journal, setups
        self._base = setups[0].options
        self._journal.arms = [setup.arm for setup in setups]

    def run(self, boots: int | None, most: int | None) -> None:
        """Without `boots`, an undecided experiment is extended in steps, up to `most` per arm.

        With `boots`, it is only extended if `most` is given, and then in one step.
        """
        driver, journal = self._driver, self._journal
        journal.planned = max(boots or 0, journal.planned) or FIRST_BOOTS
        most = most or (0 if boots else MOST_BOOTS)
        driver.save()
        for setup in self._setups:
            driver.say(f"Arm {setup.arm.name}: {setup.arm.given or 'no further flags'}")
        if not journal.piloted:
            Pilot(driver, self._setups).run()
        if journal.target:
            driver.say(f"Following `{'`, `'.join(journal.target)}`.")
        self._rounds()
        while journal.planned < most and not self._missing() and self._is_undecided():
            if not self._has_time_for_a_round():
                driver.say("It is undecided, and there is no time for another round.")
                return
            journal.planned = most if boots else next_look(journal.planned, most)
            driver.say(f"Undecided so far. Extending to {journal.planned} boots per arm.")
            self._lengthen_short_boots()
            self._rounds()

    def _is_undecided(self) -> bool:
        return bool(self._driver.experiment.judge().boots_needed)

    def _has_time_for_a_round(self) -> bool:
        return self._driver.has_time_for(math.ceil(len(self._setups) / self._driver.pool.width))

    def _lengthen_short_boots(self) -> None:
        """Raises the budget if the pilot's faults came early by luck. All arms are pooled."""
        journal = self._journal
        trials = (trial for arm in self._driver.experiment.arms() for trial in arm.counted)
        observations = [
            observation for t in trials if (observation := t.until_found(journal.target)).faulted
        ]
        if journal.tokens and observations:
            journal.tokens = max(journal.tokens, min(AMPLE_TOKENS, budget_for(observations)))

    def _rounds(self) -> None:
        driver, journal = self._driver, self._journal
        estimated = self._announce()
        # The first round runs by itself, so that arms with equal settings are noticed early.
        if driver.pool.width == 1:
            self._boot([(job, owner) for job, owner in self._missing() if job.node_group == 0])
            if not estimated:
                self._announce()
        while (jobs := self._missing()) and not readback.read(driver.experiment.arms()).mismatches:
            if not self._boot(jobs):
                driver.say("There is no time for another round.")
                if min(len(arm.counted) for arm in driver.experiment.arms()) < FEWEST_BOOTS:
                    return  # So few boots cannot decide, and a verdict would use up a look.
                break
        if journal.judged < len(journal.boots):
            journal.looks, journal.judged = journal.looks + 1, len(journal.boots)
        driver.save()

    def _announce(self) -> bool:
        """Prints the boots that are left. Returns whether it could estimate their time."""
        driver, budget = self._driver, self._journal.tokens or self._base.tokens
        if not (boots := len(self._missing())):
            return True
        words = f"{counted(boots, 'boot')} to run"
        if budget:
            words += f", of up to {budget:,} tokens"
            words += " after a short benchmark" if self._is_measured else ""
        if each := self._boot_seconds(budget):
            words += f": {driver.estimate(boots, each)} if none ends early"
        driver.say(f"{words}.")
        return bool(each)

    def _boot_seconds(self, budget: int | None) -> float | None:
        """Estimates a boot's seconds from the longest so far, if that was long enough."""
        past = [(b, self._driver.experiment.trial(b)) for b in self._journal.boots if b.arm]
        if not (served := [(boot, trial.exposure) for boot, trial in past if trial.counts]):
            return None
        boot, exposure = max(served, key=lambda pair: pair[1].generated_tokens)
        if (longer := budget / max(1, exposure.generated_tokens) if budget else 1) > 2 * MARGIN:
            return None
        traffic = min(exposure.seconds * longer, self._base.duration or float("inf"))
        return max(0, boot.seconds - exposure.seconds) + traffic

    def _missing(self) -> list[tuple[Job, str]]:
        """Returns the jobs still to run, each with its arm. The arms take turns at going first."""
        driver, journal = self._driver, self._journal
        tried = Counter((boot.arm, boot.round) for boot in journal.boots)
        ready = {
            (b.arm, b.round) for b in journal.boots if driver.experiment.trial(b).verdict != UNREADY
        }
        jobs = []
        for number in range(journal.planned):
            turn = number % len(self._setups)
            for setup in (*self._setups[turn:], *self._setups[:turn]):
                name = setup.arm.name
                if (name, number) not in ready and tried[name, number] < TRIES:
                    options = replace(
                        driver.options_of(setup.options, number),
                        fault=journal.target or FATAL,
                        stop_at=journal.tokens,
                        measured=self._is_measured,
                    )
                    jobs.append((Job(f"{name}-{number + 1}", options, node_group=number), name))
        return jobs

    @property
    def _is_measured(self) -> bool:
        """Whether each boot starts with the `measure` workload.

        If a fault is followed it does not by default, since the pilot timed the fault without it.
        """
        base = self._base
        own_traffic = base.workload or base.traffic_files
        return not own_traffic and (bool(base.levels) or not self._journal.target)

    def _boot(self, jobs: list[tuple[Job, str]]) -> bool:
        """Returns whether there was time for all jobs. A round that has begun is finished."""
        driver, owners = self._driver, {job.name: owner for job, owner in jobs}
        begun, ran = {0, *(boot.round for boot in self._journal.boots)}, 0

        def may_start(job: Job) -> bool:
            if self._has_time_for_a_round():
                begun.add(job.node_group)
            return job.node_group in begun

        for done in driver.pool.run([job for job, _ in jobs], may_start):
            name, number, ran = owners[done.job.name], done.job.node_group, ran + 1
            driver.note(done, name, number, f"{name}, boot {number + 1} of {self._journal.planned}")
            self._require_ready(name)
        return ran == len(jobs)

    def _require_ready(self, name: str) -> None:
        driver = self._driver
        trials = driver.trials_of(name)
        if len(trials) >= TRIES - 1 and all(trial.verdict == UNREADY for trial in trials):
            driver.forget(lambda boot: boot.arm == name)
            raise SetupError(driver.never_ready(f"The arm {name}", trials[-1]))


# Each arm first gets a short boot, with this round number, to look for an early fault.
SHORT_ROUND, SHORT_TOKENS = PILOT - TIMINGS, 1500
UNFAULTED_SECONDS = 45
# Where a server starts this quickly, further boots are cheaper than longer ones.
QUICK_SECONDS, QUICK_MARGIN = 30, 3


def detect_server(driver: Driver, base: Options) -> str:
    """Returns the server's dialect. If the command does not show it, one short boot does."""
    if server := switches.server_of(base):
        return server
    earlier = driver.trials_of("")  # These boots belong to no arm.
    if not (trial := next((t for t in earlier if t.settings.get("dialect")), None)):
        driver.say("Booting once, to learn which server this is.")
        options = replace(driver.options_of(base, PILOT), stop_at=1, tokens=None, measured=False)
        trial = driver.run_one(Job("scout", options), "", PILOT, None)
    assert trial
    if not trial.settings.get("dialect"):
        raise SetupError(driver.never_ready("The server", trial))
    return str(trial.settings["dialect"])


class Pilot:
    def __init__(self, driver: Driver, setups: Sequence[ArmSetup]) -> None:
        self._driver, self._journal, self._setups = driver, driver.journal, setups
        self._base = setups[0].options

    def run(self) -> None:
        driver, journal, base = self._driver, self._journal, self._base
        journal.target = base.fault
        if not (base.tokens or ends_by_itself(base)):
            driver.say("Pilot: how many tokens does a fault take?")
            trials = self._early_fault() or self._survey()
            journal.target = base.fault or _choose_target(trials)
            prone = [
                pair
                for pair in zip(self._setups, trials, strict=False)
                if pair[1].showing(journal.target)
            ]
            if prone:
                slowest = max(prone, key=lambda pair: pair[1].observation(journal.target).tokens)
                journal.reach = reach_for([trial for _, trial in prone], journal.target)
                margin = (
                    QUICK_MARGIN if start_up(self._record(trials[-1])) < QUICK_SECONDS else MARGIN
                )
                journal.tokens = budget_for(self._time_the_fault(*slowest), margin)
            else:
                lengths = [self._budget_without_fault(trial) for trial in trials if trial.whole]
                journal.tokens = min(lengths, default=0) // 100 * 100 or AMPLE_TOKENS
        journal.piloted = True
        driver.save()

    def _early_fault(self) -> list[Trial]:
        """Gives each arm a short boot until one dies, so that a healthy arm is not soaked in vain.

        Returns no trials if none dies, or if the server starts too slowly for spare boots.
        """
        trials: list[Trial] = []
        for setup in self._setups:
            options = self._driver.piloting(setup.options, SHORT_ROUND, 2 * len(self._setups))
            options = replace(options, fault=options.fault or FATAL, stop_at=SHORT_TOKENS)
            trials.append(self._boot(setup, SHORT_ROUND, options))
            if trials[-1].showing(options.fault):
                return trials
            if start_up(self._record(trials[-1])) >= QUICK_SECONDS:
                break
        return []

    def _survey(self) -> list[Trial]:
        """Boots each arm once, and stops at the first that dies."""
        trials: list[Trial] = []
        for setup in self._setups:
            options = self._driver.piloting(setup.options, PILOT, len(self._setups))
            found = [max(f.tokens, f.found) for trial in trials for f in trial.faults]
            if found and not options.fault:
                options = replace(options, stop_at=ample_for(max(found)))
            trials.append(self._boot(setup, PILOT, replace(options, fault=options.fault or FATAL)))
            if trials[-1].showing(options.fault or FATAL):
                break
        return trials

    def _time_the_fault(self, setup: ArmSetup, first: Trial) -> list[SurvivalObservation]:
        driver, target = self._driver, self._journal.target
        observations = [first.until_found(target)]
        rounds = self._journal.planned * len(self._setups)
        for number in range(PILOT - 1, PILOT - TIMINGS, -1):
            if is_steady(observations) or not driver.has_time_for(2 * rounds // driver.pool.width):
                break
            options = driver.options_of(setup.options, number)
            budget = ample_for(fmean(observation.tokens for observation in observations))
            trial = self._boot(setup, number, replace(options, fault=target, stop_at=budget))
            observations.append(trial.until_found(target))
        return observations

    def _budget_without_fault(self, trial: Trial) -> int:
        """With no fault to wait for, a boot's traffic need not last much longer than its start."""
        driver, whole = self._driver, trial.exposure.generated_tokens
        record = self._record(trial)
        starting = start_up(record)
        ready = record.info.origin + starting

        def tokens_in(seconds: float) -> int:
            if seconds >= trial.exposure.seconds:
                return whole
            samples = (
                s for s in record.samples() if s.source == "traffic" and s.t <= ready + seconds
            )
            return max((int(sample.values.get("generated", 0)) for sample in samples), default=0)

        usual = max(AMPLE_TOKENS, tokens_in(max(UNFAULTED_SECONDS, 2 * starting)))
        each = driver.seconds_left * driver.pool.width / (self._journal.planned * len(self._setups))
        # Under --max-time, half of a boot's share is left to its benchmark and its closing.
        return max(2 * MIN_TOKENS, min(usual, tokens_in(each / 2 - starting)))

    def _record(self, trial: Trial) -> Record:
        return Record(self._driver.experiment.folder / trial.folder)

    def _boot(self, setup: ArmSetup, number: int, options: Options) -> Trial:
        driver, name = self._driver, setup.arm.name
        past = (b for b in self._journal.boots if (b.arm, b.round) == (name, number))
        for trial in map(driver.experiment.trial, past):
            if trial.verdict != UNREADY:
                return trial
        for _ in range(TRIES):
            found = driver.run_one(Job(f"pilot-{name}", options), name, number, f"Pilot of {name}")
            assert found
            if (trial := found).verdict != UNREADY:
                return trial
        raise SetupError(driver.never_ready(f"The arm {name}", trial))


def _choose_target(trials: list[Trial]) -> tuple[str, ...]:
    """Chooses one of the most severe faults, and prefers one that some arm did not show."""
    worst = worst_signatures(trials)
    apart = [s for s in worst if not all(trial.showing((s,)) for trial in trials)]
    return tuple((apart or worst)[:1])
