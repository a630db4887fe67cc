"""Drives an experiment: opens or resumes its folder, runs boots, and budgets time and tokens.

A boot's token budget is how much it must generate to count as free of the target fault.
"""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from msgspec.structs import replace

from repro import __version__
from repro.analysis.durations import format_duration
from repro.analysis.faults.incidents import UNNAMED
from repro.core.options import Options, SetupError
from repro.core.record import BOOTS, JOURNAL, SERVER_LOG, write_json
from repro.experiments import folders
from repro.experiments.cluster import read_inputs
from repro.experiments.jobs import Job, JobResult
from repro.experiments.pool import BootPool, Say, open_pool
from repro.experiments.verdicts import journal as journals
from repro.experiments.verdicts.experiment import Experiment
from repro.experiments.verdicts.journal import PILOT, BootEntry, Journal
from repro.experiments.verdicts.survival import SurvivalObservation
from repro.experiments.verdicts.trials import UNREADY, Arm, Trial, signatures
from repro.runner import plugins
from repro.runner.recorder import public
from repro.runner.run import new_folder

# A boot's budget, as a multiple of the tokens to the fault. A fault with a constant rate escapes
# five times its mean in under 1% of boots. The other limits here are judgements.
MARGIN = 5
LEAST_TOKENS = 1000  # This is twice what a soak needs for any verdict.
AMPLE_TOKENS = 6000  # The smallest budget, unless the fault is known to come early.
LEAST_REACH = 8192
TIMINGS = 3  # This many boots time the fault, unless the first two agree.
STEADY = 1.5  # Timings within this ratio agree.


def rounded(tokens: float) -> int:
    return max(LEAST_TOKENS, math.ceil(tokens / 100) * 100)


def ample_for(tokens_to_fault: float) -> int:
    """Returns a generous budget, which costs nothing if the boot is expected to fail first."""
    return max(AMPLE_TOKENS, rounded(MARGIN * tokens_to_fault))


def is_steady(observations: Sequence[SurvivalObservation]) -> bool:
    tokens = [observation.tokens for observation in observations if observation.faulted]
    return len(tokens) == len(observations) > 1 and max(tokens) <= STEADY * min(tokens)


def budget_for(observations: Sequence[SurvivalObservation], margin: int = MARGIN) -> int:
    """A race may strike early by luck, so boots that disagree get twice the headroom."""
    tokens = [observation.tokens for observation in observations]
    headroom = MARGIN if is_steady(observations) else 2 * MARGIN
    return rounded(max(margin * fmean(tokens), min(AMPLE_TOKENS, headroom * max(tokens))))


def reach_for(trials: Sequence[Trial], target: Sequence[str]) -> int:
    """Returns the sweep's longest prompt. Contexts reached after the fault are ignored."""
    contexts = (
        (trial.whole and (seen := trial.showing(target)) and seen.position)
        or trial.exposure.longest_context
        for trial in trials
    )
    return max(LEAST_REACH, MARGIN * max(contexts))


TRIES = 3  # A boot is tried this often if the server does not become ready.
PILOT_TOKENS = 20_000
# These options may differ when an experiment is resumed.
FREE_ON_RESUME = ("out", "seed", "api_key", "header", "ready_timeout")


@dataclass(frozen=True)
class ExecutionOptions:
    """The time and the machines that an experiment may use."""

    max_time: float | None = None
    ray: str | None = None
    gpus_per_boot: int | None = None
    one_a_node: bool = False


def ends_by_itself(options: Options) -> bool:
    """Whether its traffic is one pass of a fixed set, with no use for a budget."""
    return all(workload.once for workload in plugins.workloads(options))


