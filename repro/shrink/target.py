"""The server on which a shrink makes its attempts, under a soak's monitors.

A boot is used again for as long as it stays healthy.
"""

import asyncio
import base64
import contextlib
import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import uvloop
from msgspec.structs import replace

from repro.analysis.checks.registry import FATAL
from repro.analysis.faults.incidents import UNNAMED, to_incidents
from repro.analysis.privacy.prompts import as_recorded
from repro.client.http import Client
from repro.client.operations import operation_for, operation_from
from repro.core.events import ServerExited
from repro.core.options import Options, SetupError
from repro.core.profile import Profile
from repro.core.record import RunInfo, write_whole
from repro.core.reply import Outcome, Reply
from repro.core.request import Json
from repro.core.trace import Operation, Trace
from repro.process import run_briefly, scratch_folder
from repro.runner.boot import running_server
from repro.runner.executor import Conversation, Executor
from repro.runner.host import allow_many_streams, free_port
from repro.runner.monitor_set import STRAGGLER_SECONDS
from repro.runner.recorder import public, redactor
from repro.runner.run import Run
from repro.runner.soak import DYING_SECONDS, STILL_THERE_SECONDS
from repro.runner.tasks import spawn
from repro.shrink.goal import ShrinkGoal, request_of, watched_requests
from repro.shrink.runtime import ISOLATIONS
from repro.shrink.script import read_output
from repro.shrink.state import Hit
from repro.workloads import preflight
from repro.workloads.kit import probes

BOOT_TRIES = 3


class StoppedError(Exception):
    """The user interrupted."""


@dataclass(frozen=True)
class Attempt:
    hit: Hit | None  # The detector found the fault, and the monitors saw the same fault or none.
    seconds: float
    conclusive: bool  # The boot had served nothing before, or the server is never restarted.
    boot_age: float  # The seconds for which the boot has been sent attempts, with this one.
    serves: bool = True  # The boot may be used again.
    status: int | None = None  # As a script's exit status. It is None if time ran out.
    said: str = ""  # The detector's words for the fault.
    other_fault: str | None = None  # The signature of another fault that the attempt caused.
    log: str = ""


class Detection(NamedTuple):
    status: int | None
    rounds: int
    fault: str | None


def further_headers(options: Options) -> dict[str, str]:
    """Returns the headers other than the API key's."""
    parts, headers = urlsplit(options.url or ""), options.extra_headers
    if parts.username:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    return headers


def secret_fields(options: Options) -> Json:
    """Returns the fields of `--extra-body` that no file may hold."""
    extra, recorded = options.extra_body or {}, public(options).extra_body or {}
    return {name: value for name, value in extra.items() if recorded[name] != value}


