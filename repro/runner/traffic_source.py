"""The base of the scheduler and of a replay, and the sending of the checks' control requests."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable

from repro.analysis.check_runner import CheckRunner
from repro.analysis.oracles.follow_up import PendingFollowUp, Priority
from repro.core.record import Control
from repro.runner.executor import GoOn
from repro.runner.monitor_set import MonitorSet
from repro.runner.preflight import Preflight
from repro.runner.run import Run
from repro.runner.sessions import SessionDriver, SessionState
from repro.runner.stop_policy import StopPolicy
from repro.runner.tasks import gather
from repro.workloads.kit import probes

# No follow-up of a priority begins once controls have taken this share of the run's time.
SHARES = {Priority.ROUTINE: 0.35, Priority.SUSPECT: 0.6, Priority.IMPACT: float("inf")}
TURN_SECONDS = 3  # After this long, a follow-up lets those of other names go first.
# The routine follow-ups of one name may take this share of the run's time, and these seconds more.
NAME_SHARE, NAME_SECONDS = 0.04, 1.0
# The same for suspects. A long follow-up then pauses, so that a slow server still gets its traffic.
SUSPECT_SHARE, SUSPECT_SECONDS = 0.15, 10.0


class Controls:
    def __init__(self, checks: CheckRunner, driver: SessionDriver, times: float = 1) -> None:
        self._checks, self._driver, self._name_share = checks, driver, times * NAME_SHARE
        # The time spent on the follow-ups of each name.
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._unanswered: set[Control] = set()

    async def send_due(
        self,
        go_on: GoOn,
        elapsed: Callable[[], float] = lambda: float("inf"),
        left: float = float("inf"),
        least: Priority = Priority.ROUTINE,
    ) -> None:
        """A control is only sent if its prompts can be prefilled in the seconds that are `left`."""
        driver = self._driver
        while go_on() and (follow_up := self._next(elapsed(), left, least)):
            control, batch, began = follow_up.control, follow_up.batch, driver.budget_clock()
            states = [
                SessionState("control", probes.sequential([each]), control, len(batch.requests))
                for each in batch.requests
            ]
            await gather(driver.advance(state, go_on) for state in states)
            self._seconds[follow_up.name] += driver.budget_clock() - began
            if go_on() and follow_up.batch is batch and follow_up in self._checks.pending:
                self._unanswered.add(control)  # The server stayed busy through every retry.

    def _next(self, elapsed: float, left: float, least: Priority) -> PendingFollowUp | None:
        rate, spent = self._driver.executor.profile.prefill_rate or 100, self._seconds
        total = sum(spent.values())

        def is_due(follow_up: PendingFollowUp) -> bool:
            tokens = sum(request.prompt_estimate for request in follow_up.batch.requests)
            seconds = self._driver.prefill_seconds(tokens, rate)
            within = follow_up.started or total + seconds <= SHARES[follow_up.priority] * elapsed
            if (
                follow_up.priority is Priority.ROUTINE
                and not follow_up.started
                and spent[follow_up.name]
            ):
                within &= (
                    spent[follow_up.name] + seconds <= self._name_share * elapsed + NAME_SECONDS
                )
            if follow_up.priority is Priority.SUSPECT:
                within &= spent[follow_up.name] <= SUSPECT_SHARE * elapsed + SUSPECT_SECONDS
            fits = follow_up.priority >= least and tokens / rate < left
            return within and fits and follow_up.control not in self._unanswered

        def order(follow_up: PendingFollowUp) -> tuple[float, ...]:
            turns = spent[follow_up.name] // TURN_SECONDS
            return (
                -follow_up.priority,
                turns,
                not follow_up.started,
                spent[follow_up.name],
                -follow_up.subject,
            )

        return min(filter(is_due, self._checks.pending), key=order, default=None)


CLOSING_SECONDS = 15.0  # A run may take this long past its budget to settle what is suspect.


class TrafficSource(ABC):
    def __init__(
        self, run: Run, driver: SessionDriver, preflight: Preflight, stop_policy: StopPolicy
    ) -> None:
        self._run, self._options = run, run.options
        self._driver, self._executor = driver, driver.executor
        self._preflight, self._stop_policy = preflight, stop_policy
        self._controls = Controls(
            run.checks, driver, max((w.controls for w in run.workloads), default=1)
        )
        self.halted = self.finished = False
        self.last_useful_boot = 0  # The last boot in which it got past the preflight.

    @property
    @abstractmethod
    def spent(self) -> bool:
        """Whether the budget is spent."""

    @abstractmethod
    async def play(self, monitors: MonitorSet) -> None:
        """Sends traffic until the budget is spent or it is halted. Called again, it resumes."""

    @abstractmethod
    async def close(self) -> None:
        """Sends the last controls, once the budget is spent."""

    def goes_on(self) -> bool:
        return not (self.halted or self._stop_policy.pending() or self.spent)

    async def follow_up(self, go_on: GoOn, seconds: float) -> None:
        """Measures a finding's impact, and settles other suspects, which may name it better."""
        await self._controls.send_due(go_on, left=seconds / 4, least=Priority.SUSPECT)

    def _for_seconds(self, seconds: float) -> GoOn:
        """Says to go on for that long, unless there is a new finding."""
        deadline = self._run.clock() + seconds
        return lambda: self._run.clock() < deadline and not self._stop_policy.pending()
