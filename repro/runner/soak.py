"""Drives one server until it shows a fault or the budget is spent."""

import asyncio
import contextlib
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from enum import Enum, auto
from typing import Any

from repro.analysis.oracles.follow_up import Scope
from repro.client.http import Client
from repro.core.events import (
    EndpointDown,
    Note,
    PhaseBegan,
    Probed,
    Resumed,
    Sample,
    ServerExited,
)
from repro.core.options import SetupError
from repro.core.profile import Profile
from repro.core.reply import Outcome
from repro.runner import host
from repro.runner.boot import running_server
from repro.runner.executor import Executor, GoOn
from repro.runner.host import free_port
from repro.runner.monitor_set import STRAGGLER_SECONDS, MonitorSet
from repro.runner.preflight import Preflight
from repro.runner.reference import scoring
from repro.runner.replay import Replay
from repro.runner.run import Run
from repro.runner.scheduler import WorkloadScheduler
from repro.runner.sessions import SessionDriver
from repro.runner.stop_policy import StopPolicy
from repro.runner.tasks import end_task, spawn
from repro.runner.traffic_source import TrafficSource
from repro.workloads import preflight

SUSPECT_SECONDS = 2.0  # A stream this silent when the budget ends may be the start of a hang.
STILL_THERE_SECONDS = 15.0
DYING_SECONDS = 20.0  # vLLM takes 13 s to exit after its engine core was told to stop.
FOLLOW_UP_SECONDS = 30.0
OUTAGE_SECONDS, RETRY_SECONDS = 600.0, 2.0
FUTILE_BOOTS = 5


class Ending(Enum):
    """How a stretch of traffic ended."""

    NO_FAULT = auto()
    SURVIVED = auto()  # There was a fault, and the server still serves.
    LOST = auto()


async def soak(run: Run) -> None:
    client = Client(run.options.url or f"http://127.0.0.1:{free_port()}", run.options.headers)
    run.catch_signals()
    host.allow_many_streams()
    async with AsyncExitStack() as stack:
        run.start_background_tasks(stack)
        if run.options.reference and not await stack.enter_async_context(scoring(run)):
            return
        driver = Soak(run, client)
        while await driver.one_boot():
            run.latest.clear()