class Driver:
    """What every kind of experiment uses to run its boots and to record them."""

    def __init__(
        self, experiment: Experiment, pool: BootPool, execution: ExecutionOptions, say: Say
    ) -> None:
        self.experiment, self.journal = experiment, experiment.journal
        self.pool, self.say = pool, say
        self._deadline = time.monotonic() + (execution.max_time or float("inf"))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def boot_seconds(self) -> float:
        """The mean seconds of a boot so far. The pilot's count only until there are others."""
        boots = self.journal.boots
        timed = [boot for boot in boots if boot.round >= 0] or boots
        return fmean(boot.seconds + boot.build_seconds for boot in timed) if timed else 0

    def has_time_for(self, boots: int) -> bool:
        return self.seconds_left > boots * self.boot_seconds

    def save(self) -> None:
        write_json(self.experiment.folder / JOURNAL, self.journal)

    def options_of(self, base: Options, number: int) -> Options:
        """Returns the options of a round. The pilot's rounds are negative, with their own seeds."""
        offset = number + 1 if number >= PILOT else 1000 - number
        seed = (self.journal.seed + offset) % 2**63
        return replace(base, seed=seed, matched=True, reach=self.journal.reach)

    def piloting(self, base: Options, number: int, boots: int) -> Options:
        """Returns a pilot boot's options. Its `boots` share a third of the time that is left."""
        seconds = min(base.duration or float("inf"), self.seconds_left / (3 * boots))
        options = self.options_of(base, number)
        bounded = None if seconds == float("inf") else max(1, round(seconds))
        return replace(options, duration=bounded, stop_at=None if base.duration else PILOT_TOKENS)

    def note(self, done: JobResult, arm: str, number: int, title: str | None) -> Trial | None:
        """Records a boot in the journal. Returns its trial, or None if it did not build."""
        boot = BootEntry(
            arm=arm,
            round=number,
            folder=done.folder.name if done.folder else None,
            node=done.node,
            seconds=round(done.seconds, 1),
            build_seconds=round(done.build_seconds, 1),
            build_log=done.build_log,
        )
        self.journal.boots.append(boot)
        self.save()
        trial = self.experiment.trial(boot) if boot.folder else None
        if title:
            self.say(f"{title}: {self._outcome(trial)}")
        if trial and self._was_too_short(trial, done.job.options.stop_at):
            self.say(f"That boot is run again, with {AMPLE_TOKENS:,} tokens from here on.")
            self.journal.tokens = AMPLE_TOKENS
            self.forget(lambda other: other is boot)
        return trial

    def _was_too_short(self, trial: Trial, budget: int | None) -> bool:
        """A few long replies from a reasoning model can use up a small budget before a verdict."""
        if not (budget and self.journal.target and self.journal.tokens) or budget >= AMPLE_TOKENS:
            return False
        return trial.verdict == "inconclusive" and trial.exposure.generated_tokens >= budget

    def _outcome(self, trial: Trial | None) -> str:
        if trial is None:
            return "It did not build, and is skipped."
        target, seen = self.journal.target, signatures([trial])
        aside = seen and target and not trial.showing(target)
        return f"{trial.sentence} That is another fault: `{seen[0]}`." if aside else trial.sentence

    def run_one(self, job: Job, arm: str, number: int, title: str | None) -> Trial | None:
        (done,) = self.pool.run([job])
        return self.note(done, arm, number, title)

    def trials_of(self, arm: str) -> list[Trial]:
        return [self.experiment.trial(boot) for boot in self.journal.boots if boot.arm == arm]

    def boot_if_due(
        self, arm: str, wanted: int, tries: int, options: Callable[[int], Options], title: str = ""
    ) -> bool:
        """Returns whether it ran a boot. It gives up after `tries` boots that were never ready."""
        trials = self.trials_of(arm)
        number, failed = len(trials), sum(trial.verdict == UNREADY for trial in trials)
        if number - failed >= wanted or failed >= tries or not self.has_time_for(1):
            return False
        job = Job(f"{arm}-{number + 1}", options(number))
        self.run_one(job, arm, number, f"{title or arm}, boot {number + 1}")
        return True

    def never_ready(self, who: str, trial: Trial) -> str:
        log = self.experiment.folder / trial.folder / SERVER_LOG
        last = log.read_text(errors="replace").strip().split("\n")[-6:] if log.exists() else []
        lines = "".join(f"\n  {line[:300]}" for line in last if line)
        return f"{who} never became ready: {trial.sentence.partition(': ')[2]}{lines}\nSee {log}."

    def forget(self, unwanted: Callable[[BootEntry], bool]) -> None:
        """Drops boots from the journal, so that the same command tries them again."""
        self.journal.boots = [boot for boot in self.journal.boots if not unwanted(boot)]
        self.save()

    def estimate(self, boots: int, seconds: float) -> str:
        return f"about {format_duration(math.ceil(boots / self.pool.width) * seconds)}"


