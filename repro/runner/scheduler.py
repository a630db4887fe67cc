"""Schedules a soak's traffic: the workloads take turns, with canaries and controls between.

A round gives each workload its share of a minute, so that even a short soak tries them all. One
that does not finish resumes in the next round. Later rounds are longer. Between turns, the
workloads also run side by side under load, and that time is no part of any round.
"""

from typing import NamedTuple

from repro.analysis.oracles.follow_up import Priority
from repro.core.events import Closing, Note, PhaseBegan
from repro.core.request import Request
from repro.runner.cursor import WorkloadCursor
from repro.runner.executor import GoOn
from repro.runner.load import Load
from repro.runner.monitor_set import MonitorSet
from repro.runner.preflight import Preflight
from repro.runner.run import Run
from repro.runner.sessions import SessionDriver, SessionState
from repro.runner.stop_policy import StopPolicy
from repro.runner.tasks import gather
from repro.runner.traffic_source import CLOSING_SECONDS, TrafficSource
from repro.workloads.catalogue import LOAD, MEASURE
from repro.workloads.kit import probes

FIRST_ROUND, SHORTEST_ROUND, LONGEST_ROUND = 60.0, 20.0, 600.0
LONGEST_TURN = 60.0  # Canaries are only sent between turns, so a turn must not be too long.
LEAST_SHARE = 0.7
# First turns plan for this share of the time that is left, as each overruns a little.
FITTING = 0.9
CANARY_SHARE = 0.08  # Canaries take at most this share of the run's time.
CANARY_GAP = 1.0
AFTERMATH_SECONDS = 1.0  # A server may die of a request just after it has answered.
FIRST_TURN_SHARE = 1 / 5  # Of the budget, a first turn that is lengthened takes no more than this.
RETRY_FEATURES_SECONDS = 15.0  # The least time between two tries of a feature that did not work.


class BudgetStart(NamedTuple):
    """The budget counts from here, which is after the benchmark if there is one."""

    seconds: float = 0
    budget_clock: float = 0
    tokens: int = 0


class Turn(NamedTuple):
    cursor: WorkloadCursor
    boot: int
    seconds: float  # It ends when the soak has reached this time, or these tokens.
    tokens: float


