"""`soak`: drive one server until a fault or the budget's end."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from repro.harness.boot import Boot
from repro.harness.mix import Mix
from repro.harness.observers import STRAGGLER_SECONDS, Observers
from repro.harness.options import SetupError
from repro.harness.run import Run
from repro.harness.server import free_port
from repro.harness.tasks import beside, end_task
from repro.harness.traffic import Traffic
from workloads import preflight
from workloads.client import Client
from workloads.types import Outcome

SUSPECT_SECONDS = 2.0  # A stream this silent when the budget ends may be the start of a hang.
CANARY_SECONDS = 15.0
DYING_SECONDS = 20.0  # vLLM takes 13 s to exit after its engine core was told to stop.


async def soak(run: Run) -> None:
    client = Client(run.options.url or f"http://127.0.0.1:{free_port()}", run.options.headers)
    observers = Observers(run, client, launched=not run.options.attached)
    boot = Boot(run, client, observers)
    run.catch_signals()
    async with AsyncExitStack() as stack:  # Unwinds in reverse, whatever happens.
        stack.push_async_callback(client.close)
        beside(stack, run.keep_on_disk())
        stack.push_async_callback(observers.stop)
        stack.push_async_callback(boot.stop)
        stack.callback(run.say, "stopping", "The run is over.")
        try:
            await observers.watch_machine()
            await boot.start()
            if await boot.wait_until_ready():
                run.say("ready", f"The server at {client.url} is ready.")
                beside(stack, boot.report_exit())
                await _drive(run, client, observers)
        except SetupError as error:
            run.say("unusable", str(error))


async def _drive(run: Run, client: Client, observers: Observers) -> None:
    await observers.watch_server()
    profile, models = await preflight.identify(client, run.options.served_model)
    traffic = Traffic(run, client, profile)
    mix = Mix(run, traffic, observers)
    async with AsyncExitStack() as stack:
        beside(stack, traffic.tick())
        playing = beside(stack, mix.play(models))
        await run.wait(float("inf"), lambda: run.judge.findings or playing.done() or mix.spent >= 1)
        mix.halted = True
        await _rule_out_hang(run, traffic)
        if not run.judge.findings:
            traffic.sample(0)
            await end_task(playing)
            await observers.look_now()
            await run.wait(STRAGGLER_SECONDS, lambda: run.judge.findings)
        if run.judge.findings:
            await _examine(run, traffic, observers, playing)


async def _rule_out_hang(run: Run, traffic: Traffic) -> None:
    """A run must not end clean on a server that has just fallen silent.

    Hang up on each stream as soon as it shows life, which also lets queued requests through. Those
    that stay silent are waited for, until the hang check speaks.
    """
    since = time.monotonic()

    def settled() -> bool:
        if run.judge.findings:  # Leave the streams as they are: how they end is evidence.
            return True
        for flight in traffic.flights:
            if flight.task and flight.reply.chunk_ms and flight.last_heard > since:
                flight.task.cancel()
        return not traffic.flights

    if not await run.wait(SUSPECT_SECONDS, settled):
        if not run.must_end:
            run.say("phase", "the budget is spent; waiting to see whether silent requests move")
        await run.wait(float("inf"), settled)


async def _examine(
    run: Run, traffic: Traffic, observers: Observers, playing: asyncio.Task[Any]
) -> None:
    """The first symptom is seldom the whole story: see whether the server dies of it."""

    def dead() -> bool:
        return "exit" in run.latest or "down" in run.latest

    hung = any(finding.kind == "hang" for finding in run.judge.findings)
    if not hung:
        await run.wait(1, playing.done)  # The other streams' own ends are evidence too.
        await end_task(playing)
        await observers.look_now()
        if not dead() and not await _still_serves(run, traffic, dead):
            await run.wait(DYING_SECONDS, dead)
        await run.wait(STRAGGLER_SECONDS)
        await observers.look_now()
    await observers.take_evidence(hung)


async def _still_serves(run: Run, traffic: Traffic, dead: Callable[[], bool]) -> bool:
    canary = asyncio.create_task(
        traffic.play("canary", preflight.canary(traffic.profile), lambda: True)
    )
    await run.wait(CANARY_SECONDS, lambda: canary.done() or dead())
    reply = canary.result() if canary.done() else None
    await end_task(canary)
    serves = reply is not None and reply.outcome is Outcome.COMPLETED and reply.generated > 0
    if not dead() and not run.must_end:
        run.say("probe", f"A fresh request was {'' if serves else 'not '}served.", served=serves)
    return serves