class ShrinkTarget:
    def __init__(self, options: Options, signature: str, profile: Profile, lasting: bool) -> None:
        """With `lasting`, a boot that has shown the fault is not used again."""
        self._options, self._signature, self._profile = options, signature, profile
        self._lasting, self._redact = lasting, redactor(options)
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(scratch_folder("repro-shrink-"))
            self._loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            self._held = stack.pop_all()
        allow_many_streams()
        self._stack = AsyncExitStack()
        self._run: Run | None = None
        self._answer: str | None = None  # The canary's reply while the server was healthy.
        self._worked, self._fresh = 0.0, False
        self.info: RunInfo | None = None
        self.boots, self.boot_seconds, self.interruptions = 0, 0.0, 0

    @property
    def restarts(self) -> bool:
        return not self._options.attached

    def interrupt(self) -> None:
        self.interruptions += 1
        if self._run:
            self._run.interruptions = self.interruptions

    def try_trace(
        self, trace: Trace, goal: ShrinkGoal, seconds: float, fresh: bool, longest: float
    ) -> Attempt:
        """An attempt that runs for `longest` seconds is ended, and has shown nothing."""
        detect = partial(self._run_detector, trace, goal, seconds, longest)
        return self._loop.run(self._attempt(detect, goal, fresh and self.restarts))

    def try_script(self, source: str, goal: ShrinkGoal, fresh: bool, longest: float) -> Attempt:
        detect = partial(self._run_script, source, longest)
        return self._loop.run(self._attempt(detect, goal, fresh and self.restarts))

    def close(self) -> None:
        with self._held:
            self._loop.run(self._stop())

    async def _attempt(
        self, detect: Callable[[], Awaitable[Detection]], goal: ShrinkGoal, fresh: bool
    ) -> Attempt:
        if self._run and not self._fresh and (fresh or not await self._is_healthy()):
            self._require_whole()
            if not self.restarts:
                raise SetupError(
                    f"{self._url} no longer answers as it did, and is not ours to restart. Restart "
                    "it and give the same command, which resumes; or use --launch."
                )
            await self._stop()
        if self._run is None and not self.interruptions:
            await self._start()
            if self._answer is None and not fresh:
                await self._is_healthy()
        began, was_fresh, self._fresh = time.monotonic(), self._fresh, False
        if self._run is None or self.interruptions:
            raise StoppedError
        status, rounds, fault = await detect()
        seconds = time.monotonic() - began
        self._worked += seconds
        claimed = fault is not None
        seen = await self._seen(claimed)
        self._require_whole()
        shown = claimed and self._is_the_same(seen)
        log = self._redact("\n".join(line for each in self._monitors.logs for line in each.excerpt))
        other = seen if seen and not self._is_the_same(seen) else None
        if self.restarts and (seen or status is None or (shown and self._lasting)):
            await self._stop()
        chances = max(1, rounds - goal.reproduction.rounds_to_show + 1)
        return Attempt(
            hit=Hit(chances, round(seconds, 2)) if shown else None,
            seconds=seconds,
            conclusive=was_fresh or not self.restarts,
            boot_age=self._worked,
            serves=self._run is not None,
            status=status,
            said=self._redact(fault or ""),
            other_fault=other,
            log=log,
        )

    def _require_whole(self) -> None:
        """An interruption or a full disk cuts every wait short, which must not pass for a miss."""
        if self.interruptions:
            raise StoppedError
        if self._run and self._run.recorder.error:
            raise self._run.recorder.error

    def _is_the_same(self, seen: str | None) -> bool:
        if not self._signature.startswith("crash:"):
            return seen is None or seen == self._signature or seen.startswith("gpu:")
        if self._signature in UNNAMED and seen and seen.startswith("crash:"):
            self._signature = seen  # This server tells more than the recorded one did.
        if seen is None:  # Only its clients see that a server has restarted its runner.
            return self._signature in UNNAMED
        return seen == self._signature or (seen in UNNAMED and not self._monitors.logs)

    async def _seen(self, shown: bool) -> str | None:
        """The signature of a crash or a GPU fault, if the monitors saw one."""
        run = self._run
        assert run

        def signature() -> str | None:
            incidents = to_incidents(run.checks.findings, [], (), went_on=False)
            seen = next((i.signature for i in incidents if i.kind in FATAL), None)
            return seen and as_recorded(seen, self._signature)

        if shown and self._signature.startswith("crash:"):
            await self._monitors.look_now()
            named = self._signature not in UNNAMED
            await run.wait(
                DYING_SECONDS if named else 2,
                lambda: ServerExited in run.latest or (named and signature() == self._signature),
            )
            await run.wait(STRAGGLER_SECONDS, lambda: named and signature() == self._signature)
        return signature()

    async def _run_detector(
        self, trace: Trace, goal: ShrinkGoal, seconds: float, longest: float
    ) -> Detection:
        assert self._run
        server = ExecutorServer(
            self._executor(secret_fields(self._options)), self._client, trace, goal, seconds
        )
        reproduction = goal.reproduction
        task = asyncio.create_task((reproduction.search_detector or reproduction.detector)(server))
        ended = await self._run.wait(longest, task.done)
        task.cancel()
        (fault,) = await asyncio.gather(task, return_exceptions=True)
        if isinstance(fault, BaseException):  # A script exits with 2 when it cannot tell.
            return Detection(2 if ended else None, server.round, None)
        return Detection(int(fault is not None), server.round, fault)

    def _executor(self, extra_body: Json) -> Executor:
        """Attempts are not recorded, so that the only findings on a boot are the monitors'."""
        return Executor(self._client, time.monotonic, lambda item: item, self._profile, extra_body)

    async def _run_script(self, script: str, longest: float) -> Detection:
        run, options = self._run, self._options
        assert run
        path = self._folder / "script.py"
        write_whole(path, script.encode())
        variables = {
            "REPRO_API_KEY": options.api_key or "",
            "REPRO_HEADERS": json.dumps(further_headers(options)),
            "REPRO_EXTRA_BODY": json.dumps(secret_fields(options)),
            "REPRO_MODEL": options.served_model or "",
        }
        command = [sys.executable, "-I", "-S", str(path), self._url]
        status, output = await run_briefly(
            command, longest, os.environ | variables, lambda: run.must_end
        )
        return Detection(status, *read_output(status, output))

    @property
    def _url(self) -> str:
        """Returns the server's address without a password, which would show in `ps`."""
        parts = urlsplit(self._client.url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    async def _is_healthy(self) -> bool:
        """Whether no monitor has found a fault, and the canary still gets its first reply."""
        run, profile, self._fresh = self._run, self._profile, False
        assert run
        if run.checks.findings:
            return False
        request = replace(probes.canaries(profile)[1], logprobs=0, max_tokens=8)
        executor = self._executor(self._options.extra_body or {})
        operation, conversation = operation_for(request, profile), executor.new_conversation()
        async with AsyncExitStack() as stack:
            sending = spawn(stack, executor.send(operation, conversation, lambda: True))
            await run.wait(STILL_THERE_SECONDS * (20 if self._answer is None else 1), sending.done)
        reply = conversation.reply or Reply(outcome=Outcome.CANCELLED)
        if reply.outcome is Outcome.REFUSED and reply.status in (401, 403):
            raise SetupError("The server wants its key. Give --api-key or REPRO_API_KEY.")
        if reply.outcome is not Outcome.COMPLETED:
            return False
        self._answer = reply.output if self._answer is None else self._answer
        # One that cannot be restarted is only given up when it no longer serves.
        return reply.output == self._answer or not self.restarts

    async def _start(self) -> None:
        began = time.monotonic()
        for left in reversed(range(BOOT_TRIES if self.boots and self.restarts else 1)):
            try:
                await self._boot()
                break
            except SetupError as error:
                await self._stop()
                if not left:  # The message ends with the server's last words.
                    raise SetupError(self._redact(str(error))) from error
        self.boots += self.restarts
        self.boot_seconds = time.monotonic() - began if self.restarts else 0
        self._worked, self._fresh = 0, self.restarts

    async def _boot(self) -> None:
        shutil.rmtree(self._folder / "run", ignore_errors=True)
        options = replace(self._options, out=str(self._folder / "run"))
        run = self._run = Run("shrink", options, lambda _: None)
        run.interruptions = self.interruptions
        client = self._client = Client(
            options.url or f"http://127.0.0.1:{free_port()}", options.headers
        )
        self._stack.callback(run.recorder.close)
        if not (monitors := await self._stack.enter_async_context(running_server(run, client))):
            raise run.recorder.error or StoppedError
        self._monitors = monitors
        if self.info is None:
            found = await preflight.identify(client, options.served_model)
            await monitors.read_settings(found.dialect)
            if len(found.models) == 1 or options.served_model:
                self._profile = replace(self._profile, model=found.model)
            self.info = run.info

    async def _stop(self) -> None:
        await self._stack.aclose()
        self._run = None


PAGE_SECONDS = 30


class ExecutorServer:
    """It sends rounds of the trace for `seconds`, or else only as many as the fault needs."""

    def __init__(
        self, executor: Executor, client: Client, trace: Trace, goal: ShrinkGoal, seconds: float
    ) -> None:
        self._executor, self._client, self._trace = executor, client, trace
        self._least_rounds, self._seconds, self._deadline = goal.rounds_to_send(1), seconds, 0.0
        self._isolate, self._run_id = ISOLATIONS.get(trace.isolation), secrets.token_hex(8)
        self.url, self.round = client.url, 0
        self.watched = watched_requests(trace)
        self.may_refuse = any(operation.notes.refusable for operation in trace.operations)
        waits = goal.reproduction.silent_seconds
        self.prefill_seconds: float = goal.prefill_seconds(trace) if waits else 0

    async def play(self) -> list[tuple[Json, Reply]]:
        if self.round == 0:  # The controls that came before must not use up the rounds' time.
            self._deadline = self._executor.clock() + self._seconds
        if self.round >= self._least_rounds and self._executor.clock() >= self._deadline:
            return []
        self.round += 1
        replies: dict[int, list[Reply]] = {each.id: [] for each in self._trace.operations}

        def keep(operation: Operation, conversation: Conversation) -> None:
            assert conversation.reply
            replies[operation.id].append(conversation.reply)

        await self._executor.run(self._trace.operations, revise=self._isolated, on_end=keep)
        return [(request_of(each), r) for each in self._trace.operations for r in replies[each.id]]

    async def send(self, request: Json, cold: bool = False) -> Reply:
        operation = operation_from(request | {"cold": cold})
        conversation = self._executor.new_conversation()
        await self._executor.send(self._isolated(operation), conversation, lambda: True)
        assert conversation.reply
        return conversation.reply

    async def page(self, route: str) -> tuple[int, str]:
        return await self._client.get(route, PAGE_SECONDS)

    def silence(self) -> float:
        return self._executor.silence()

    def _isolated(self, operation: Operation) -> Operation:
        if self._isolate is None:
            return operation
        return replace(operation, body=self._isolate(operation.body, self._run_id, self.round))
