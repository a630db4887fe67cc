"""Runs the workloads side by side, over a background that keeps the server busy."""

import asyncio
from itertools import count

from msgspec.structs import replace

from repro.core.events import PhaseBegan
from repro.runner.cursor import WorkloadCursor
from repro.runner.executor import GoOn
from repro.runner.preflight import Preflight
from repro.runner.run import Run
from repro.runner.sessions import SessionDriver, SessionState
from repro.runner.tasks import gather
from repro.workloads import load
from repro.workloads.catalogue import LOAD
from repro.workloads.kit.prompt_pool import PromptPool
from repro.workloads.plan import Plan

# The quiet turns get this many tokens for each second of the soak, and the load has the time that
# is left, within these shares. After the first minutes, the load has at least the third share.
QUIET_TOKENS = 200
LEAST_SHARE, MOST_SHARE, LATE_SHARE, EARLY_SECONDS = 0.25, 0.75, 0.6, 300
SHORTEST, LONGEST = 3.0, 20.0  # In seconds. Canaries and controls have to wait for a stretch's end.
LEAST_TOKENS = 500
# The short requests of the workloads halve a wide server's throughput. So they join only this
# share of each stretch, and the batch then decodes at full speed.
MIXED_SHARE = 0.25
# The arms of an experiment get the same load, whatever their speed. So does a soak of fewer tokens
# than this, which a large server would spend on the measuring alone.
FEW_TOKENS = 500_000
FIXED = load.Capacity(clients=8, tokens_a_second=160)
SIDE_PREFILL_SECONDS, LEAST_SIDE_CONTEXT = 1, 2048


class Load:
    def __init__(self, run: Run, driver: SessionDriver, preflight: Preflight) -> None:
        self._run, self._driver, self._preflight = run, driver, preflight
        self._beside = [WorkloadCursor(each) for each in run.workloads if each.under_load]
        self._alone = run.workloads == [LOAD]
        self._is_fixed = run.options.matched or (run.options.token_limit or FEW_TOKENS) < FEW_TOKENS
        self._capacity: load.Capacity | None = FIXED if self._is_fixed else None
        self._pool: tuple[int, PromptPool] | None = None  # With the boot that has its references.
        self._stretches = 0
        self.seconds, self.tokens = 0.0, 0  # What the stretches have taken so far.
        self._quiet_seconds = self._owed = 0.0

    @property
    def is_wide(self) -> bool:
        profile = self._driver.executor.profile
        return not self._is_fixed and bool(self._capacity and self._capacity.is_wide(profile))

    @property
    def share(self) -> float:
        if LOAD not in self._run.workloads:
            return 0
        if self._is_fixed:
            return LEAST_SHARE
        if self.is_wide:
            return MOST_SHARE
        least = LEAST_SHARE if self._quiet_seconds < EARLY_SECONDS else LATE_SHARE
        spare = 1 - QUIET_TOKENS / (self._driver.executor.profile.decode_rate or 1)
        return min(MOST_SHARE, max(least, spare))

    async def catch_up(
        self, quiet_seconds: float, quiet_tokens: int, go_on: GoOn, hold_back: bool
    ) -> bool:
        """Sends one stretch if the load has fallen behind its share, and says whether it did.

        With `hold_back` it takes only its least share, and makes up for that later.
        """
        driver, ratio = self._driver, self.share / (1 - self.share)
        self._owed += ratio * (quiet_seconds - self._quiet_seconds)
        self._quiet_seconds = quiet_seconds
        due = LEAST_SHARE / (1 - LEAST_SHARE) * quiet_seconds if hold_back else self._owed
        seconds, tokens = min(LONGEST, min(due, self._owed) - self.seconds), float("inf")
        if self._alone:
            seconds = LONGEST
        elif self._run.options.token_limit:
            tokens = ratio * quiet_tokens - self.tokens
        if seconds < SHORTEST or tokens < LEAST_TOKENS or not go_on():
            return False
        began, generated = driver.budget_clock(), driver.executor.generated

        def has_tokens() -> bool:
            return driver.executor.generated < generated + tokens and go_on()

        try:
            await self._stretch(began, seconds, has_tokens, go_on)
        finally:
            self.seconds += driver.budget_clock() - began
            self.tokens += driver.executor.generated - generated
        return True

    async def _stretch(self, began: float, seconds: float, has_tokens: GoOn, go_on: GoOn) -> None:
        self._stretches += 1
        driver, plan = self._driver, self._preflight.plan(self._stretches)
        self._run.emit(PhaseBegan("load, with the workloads side by side", workload=LOAD.name))
        if self._capacity is None:
            self._capacity = load.Capacity()
            for wave in load.measure(plan, self._capacity):
                await gather(driver.advance(SessionState(LOAD.name, each), go_on) for each in wave)
        if self._pool is None or self._pool[0] != driver.executor.boot:
            self._pool = driver.executor.boot, PromptPool(plan, LOAD.name, 4)
            await driver.play(LOAD.name, self._pool[1].references(), go_on)
        # A few more requests than the server runs at once keep its queue from running dry.
        clients = plan.at_once(self._capacity.clients)
        gate = asyncio.Semaphore(plan.asked_concurrency or clients + max(1, clients // 4))
        background = [
            SessionState(LOAD.name, each, concurrency=clients, gate=gate)
            for each in load.background(plan, self._capacity, self._pool[1])
        ]

        capacity, pool = self._capacity, self._pool[1]
        mixed_until = began + seconds * (MIXED_SHARE if self.is_wide else 1)

        def is_mixed() -> bool:
            return driver.budget_clock() < mixed_until and has_tokens()

        async def run_background(number: int, state: SessionState) -> None:
            await driver.advance(state, is_mixed)
            if self.is_wide:
                left = began + seconds - driver.budget_clock()
                session = load.steady(plan, capacity, pool, number, left)
                await driver.advance(
                    SessionState(LOAD.name, session, None, clients, gate), has_tokens
                )

        async def run_beside(cursor: WorkloadCursor) -> None:
            cursor.begin_pass(self._plan_beside)
            while is_mixed() and (sessions := cursor.open_sessions()):
                for state in sessions:
                    state.gate, state.concurrency = gate, clients
                await gather(driver.advance(state, is_mixed) for state in sessions)

        await gather([*map(run_beside, self._beside), *map(run_background, count(), background)])

    def _plan_beside(self, number: int) -> Plan:
        """Its requests are small, since the stretch's end has to wait for each of them."""
        assert self._capacity
        plan = self._preflight.plan(number)
        affordable = 0 if self._run.options.matched else plan.profile.prefill_rate or 0
        context = max(LEAST_SIDE_CONTEXT, int(SIDE_PREFILL_SECONDS * affordable))
        return replace(
            plan,
            seed=f"{plan.seed}/under load",
            concurrency=2,
            asked_concurrency=max(2, self._capacity.clients // 4),
            context=min(plan.context, context),
            max_tokens=plan.max_tokens or max(32, self._capacity.reply_tokens),
            under_load=True,
            age=0,
        )