class WorkloadScheduler(TrafficSource):
    def __init__(
        self, run: Run, driver: SessionDriver, preflight: Preflight, stop_policy: StopPolicy
    ) -> None:
        super().__init__(run, driver, preflight, stop_policy)
        in_turns = [workload for workload in run.workloads if workload not in (MEASURE, LOAD)]
        self._cursors = list(map(WorkloadCursor, in_turns))
        self._load = Load(run, driver, preflight)
        self._openings = [workload for workload in in_turns if workload.opening]
        self._measure = WorkloadCursor(MEASURE) if MEASURE in run.workloads else None
        self._start = BudgetStart()
        # The workloads that are still to come in this round.
        self._turns: list[WorkloadCursor] = []
        self._halted: Turn | None = None  # A finding cut this turn short.
        self._rounds = 0
        self._round_end = (0.0, 0.0)  # These two are in seconds and in tokens.
        self._round_size = (0.0, 0.0)
        self._baselined = 0  # The boot whose canaries are on record.
        self._features_tried = 0.0
        self._canaries_sent, self._canary_seconds, self._last_canary = 0, 0.0, 0.0

    @property
    def elapsed(self) -> float:
        return self._run.clock() - self._run.ready_at - self._start.seconds

    @property
    def _now(self) -> float:
        """The time on the clock by which turns are shared out."""
        return self._driver.budget_clock() - self._start.budget_clock - self._load.seconds

    @property
    def _generated(self) -> int:
        """The tokens by which turns are shared out."""
        return self._executor.generated - self._start.tokens - self._load.tokens

    @property
    def spent(self) -> bool:
        if self._measure and self._executor.boot == 1:
            return False
        seconds, tokens = self._options.duration, self._options.token_limit
        generated = self._generated + self._load.tokens
        late = seconds is not None and self.elapsed >= seconds
        return self.finished or late or (tokens is not None and generated >= tokens)

    async def play(self, monitors: MonitorSet) -> None:
        if self._baselined != self._executor.boot and not await self._begin_boot(monitors):
            return
        if self._measure:
            await self._take_measure(self._measure)
        if self._halted and self._halted.boot == self._executor.boot and self.goes_on():
            await self._play_turn(self._halted)
        while self.goes_on():
            before = self._executor.generated, self._executor.busy_replies
            new_round = not self._turns
            overran = any(cursor.debt for cursor in self._cursors)
            if new_round:
                await self._retry_features()
                self._begin_round()
            while self._turns and self.goes_on():
                await self._take_turn(self._turns.pop(0))
                await self._send_load()
                await self._send_canaries()
            if not self._cursors:
                await self._send_load()
                await self._send_canaries()
            no_progress = (self._executor.generated, self._executor.busy_replies) == before
            if (stuck := new_round and no_progress and not overran) and self.goes_on():
                self._run.emit(
                    Note("A whole round of the workloads got no token, so it was the last.")
                )
            more = any(map(self._has_more, self._cursors or [WorkloadCursor(LOAD, passes=1)]))
            if self.goes_on() and (stuck or not more):
                self.finished = True

    async def close(self) -> None:
        """Sends the canaries once more, and the controls for whatever is still suspect."""
        if self._baselined != self._executor.boot:
            return
        go_on = self._for_seconds(CLOSING_SECONDS)
        await self._driver.play("canary", probes.sequential(self._canaries()), go_on)
        self._run.emit(Closing("The budget is spent."))
        await self._controls.send_due(go_on, left=CLOSING_SECONDS / 2, least=Priority.SUSPECT)

    async def _begin_boot(self, monitors: MonitorSet) -> bool:
        # The benchmark's figures must come from one boot.
        if self._measure and self._executor.boot > 1:
            self._end_measure()
        await self._send_openings()
        if not await self._preflight.learn(monitors, self.goes_on):
            return False
        self._baselined = self._executor.boot
        self._features_tried = self._features_tried or self._now
        requests = self._canaries()
        # The first canary is repeated to learn how it varies, and once more if it may be cached.
        requests[:0] = requests[:1] * (2 if self._executor.profile.cold_switch else 3)
        await self._driver.play("canary", probes.sequential(requests), self.goes_on)
        return True

    async def _send_openings(self) -> None:
        while self._openings and (workload := self._openings.pop()).opening:
            await self._preflight.identify()
            self.last_useful_boot = self._executor.boot
            await self._driver.play(
                workload.name, workload.opening(self._executor.profile), self.goes_on
            )
            await self._run.wait(AFTERMATH_SECONDS, self._stop_policy.pending)

    async def _send_load(self) -> None:
        # Even a short soak must get through its first round.
        waiting = self._rounds == 1 and bool(self._turns)
        if await self._load.catch_up(self._now, self._generated, self.goes_on, waiting):
            self.last_useful_boot = self._executor.boot
            await self._send_controls()

    async def _take_measure(self, cursor: WorkloadCursor) -> None:
        await self._advance(cursor, self.goes_on)
        if cursor.waves is None:
            self._end_measure()

    def _end_measure(self) -> None:
        self._start = BudgetStart(self.elapsed, self._now, self._generated)
        self._measure, self.finished = None, not (self._cursors or self._load.share)

    def _canaries(self, number: int | None = None) -> list[Request]:
        return probes.canary_round(self._executor.profile, self._preflight.plan(0).context, number)

    def _has_more(self, cursor: WorkloadCursor) -> bool:
        options = self._options
        again = bool(options.duration or options.token_limit) and not cursor.workload.once
        return cursor.waves is not None or not cursor.passes or again

    async def _retry_features(self) -> None:
        if self._now > self._features_tried + RETRY_FEATURES_SECONDS:
            self._features_tried = self._now
            await self._preflight.try_again(self.goes_on)

    def _begin_round(self) -> None:
        options, generated = self._options, self._generated
        seconds = min(FIRST_ROUND * 2 ** min(self._rounds, 8), LONGEST_ROUND)
        if options.duration:
            left = options.duration - self._now - self._load.seconds
            seconds = min(seconds, max(SHORTEST_ROUND, left))
        tokens = options.tokens - generated - self._load.tokens if options.tokens else float("inf")
        seconds, tokens = (each * (1 - self._load.share) for each in (seconds, tokens))
        self._rounds += 1
        self._round_size = seconds, tokens
        self._round_end = self._now + seconds, generated + tokens
        # Every other round runs backwards, so that a budget does not always end on the same ones.
        self._turns = list(filter(self._has_more, self._cursors))[:: 1 if self._rounds % 2 else -1]

    async def _take_turn(self, cursor: WorkloadCursor) -> None:
        """Gives the workload its share of the rest of the round, but not much less than usual."""
        workload = cursor.workload
        if self._rounds == 1 and self._load.is_wide and workload.under_load and not workload.quiet:
            return  # It runs under the load, and its own turn would leave most of the server idle.
        weight = workload.weight
        share = weight / (weight + sum(other.workload.weight for other in self._turns))
        least = LEAST_SHARE * weight / sum(other.workload.weight for other in self._cursors)
        nows = self._now, self._generated
        seconds, tokens = (
            now + max(share * (end - now), least * size)
            for now, end, size in zip(nows, self._round_end, self._round_size, strict=True)
        )
        if not (cursor.passes or self._options.matched) and self._options.duration:
            # Earlier turns may have overrun, and the later ones must still get theirs.
            left = (self._options.duration - self.elapsed) * (1 - self._load.share)
            seconds = min(seconds, self._now + FITTING * share * left)
        if not (cursor.passes or self._options.matched):
            most = FIRST_TURN_SHARE * (self._options.duration or float("inf"))
            seconds = max(seconds, self._now + min(workload.first_turn, most))
        seconds = min(seconds, self._now + LONGEST_TURN) - cursor.debt * (len(self._cursors) > 1)
        if seconds <= self._now:
            cursor.debt = self._now - seconds
            return
        await self._play_turn(Turn(cursor, self._executor.boot, seconds, tokens))

    async def _play_turn(self, turn: Turn) -> None:
        def has_time() -> bool:
            return self._now < turn.seconds and self._generated < turn.tokens

        await self._advance(turn.cursor, lambda: has_time() and self.goes_on(), turn.seconds)
        self._halted = turn if turn.cursor.waves and has_time() else None

    async def _advance(
        self, cursor: WorkloadCursor, go_on: GoOn, due: float = float("inf")
    ) -> None:
        self._preflight.announce()  # A refusal may have taught us a lower limit.
        name, cursor.debt = cursor.workload.name, 0
        self.last_useful_boot = self._executor.boot
        cursor.begin_pass(lambda number: self._preflight.plan(number, name))
        self._run.emit(
            PhaseBegan(f"{name}, pass {cursor.passes}", workload=name, cycle=cursor.passes)
        )
        while go_on() and (sessions := cursor.open_sessions()):
            await gather(
                self._driver.advance(state, self._to_a_pause(state, go_on)) for state in sessions
            )
            cursor.debt = max(0, self._now - due)
            if cursor is not self._measure:
                hurried = cursor.workload.urgent and cursor.passes == 1
                await self._send_controls(Priority.SUSPECT if hurried else Priority.ROUTINE)

    def _to_a_pause(self, state: SessionState, go_on: GoOn) -> GoOn:
        """A trial outlasts its turn, since other traffic in its middle could spoil it."""

        def is_in_a_trial() -> bool:
            last = state.conversation.last if state.conversation else None
            return bool(last and last.is_trial)

        return lambda: go_on() or (is_in_a_trial() and self.goes_on())

    async def _send_controls(self, least: Priority = Priority.ROUTINE) -> None:
        left = (self._options.duration or float("inf")) - self.elapsed + CLOSING_SECONDS / 2
        await self._controls.send_due(self.goes_on, lambda: self._now, left, least)

    async def _send_canaries(self) -> None:
        began = self._now
        if began < self._last_canary + CANARY_GAP or self._canary_seconds > CANARY_SHARE * began:
            return
        self._canaries_sent += 1
        requests = self._canaries(self._canaries_sent)
        await self._driver.play("canary", probes.sequential(requests), self.goes_on)
        self._last_canary = self._now
        self._canary_seconds += self._last_canary - began
        await self._send_controls()
