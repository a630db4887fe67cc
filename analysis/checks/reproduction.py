"""How a check says what a reproducer must look for.

A check gives a detector: an async function that drives a `Server` and returns the fault in words,
or None. The shrinker runs it on the executor, and `reproducer.py` is that function's source with
all that it calls. So detectors and their predicates use only the standard library of Python 3.8.
A detector raises an exception when it cannot tell.
"""

import re
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from repro.analysis.oracles.comparison import ReplyDiff
from repro.client.operations import as_sent
from repro.core.events import Event
from repro.core.exchange import Exchange
from repro.core.options import Options
from repro.core.profile import Profile
from repro.core.reply import Reply
from repro.core.request import Json, Request
from repro.core.trace import Trace
from repro.monitors import metrics

# Replies are only comparable if their requests keep these fields.
COMPARED = ("temperature", "seed", "logprobs", "top_logprobs")
FAILURES = ("error", "busy", "broken", "unreachable")


class Server(Protocol):
    """A request here is a dictionary of its `route` and its `body`."""

    url: str
    watched: list[Json]  # The fault is expected in the replies to these requests.
    may_refuse: bool  # A healthy server may refuse some of the traffic.
    prefill_seconds: float  # The traffic may rightly keep the server silent for this long.

    async def play(self) -> list[tuple[Json, Reply]]:
        """Sends one round of the traffic. The list is empty once all rounds have been sent."""

    async def send(self, request: Json, cold: bool = False) -> Reply: ...

    async def page(self, route: str) -> tuple[int, str]:
        """The status is 0 if nothing answers."""

    def silence(self) -> float:
        """The seconds since the last token or the last end of a reply."""


def expect(reply: Reply, *allowed: str) -> Reply:
    if reply.outcome not in ("completed", "cancelled", *allowed):
        raise RuntimeError(f"a request ended as {reply.outcome}: {reply.error}")
    return reply


async def next_round(server: Server, *allowed: str) -> list[tuple[Json, Reply]]:
    replies = await server.play()
    for _, reply in replies:
        excused = server.may_refuse and reply.status not in (401, 403, 404)
        expect(reply, *allowed, *(("refused", "too_long") if excused else ()))
    return replies


async def control_for(server: Server, request: Json) -> Reply:
    return expect(await server.send(request, cold=True))


Watched = tuple[Json, Reply, Reply | None]


async def watched_replies(server: Server, control_first: bool) -> AsyncIterator[Watched]:
    """Yields each watched request, its reply, and its control if that was sent beforehand."""
    controls = [await control_for(server, r) if control_first else None for r in server.watched]
    while replies := await next_round(server):
        for request, reply in replies:
            if request in server.watched and reply.finish_reason:
                yield request, reply, controls[server.watched.index(request)]


async def first_fault(server: Server, fault_in: Callable[[Json, Reply], str | None]) -> str | None:
    """Looks at every reply, however its request ended."""
    answered = False
    while replies := await next_round(server, *FAILURES):
        for request, reply in replies:
            if fault := fault_in(request, reply):
                return fault
        answered = any(r.finish_reason or r.output or r.outcome == "refused" for _, r in replies)
    if not answered:
        raise RuntimeError("no request was answered")
    return None


async def read_metric(server: Server, names: str) -> float:
    """`names` is a regular expression for the name of the series, without the server's prefix."""
    page = (await server.page("/metrics"))[1]
    values = re.findall(rf"^\w+:(?:{names})(?:{{.*}})? (\S+)", page, re.M)
    if not values:
        raise LookupError(f"/metrics has no {names}")
    return sum(map(float, values))


def series_pattern(reading: str) -> str:
    """Every server's name for one of our readings, in the form that `read_metric` takes."""
    return "|".join(metrics.NAMES[reading].split())


Detector = partial[Coroutine[Any, Any, str | None]]


@dataclass(frozen=True)
class Reproduction:
    description: str  # The first line of the script.
    detector: Detector  # Its arguments are keywords with plain JSON values.
    # The search may use another: with a higher bar, so that a shrunk case keeps a margin, or with a
    # shorter wait. Verification then takes `extra_seconds` more than a try of the search.
    search_detector: Detector | None = None
    extra_seconds: float = 0
    reads: tuple[str, ...] = ()  # The endpoint's readers that it needs beside "text".
    routes: tuple[str, ...] = ()  # The further routes that the detector sends to.
    # It says which recorded requests to watch. Without it, the detector looks at every reply.
    watches: Callable[[Exchange], bool] | None = None
    sees_failures: bool = False  # It looks at requests that fail, so those stay in the traffic.
    controls: int = 0  # The requests that it sends beside those of a round, at most.
    controls_per_watched: int = 0
    rounds_to_show: int = 1
    silent_seconds: float = 0  # It waits through this much silence.

    # These limit what the shrinker may change.
    needs: tuple[str, ...] = ()  # These fields of a watched body stay.
    keeps_text: bool = False  # Another prompt might get the same reply from a healthy server.
    keeps_length: bool = False
    keeps_sampling: bool = False
    least_tokens: int = 1
    fits: Callable[[Trace], bool] = lambda _: True


class UncheckableError(Exception):
    """No script can tell from the URL alone whether this fault shows. The message says why."""


@dataclass(frozen=True)
class RecordedFault:
    """What a check is told of a fault, to make its `Reproduction`."""

    cause: str  # The part of the signature that follows the kind.
    t: float
    request: int | None  # The id of the request that showed it.
    diff: ReplyDiff | None
    past: Sequence[Exchange]  # The requests that can have had a part in it.
    events: Sequence[Event]  # Those from just before the fault until a minute after it was found.
    metrics: frozenset[str]  # The names of the readings that /metrics gave.
    profile: Profile
    options: Options  # Its `extra_body` is without the secret fields.
    memory_mib: Sequence[tuple[float, float]] = ()  # The time and size of each reading before it.

    @property
    def subject(self) -> Exchange:
        for exchange in self.past:
            if exchange.id == self.request:
                return exchange
        raise UncheckableError("the request that showed it is missing from the record")

    @property
    def control_first(self) -> bool:
        """A salted control leaves no trace in the cache, so it is best sent to a fresh server."""
        later = self.diff and self.diff.reference.request > self.diff.subject.request
        return not (later and self.profile.cold_switch == "cache_prompt")

    def canary(self, request: Request) -> Json:
        """Encodes a request that the detector sends by itself."""
        sent = as_sent(replace(request, logprobs=0, stream=False), self.profile)
        return sent | {"body": sent["body"] | (self.options.extra_body or {})}
