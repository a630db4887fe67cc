"""What is sent and for how long: the preflight, then the workloads in turn, to the budget."""

import asyncio
import time
from itertools import count

import msgspec

from repro.harness.observers import Observers
from repro.harness.options import SetupError
from repro.harness.run import Run
from repro.harness.traffic import Traffic
from workloads import preflight
from workloads.catalogue import WORKLOADS
from workloads.types import Outcome, Plan, Reply

CONCURRENCY, GENTLE_CONCURRENCY = 8, 4
UNKNOWN_CONTEXT, GENTLE_CONTEXT, SMALLEST_CONTEXT = 8192, 32768, 256
# Below each prefill rate, the tokens that a turn may add. The steps are few and wide, so that
# noise in the measured rate seldom changes what a seed plans.
PACES = ((40, 200), (600, 1500), (float("inf"), 32768))
SLOW_PREFILL = PACES[1][0]  # Below it, more conversations would only wait for each other.


class Mix:
    def __init__(self, run: Run, traffic: Traffic, observers: Observers) -> None:
        self._run, self._traffic, self._observers = run, traffic, observers
        self._options, self._profile = run.options, traffic.profile
        self._ready = run.latest["ready"].t
        self.halted = False

    @property
    def spent(self) -> float:
        """The share of the budget that is used; always 0 where there is none."""
        seconds, tokens = self._options.duration, self._options.tokens
        return max(
            (time.monotonic() - self._ready) / seconds if seconds else 0,
            self._traffic.generated / tokens if tokens else 0,
        )

    def goes_on(self) -> bool:
        return not (self.halted or self._run.judge.findings) and self.spent < 1

    async def play(self, models: list[str]) -> None:
        if not await self._preflight(models):
            return
        names = self._options.workload or tuple(WORKLOADS)
        weights = sum(WORKLOADS[name].weight for name in names)
        for cycle in count(1):
            before, context = self._traffic.generated, self._plan(cycle).context
            for name in names:
                if self.goes_on():
                    await self._pass(name, cycle, self.spent + WORKLOADS[name].weight / weights)
            if not self.goes_on():
                return
            if self._plan(cycle).context != context:  # A refusal taught us a lower limit.
                self._announce()
            elif self._traffic.generated == before or not (
                self._options.duration or self._options.tokens
            ):
                return

    def _plan(self, cycle: int) -> Plan:
        options, profile = self._options, self._profile
        context = profile.context_limit or options.max_context or UNKNOWN_CONTEXT
        if self._traffic.too_long and not profile.context_limit:
            context = min(context, self._traffic.too_long * 3 // 4)
        if options.max_context:
            context = min(context, options.max_context)
        elif options.gentle:
            context = min(context * 7 // 8, GENTLE_CONTEXT)
        rate = profile.prefill_rate or SLOW_PREFILL
        few = options.gentle or rate < SLOW_PREFILL
        return Plan(
            seed=f"{options.seed}/{cycle}",
            profile=profile,
            concurrency=options.concurrency or (GENTLE_CONCURRENCY if few else CONCURRENCY),
            context=max(context, SMALLEST_CONTEXT),
            turn_tokens=next(tokens for below, tokens in PACES if rate < below),
            max_tokens=options.max_tokens,
        )

    async def _pass(self, name: str, cycle: int, until: float) -> None:
        plan = self._plan(cycle)
        scripts = WORKLOADS[name].scripts(plan)
        words = f"{name}: {len(scripts)} at once, contexts of up to {plan.context:,} tokens"
        self._run.say("phase", words, workload=name, cycle=cycle)
        async with asyncio.TaskGroup() as group:
            for script in scripts:
                group.create_task(
                    self._traffic.play(name, script, lambda: self.goes_on() and self.spent < until)
                )

    async def _preflight(self, models: list[str]) -> bool:
        profile, traffic = self._profile, self._traffic
        self._announce()
        greeting = await traffic.play("preflight", preflight.greet(profile), self.goes_on)
        if greeting is None:
            return False
        if greeting.outcome is Outcome.REFUSED:
            raise SetupError(_explain_refusal(greeting, profile.model, models))
        # Only now, as a server may have loaded its model for the greeting.
        await self._observers.read_settings(profile.dialect)
        profile.context_limit = profile.context_limit or self._run.info.flags["max_context"]
        script = preflight.measure(
            profile, greeting, self._options.seed or 0, self._plan(0).context // 2
        )
        await traffic.play("preflight", script, self.goes_on)
        self._announce()
        return True

    def _announce(self) -> None:
        run, profile = self._run, self._profile
        run.info.profile = profile
        run.learn({"dialect": profile.dialect, "model": run.info.server["model"] or profile.model})
        if profile.context_limit:
            run.learn({"max_context": profile.context_limit})
        run.say("profile", "What is known of the server.", **msgspec.to_builtins(profile))


def _explain_refusal(reply: Reply, model: str, models: list[str]) -> str:
    hint = "Check --url, --served-model and --extra-body."
    if reply.status in (401, 403):
        hint = "Give its key with --api-key or REPRO_API_KEY."
    elif models and model not in models:
        hint = f"It serves: {', '.join(models[:10])}."
    said = (reply.error or "")[:300].rstrip(".")
    return f"The server refused a plain request with HTTP {reply.status}: {said}. {hint}"
