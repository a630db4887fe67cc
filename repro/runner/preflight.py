"""Runs the preflight's steps, keeps the profile up to date, and makes workloads' plans from it."""

import contextlib
import copy
from collections import Counter
from random import Random

import msgspec

from repro.analysis.thresholds import SMALLEST_CONTEXT
from repro.client.http import Client
from repro.core.events import ProfileLearned
from repro.core.exchange import Exchange
from repro.core.options import SetupError
from repro.core.refusals import stated_limit
from repro.core.reply import Outcome, Reply
from repro.runner.executor import GoOn
from repro.runner.monitor_set import MonitorSet
from repro.runner.readiness import explain_refusal
from repro.runner.run import Run
from repro.runner.sessions import SessionDriver
from repro.servers import DIALECTS
from repro.workloads import preflight
from repro.workloads.plan import Permissions, Plan
from repro.workloads.preflight import CacheSurvey, Step

CONCURRENCY, GENTLE_CONCURRENCY = 8, 4
TRIES, MOST_BREAKS = 2, 2  # These limit the tries of one step of the preflight.
UNKNOWN_CONTEXT, GENTLE_CONTEXT = 8192, 32768
# Each pair has a prefill rate, and the most tokens that a chat turn may add below that rate. The
# steps are few and wide, so that noise in the measured rate seldom changes what a seed plans.
TURN_TOKENS_BY_RATE = ((40, 200), (600, 1500), (float("inf"), 32768))
# Below this rate, more conversations would only wait for each other.
SLOW_PREFILL = TURN_TOKENS_BY_RATE[1][0]