class Soak:
    def __init__(self, run: Run, client: Client) -> None:
        self._run, self._client = run, client
        self._executor = Executor(
            client, run.clock, run.record, Profile(), run.options.extra_body or {}
        )
        self._executor.boot, self._executor.seconds_lost = 0, lambda: run.loop_lag.lost
        self._driver = SessionDriver(self._executor, run.options, run.avoids)
        self._stop_policy = StopPolicy(run)
        source = Replay if run.options.replay else WorkloadScheduler
        self._source: TrafficSource = source(
            run, self._driver, Preflight(run, self._driver, client), self._stop_policy
        )

    async def one_boot(self) -> bool:
        """Returns whether another boot is wanted. A server that we did not start is waited for."""
        run, executor = self._run, self._executor
        executor.boot += 1

        def too_late() -> bool:
            return executor.boot > 1 and self._source.spent

        with contextlib.suppress(SetupError):  # It is on record, and makes the run inconclusive.
            async with (
                running_server(run, self._client, executor.boot, too_late) as monitors,
                AsyncExitStack() as stack,
            ):
                if monitors:
                    executor.read_metrics = monitors.meter
                    spawn(stack, self._sample_every_second())
                    return await self._drive(monitors)
        return False

    async def _sample_every_second(self) -> None:
        executor = self._executor
        while True:
            self._sample_traffic()
            await asyncio.sleep(1)
            worked_off = (executor.profile.decode_rate or 0) / 2
            executor.abandoned_tokens = max(0, executor.abandoned_tokens - worked_off)

    def _sample_traffic(self) -> None:
        run, values = self._run, self._executor.traffic_sample()
        run.loop_lag.notice_stall(run.clock())
        # A silence that began while the harness stood still proves nothing.
        values["silence"] = min(values["silence"], round(run.clock() - run.loop_lag.resumed, 3))
        run.add(Sample("traffic", values | run.loop_lag.reading(), t=run.clock()))

    async def _drive(self, monitors: MonitorSet) -> bool:
        run, source, stop_policy = self._run, self._source, self._stop_policy
        while True:
            source.halted = False
            ending = await self._watch(source.play(monitors), lambda: source.spent, monitors)
            if ending is Ending.NO_FAULT and not run.must_end:
                ending = await self._watch(source.close(), lambda: False, monitors)
            if ending is Ending.NO_FAULT:
                await monitors.look_now()
                if await run.wait(STRAGGLER_SECONDS, stop_policy.pending):
                    await self._examine(monitors, None)
                return False
            serves = ending is Ending.SURVIVED
            harms_everyone = any(f.impact.scope is Scope.EVERYONE for f in stop_policy.pending())
            outlived = ", ".join(dict.fromkeys(":".join(f.key) for f in stop_policy.pending()))
            if not stop_policy.decide_to_go_on(serves) or source.spent or run.must_end:
                return False
            # A restart would also clear whatever is building up to a worse fault.
            if not serves or (
                harms_everyone and run.options.keep_going and not run.options.attached
            ):
                if futile := self._executor.boot - source.last_useful_boot >= FUTILE_BOOTS:
                    run.emit(Note(f"{FUTILE_BOOTS} boots in a row failed before any workload ran."))
                return not futile
            run.emit(Resumed(f"The server outlived {outlived[:300]}, and the soak goes on."))

    async def _watch(
        self, work: Coroutine[Any, Any, None], over: GoOn, monitors: MonitorSet
    ) -> Ending:
        async with AsyncExitStack() as stack:
            task = spawn(stack, work)
            await self._run.wait(
                float("inf"), lambda: self._stop_policy.pending() or task.done() or over()
            )
            self._source.halted = True
            await self._rule_out_hang()
            if self._stop_policy.pending():
                return Ending.SURVIVED if await self._examine(monitors, task) else Ending.LOST
            self._sample_traffic()
        return Ending.NO_FAULT

    async def _rule_out_hang(self) -> None:
        """Keeps a run from ending clean on a server that has just fallen silent.

        Each stream is cancelled as soon as it gets a token, which also lets queued requests
        through. Silent streams are waited for until the hang check decides.
        """
        run, flights, since = self._run, self._executor.in_flight, self._run.clock()

        def ended_or_faulted() -> bool:
            if self._stop_policy.pending():  # The streams stay open, as their ends are evidence.
                return True
            for flight in flights:
                if flight.task and flight.reply.chunk_ms and flight.last_heard > since:
                    flight.task.cancel()
            return not flights

        if not await run.wait(SUSPECT_SECONDS, ended_or_faulted):
            if not run.must_end:
                run.emit(
                    PhaseBegan(
                        "traffic has stopped; waiting to see whether open requests get a token"
                    )
                )
            await run.wait(float("inf"), ended_or_faulted)

    def _is_dead(self) -> bool:
        return ServerExited in self._run.latest or EndpointDown in self._run.latest

    async def _examine(self, monitors: MonitorSet, traffic: asyncio.Task[Any] | None) -> bool:
        """Waits in case the server dies of the fault, and returns whether it still serves."""
        run, serves, began = self._run, False, self._run.clock()
        hung = any(finding.kind == "hang" for finding in self._stop_policy.pending())
        if not hung:
            if traffic:
                await run.wait(1, traffic.done)  # The other streams' own ends are evidence too.
                await end_task(traffic)
            await monitors.look_now()
            serves = not self._is_dead() and (await self._still_serves() or await self._recovers())
            if serves:
                await self._follow_up()
            else:
                await run.wait(DYING_SECONDS - (self._run.clock() - began), self._is_dead)
            await run.wait(STRAGGLER_SECONDS)
            await monitors.look_now()
        await monitors.take_evidence(hung)
        return serves and not self._is_dead()

    async def _follow_up(self) -> None:
        def go_on() -> bool:
            return not self._is_dead()

        async with AsyncExitStack() as stack:
            task = spawn(stack, self._source.follow_up(go_on, FOLLOW_UP_SECONDS))
            await self._run.wait(FOLLOW_UP_SECONDS, task.done)

    async def _recovers(self) -> bool:
        """Waits out an outage, for as long as the server lives and the soak has time left."""
        run, began = self._run, self._run.clock()
        patience = OUTAGE_SECONDS if run.options.duration else DYING_SECONDS
        if run.options.keep_going:  # It has a restart to fall back on.
            patience = DYING_SECONDS
        while not (run.must_end or self._source.spent):
            if not self._stop_policy.is_mild or self._run.clock() > began + patience:
                break
            if await run.wait(RETRY_SECONDS, self._is_dead):
                break
            if await self._still_serves(first_try=False):
                return True
        return False

    async def _still_serves(self, first_try: bool = True) -> bool:
        run = self._run
        session = preflight.still_there(self._executor.profile)
        asking = asyncio.create_task(self._driver.play("canary", session, lambda: True))
        await run.wait(STILL_THERE_SECONDS, lambda: asking.done() or self._is_dead())
        reply = asking.result() if asking.done() else None
        await end_task(asking)
        serves = reply is not None and reply.outcome is Outcome.COMPLETED
        if not self._is_dead() and not run.must_end and (serves or first_try):
            run.emit(
                Probed(f"A fresh request was {'' if serves else 'not '}served.", served=serves)
            )
        return serves