def binding_options(options: Options, own: dict[str, Any]) -> dict[str, Any]:
    asked = {
        name: value
        for name, value in msgspec.to_builtins(public(options)).items()
        if name not in FREE_ON_RESUME
    } | own
    if inputs := read_inputs(options):
        asked["input_files"] = blake2b(b"".join(inputs.values()), digest_size=8).hexdigest()
    return {
        k: v
        for k, v in msgspec.json.decode(msgspec.json.encode(asked)).items()
        if v not in (None, [])
    }


@contextlib.contextmanager
def opened(command: str, options: Options, own: dict[str, Any]) -> Iterator[Experiment]:
    """Creates or resumes the folder. `own` holds the command's own options, already redacted."""
    # This reports a mistake in a user's file now, and not in each boot.
    plugins.workloads(options)
    plugins.checks(options)
    fresh = Journal(
        version=__version__,
        command=command,
        started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        seed=random.randrange(1_000_000) if options.seed is None else options.seed,
        options=binding_options(options, own),
    )
    folder = Path(options.out) if options.out else new_folder(command)
    with folders.locked(folder):
        folders.begin(folder / JOURNAL, fresh)
        journal = journals.read(folder)
        seed = journal.seed if options.seed is None else options.seed
        tried, suspects = journal.options.get("suspects"), fresh.options.get("suspects", [])
        # A resumed `explain` may add candidates at the end.
        if isinstance(tried, list) and tried == suspects[: len(tried)]:
            journal.options["suspects"] = suspects
        for was, now in (
            ({"command": journal.command}, {"command": command}),
            (journal.options | {"seed": journal.seed}, fresh.options | {"seed": seed}),
        ):
            folders.require_same(folder, "an experiment", was, now)
        yield Experiment(folder, journal)


@contextlib.contextmanager
def running(
    experiment: Experiment, options: Options, execution: ExecutionOptions, say: Say
) -> Iterator[Driver]:
    journal, alone = experiment.journal, execution.one_a_node or options.url is not None
    verb = f"Resuming after {len(journal.boots)} boots in" if journal.boots else "Recording to"
    say(f"{verb} {experiment.folder}, seed {journal.seed}.")
    with (
        folders.explaining_os_errors(),
        open_pool(
            experiment.folder / BOOTS, say, execution.ray, execution.gpus_per_boot, alone
        ) as pool,
    ):
        yield Driver(experiment, pool, execution, say)


ARM = "replay"


def run_replays(driver: Driver, options: Options, boots: int) -> None:
    """`replay --boots`: sends one record to fresh boots, to see how often its fault returns."""
    journal, expected = driver.journal, options.expected
    journal.arms, journal.planned = [Arm(name=ARM)], max(boots, journal.planned)
    journal.target = ("crash",) if expected in UNNAMED else (expected,) if expected else ()
    driver.save()
    announced = False
    while driver.boot_if_due(ARM, journal.planned, TRIES, lambda _: options):
        ready = sum(trial.verdict != UNREADY for trial in driver.trials_of(ARM))
        if 0 < ready < journal.planned and not announced:
            left, announced = journal.planned - ready, True
            driver.say(f"{left} more: {driver.estimate(left, driver.boot_seconds)}.")
    failed = [trial for trial in driver.trials_of(ARM) if trial.verdict == UNREADY]
    if len(failed) >= TRIES:
        driver.forget(lambda boot: not driver.experiment.trial(boot).counts)
        raise SetupError(driver.never_ready("The server", failed[-1]))