class Preflight:
    def __init__(self, run: Run, driver: SessionDriver, client: Client) -> None:
        self._run, self._driver, self._executor, self._client = run, driver, driver.executor, client
        self._too_long: int | None = None  # The smallest request refused with no limit named.
        run.on_exchange.append(self._observe)
        self._greeting: Reply | None = None
        self._steps: dict[str, Step] = {}
        self._finished_steps: set[str] = set()  # The steps that have come to their end.
        self._breaks = Counter[str]()  # How often the server broke down in each step.
        self._announced: object = None
        self._feature_statuses: dict[str, str] = {}

    async def learn(self, monitors: MonitorSet, go_on: GoOn) -> bool:
        """Returns whether it finished. Called again, it resumes at the unfinished step."""
        if self._greeting is None and not await self._greet(go_on):
            return False
        # The settings are read only now, as a server may load its model for the first request.
        await monitors.read_settings(self._executor.profile.dialect)
        await self._take_settings(monitors)
        self._steps = self._steps or self._make_steps()
        self.announce(always=True)
        for name in self._steps:
            if name not in self._finished_steps and go_on():
                await self._try(name, go_on)
        self.announce(settled=go_on())
        return go_on()

    async def identify(self) -> None:
        """Learns what the server's pages say, and asks it for no token."""
        model = self._run.options.served_model
        self._executor.profile = await preflight.identify(self._client, model)
        self.announce()

    async def try_again(self, go_on: GoOn) -> None:
        """A feature may have failed only for the moment, as on a server that was warming up."""
        not_working, revived = self._executor.profile.not_working, False
        for name in self._steps:
            if (name in not_working or revived) and go_on():
                await self._try(name, go_on)
                revived |= name not in not_working  # Later steps may have needed this feature.

    def _observe(self, exchange: Exchange) -> None:
        """Any later reply may show what the steps did not: cached tokens, or a lower limit."""
        profile, request, reply = self._executor.profile, exchange.request, exchange.reply
        if self._run.interpreter.usage_counts_hits:
            profile.hits_from = "usage"
        if reply.outcome is not Outcome.TOO_LONG:
            return
        if stated := stated_limit(reply.error or ""):
            profile.context_limit = min(stated, profile.context_limit or stated)
        elif profile.context_limit is None:
            size = request.prompt_estimate + request.max_tokens
            self._too_long = min(size, self._too_long or size)

    async def _take_settings(self, monitors: MonitorSet) -> None:
        profile, flags, stated = self._executor.profile, self._run.info.flags, self._run.info.server
        profile.context_limit = profile.context_limit or flags["max_context"]
        profile.batch_limit, profile.prefill_chunk = flags["max_sequences"], flags["prefill_chunk"]
        profile.cache_tokens, profile.replicas = flags["cache_tokens"], stated.get("replicas") or 1
        profile.decode_cache_block = stated.get("decode_cache_block")
        default = DIALECTS[profile.dialect].prompt_cache_mib(str(stated["version"]))
        profile.prompt_cache_mib = stated.get("prompt_cache_mib", default)
        if not profile.hits_from and "cache_hits" in await monitors.meter(memory=False):
            profile.hits_from = "metrics"

    def _make_steps(self) -> dict[str, Step]:
        assert self._greeting
        profile, flags, seed = self._executor.profile, self._run.info.flags, self._run.options.seed
        largest = self.plan(0).context // 2
        searched = 0 if flags["prefix_caching"] is False else largest
        cache = CacheSurvey(profile, Random(f"{seed or 0}/cache"), flags["block_size"], searched)
        return preflight.steps(profile, self._greeting, seed or 0, largest) | cache.steps

    async def _try(self, name: str, go_on: GoOn) -> None:
        """No feature is given up for one accident, but one that kills the server is left out."""
        executor, not_working = self._executor, self._executor.profile.not_working
        if self._breaks[name] >= MOST_BREAKS:
            not_working[name] = "the server broke down both times that this was tried"
            self._finished_steps.add(name)
            return
        self._breaks[name] += 1  # It is taken back below, unless the server fails first.
        for _ in range(TRIES):
            with contextlib.closing(self._steps[name]()) as session:
                failure = await self._driver.play("preflight", session, go_on)
            if failure is None or failure.deliberate:
                break
            await self._driver.play("preflight", preflight.still_there(executor.profile), go_on)
        if not go_on():
            return
        self._breaks[name] -= 1
        self._finished_steps.add(name)
        not_working.pop(name, None)
        if failure:
            not_working[name] = failure.reason
        self.announce()

    async def _greet(self, go_on: GoOn) -> bool:
        executor = self._executor
        await self.identify()
        reply = await self._driver.play("preflight", preflight.greet(executor.profile), go_on)
        if reply is not None and reply.outcome is Outcome.REFUSED:
            raise SetupError(explain_refusal(reply, executor.profile, self._run.options))
        self._greeting = reply
        return reply is not None

    def plan(self, number: int, workload: str = "") -> Plan:
        options, profile = self._run.options, self._executor.profile
        context = profile.context_limit or options.max_context or UNKNOWN_CONTEXT
        if self._too_long and not profile.context_limit:
            context = min(context, self._too_long * 3 // 4)
        if options.max_context:
            context = min(context, options.max_context)
        elif options.gentle:
            context = min(context * 7 // 8, GENTLE_CONTEXT)
        rate = profile.prefill_rate or SLOW_PREFILL
        few = options.gentle or rate < SLOW_PREFILL
        return Plan(
            seed=f"{options.seed}/{number}",
            profile=profile,
            concurrency=options.concurrency or (GENTLE_CONCURRENCY if few else CONCURRENCY),
            context=max(context, SMALLEST_CONTEXT),
            turn_tokens=next(tokens for below, tokens in TURN_TOKENS_BY_RATE if rate < below),
            max_tokens=options.max_tokens,
            asked_concurrency=options.concurrency,
            levels=options.levels,
            reach=options.reach,
            compared=options.matched or bool(options.baseline),
            gentle=options.gentle,
            patient=workload in options.workload,
            age=self._driver.budget_clock(),
            idled=self._driver.idled,
            duration=options.duration or 0,
            permissions=Permissions.of(options),
            feature_statuses=self._feature_statuses,
        )

    def announce(self, always: bool = False, settled: bool = False) -> None:
        """Puts the profile on record, if it has changed."""
        run, profile = self._run, self._executor.profile
        known = msgspec.to_builtins(profile)
        if known == self._announced and not (always or settled):
            return
        self._announced, run.info.profile = known, profile
        found = {"dialect": profile.dialect, "model": run.info.server["model"] or profile.model}
        run.learn(found | ({"max_context": limit} if (limit := profile.context_limit) else {}))
        run.emit(ProfileLearned("What is known of the server.", copy.deepcopy(profile), settled))
