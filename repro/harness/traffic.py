"""Sends what the scripts plan, records it, and reports once a second on how tokens move."""

import asyncio
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import msgspec

from analysis.record import Ended, Started
from monitors.types import Sample
from repro.harness.run import Run
from workloads.client import Client, build_body
from workloads.preflight import stated_limit
from workloads.reading import TOO_LONG
from workloads.types import Outcome, Profile, Reply, Request

T = TypeVar("T")
BUSY_RETRIES, LONGEST_BACKOFF = 8, 30.0
LAG_SECONDS = 2.0  # A tick this late means that we were not listening, so silence proves nothing.


@dataclass(eq=False)
class Flight:
    request: Request
    reply: Reply
    started: float
    task: asyncio.Task[object] | None

    @property
    def last_heard(self) -> float:
        return self.started + (self.reply.chunk_ms[-1] / 1000 if self.reply.chunk_ms else 0)


@dataclass
class Thread:
    """Where a script's last request stands in the record."""

    workload: str
    number: int
    last_id: int | None = None
    last: Request | None = None


class Traffic:
    def __init__(self, run: Run, client: Client, profile: Profile) -> None:
        self._run, self._client, self.profile = run, client, profile
        self._ids, self._threads = count(1), count(1)
        self.flights: set[Flight] = set()
        self._landed_tokens = self._completed = 0
        self._abandoned = 0  # Tokens that a server which ignores hang-ups may still be making.
        self.too_long: int | None = None  # The smallest request refused with no limit named.
        self._heard = time.monotonic()  # Or whenever we began to wait for something.

    @property
    def generated(self) -> int:
        return self._landed_tokens + sum(flight.reply.generated for flight in self.flights)

    async def play(
        self, workload: str, script: Generator[Request, Reply, T], go_on: Callable[[], bool]
    ) -> T | None:
        """The script's result, or None if it was told to stop first."""
        thread = Thread(workload, next(self._threads))
        try:
            request = next(script)
            while go_on():
                reply = await self._send(request, thread)
                for attempt in range(BUSY_RETRIES):
                    if reply.outcome is not Outcome.BUSY:
                        break
                    pause = min(reply.retry_after or 0.25 * 2**attempt, LONGEST_BACKOFF)
                    if await self._run.wait(pause, lambda: not go_on()):
                        return None
                    reply = await self._send(request, thread)
                request = script.send(reply)
        except StopIteration as end:
            result: T = end.value
            return result
        return None

    async def tick(self) -> None:
        self.sample(0)
        while True:
            due = time.monotonic() + 1
            await asyncio.sleep(1)
            if (lag := max(0, time.monotonic() - due)) > LAG_SECONDS:
                self._heard = time.monotonic()
                self._run.say("note", f"The harness itself stood still for {lag:.0f} s.")
            self.sample(lag)

    def sample(self, lag: float) -> None:
        flights = self.flights
        heard = max([self._heard, *(f.last_heard for f in flights if f.reply.chunk_ms)])
        unanswered = [f.request.prompt_estimate for f in flights if not f.reply.chunk_ms]
        # A tool call, or a whole reply, may be held back until it is complete.
        held = [
            f.request.max_tokens for f in flights if f.request.tools or not self.profile.streams
        ]
        values = {
            "generated": self.generated,
            "completed": self._completed,
            "in_flight": len(flights),
            "silence": round(time.monotonic() - heard, 3) if flights else 0,
            "prefill_longest": max(unanswered, default=0),
            "prefill_total": sum(unanswered),
            "held_tokens": max(held, default=0) + self._abandoned,
            "lag": round(lag, 3),
        }
        self._run.add(Sample("traffic", values))

    async def _send(self, request: Request, thread: Thread) -> Reply:
        started = self._started(request, thread)
        flight = Flight(
            request, Reply(outcome=Outcome.CANCELLED), started.t, asyncio.current_task()
        )
        if not self.flights:
            self._heard = started.t
        self.flights.add(flight)
        self._run.add(started)
        try:
            route, body = build_body(request, self.profile, self._run.options.extra_body or {})
            await self._client.send(route, body, flight.reply)
        finally:
            self._land(flight, started.id)
        return flight.reply

    def _started(self, request: Request, thread: Thread) -> Started:
        kept, earlier = 0, thread.last.messages if thread.last else []
        while (
            kept < min(len(earlier), len(request.messages))
            and earlier[kept] == request.messages[kept]
        ):
            kept += 1
        same_tools = bool(request.tools and thread.last and thread.last.tools == request.tools)
        added = msgspec.structs.replace(
            request, messages=request.messages[kept:], tools=[] if same_tools else request.tools
        )
        started = Started(
            id=next(self._ids),
            t=time.monotonic(),
            boot=1,
            workload=thread.workload,
            conversation=thread.number,
            parent=thread.last_id,
            kept=kept,
            same_tools=same_tools,
            request=added,
        )
        thread.last_id, thread.last = started.id, request
        return started

    def _land(self, flight: Flight, number: int) -> None:
        reply, now = flight.reply, time.monotonic()
        self.flights.remove(flight)
        self._landed_tokens += reply.generated
        if reply.outcome is Outcome.COMPLETED:
            self._completed += 1
            self._heard = now
        elif reply.chunk_ms:
            self._heard = max(self._heard, flight.last_heard)
        if reply.outcome is Outcome.CANCELLED:
            self._abandoned += max(0, flight.request.max_tokens - reply.generated)
        self._learn_limit(flight.request, reply)
        self._run.add(Ended(id=number, t=now, reply=reply))

    def _learn_limit(self, request: Request, reply: Reply) -> None:
        known, size = self.profile.context_limit, request.prompt_estimate + request.max_tokens
        # Where the limit is our guess, even a 500 that speaks of length is only a refusal.
        guessed = reply.outcome is Outcome.ERROR and known is None and not reply.chunk_ms
        if guessed and TOO_LONG.search(reply.error or ""):
            reply.outcome = Outcome.TOO_LONG
        if reply.outcome is Outcome.TOO_LONG:
            if stated := stated_limit(reply.error or ""):
                self.profile.context_limit = min(stated, known or stated)
            elif known is None:
                self.too_long = min(size, self.too_long or size)
