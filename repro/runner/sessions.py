"""Drives a workload's sessions: each request that one yields becomes an operation."""

import asyncio
from collections.abc import Callable, Generator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from repro.client.operations import operation_for
from repro.core.options import Options
from repro.core.record import Control
from repro.core.reply import Outcome, Reply
from repro.core.request import HARNESS_WORKLOADS, LIMIT_FIELDS, Request
from repro.core.trace import Operation
from repro.runner.executor import Conversation, Executor, GoOn
from repro.workloads.kit.probes import RECALL_TOKENS

T = TypeVar("T")
# The speeds of a nominal server. Only their ratios matter, and those are near most real servers'.
DECODE_RATE, PREFILL_RATE, REQUEST_SECONDS = 125, 4000, 0.02


@dataclass(eq=False)
class SessionState:
    """A session and how far it has come. It can be left between two requests, and resumed."""

    workload: str
    session: Generator[Request, Reply, Any]
    control: Control | None = None
    concurrency: int = 1  # The number of sessions in its wave.
    # Sessions that share a semaphore here have no more requests in flight than it allows.
    gate: AbstractAsyncContextManager[None] = field(default_factory=nullcontext)
    began: float | None = None
    conversation: Conversation | None = None
    done: bool = False
    result: Any = None


class SessionDriver:
    def __init__(
        self,
        executor: Executor,
        options: Options,
        avoids: Callable[[Operation], bool] = lambda _: False,
    ) -> None:
        self.executor, self._avoids = executor, avoids
        self._max_tokens, self._matched = options.max_tokens, options.matched
        self.idled = 0.0  # The seconds for which isolated sessions have asked to wait.
        self._nominal_seconds = 0.0  # What the traffic so far would have taken the nominal server.
        self._began: float | None = None

    def budget_clock(self) -> float:
        """The seconds by which the run's time is shared out, from its first request.

        An experiment goes by the nominal server. By the wall clock, a faster arm would get further
        into each workload, and meet the same trigger after another number of tokens.
        """
        if self._matched:
            return self._nominal_seconds
        return 0 if self._began is None else self.executor.clock() - self._began

    def prefill_seconds(self, tokens: int, measured_rate: float) -> float:
        """What a prefill will take, by `budget_clock`."""
        return tokens / (PREFILL_RATE if self._matched else measured_rate)

    async def play(
        self, workload: str, session: Generator[Request, Reply, T], go_on: GoOn
    ) -> T | None:
        """Returns the session's result, or None if it was told to stop first."""
        state = SessionState(workload, session)
        await self.advance(state, go_on)
        result: T | None = state.result
        return result

    async def advance(self, state: SessionState, go_on: GoOn) -> None:
        while go_on() and not state.done:
            async with state.gate:
                if go_on():
                    await self._send_next(state, go_on)

    async def _send_next(self, state: SessionState, go_on: GoOn) -> None:
        executor = self.executor
        chat = state.conversation = state.conversation or executor.new_conversation()
        began = state.began = executor.clock() if state.began is None else state.began
        self._began = began if self._began is None else self._began
        try:
            request = state.session.send(chat.reply) if chat.reply else next(state.session)
        except StopIteration as end:
            state.done, state.result = True, end.value
            return
        # This is what the session is told, should the task be cancelled before it sends.
        chat.reply, earlier = Reply(outcome=Outcome.CANCELLED), chat.last
        request = within_limit(request, self._max_tokens)
        self.idled += request.wait if state.concurrency == 1 else 0
        if (pause := max(request.wait, began + request.not_before - executor.clock())) > 0:
            await asyncio.sleep(pause)
        operation = operation_for(request, executor.profile, state.workload, state.control)
        if state.workload not in HARNESS_WORKLOADS and self._avoids(operation):
            state.done = True
            await asyncio.sleep(0)  # An endless workload must not keep the loop to itself.
            return
        try:
            await executor.send(operation, chat, go_on)
        finally:
            self._count_work(request, chat.reply, earlier, state.concurrency)

    def _count_work(
        self, request: Request, reply: Reply, earlier: Request | None, at_once: int
    ) -> None:
        cached = earlier.prompt_estimate if earlier and not request.cold else 0
        prefill = max(0, request.prompt_estimate - cached) / PREFILL_RATE if reply.generated else 0
        decode = (REQUEST_SECONDS + reply.generated / DECODE_RATE) / at_once**0.5
        self._nominal_seconds += prefill + decode


def within_limit(request: Request, most: int | None) -> Request:
    """Applies `--max-tokens`. That may cut a code word short, so the word is then not expected."""
    if not most or 0 < request.max_tokens <= most or (request.features and not request.max_tokens):
        return request
    params = {
        name: min(value, most) if name in LIMIT_FIELDS and isinstance(value, int) else value
        for name, value in request.params.items()
    }
    if request.verbatim and not request.max_tokens:
        params["max_tokens"] = most
    expect = "" if request.expect == request.code_word and most < RECALL_TOKENS else request.expect
    return replace(request, max_tokens=most, params=params, expect=expect)
