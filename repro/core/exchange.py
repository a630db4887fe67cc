"""Joins the record's lines into whole exchanges, and notes the conditions that each ran under."""

import re
from collections import OrderedDict, deque
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from repro.core.events import Ready, Sample, Stalled
from repro.core.record import Control, Ended, Item, Record, Started
from repro.core.reply import Outcome, Reply
from repro.core.request import CANARY, OVERLONG, PROBE, STILL_THERE, Json, Request, choice_count

MAX_CONVERSATIONS, MAX_PROMPTS = 4096, 512
TEMPLATE_TOKENS = 31
GIVEN_UP = ("abort", "error", "content_filter")
# A server may count this many tokens more than we got, from steps that ran ahead.
STRAY_TOKENS = 48
ALIVE_SECONDS = 2  # A stream that had a token this recently is flowing.
AFTER_STALL_SECONDS = 5  # A stall of the harness has effects for at least this many seconds.
_NO_REPLY = Reply(outcome=Outcome.CANCELLED)
_GAVE_UP_ON_US = re.compile(
    r"timed? ?out|deadline|abort|cancel|connect|clos|slow|pipe|client", re.I
)


class Exchange(Struct, eq=False):
    """A whole request and its reply. It never changes once it has ended."""

    id: int
    workload: str
    request: Request
    reply: Reply
    began: float
    ended: float = 0
    boot: int = 1
    conversation: int = 0
    idle_before: float = 0  # The seconds that it was planned to wait.
    number: int = 0  # How many exchanges ended before it.
    control: Control | None = None  # It is set if a check asked for the request.
    company: int = 1  # The number of our requests in flight with it, itself included.
    parent: "Exchange | None" = None  # The request before it in its conversation.
    first_run: "Exchange | None" = None  # An earlier run of the same prompt, alone and uncached.
    foreign_traffic: bool = False  # Other people were using the server.
    lag: float = 0  # Seconds in which the harness was not listening.
    # If the harness stalled during the request, the effects may last until this time.
    stall_matters_until: float = 0
    completed: bool = False
    # Checks may judge its content, as it is a whole reply to a workload's valid request.
    is_subject: bool = False
    # For a canary: the metrics and the server's memory, read just before it and just after.
    before: dict[str, float] = {}
    after: dict[str, float] = {}
    _key: bytes = b""

    @property
    def key(self) -> bytes:
        """Equal for requests that ask the same, whatever their length, streaming or caching.

        Experiments and baselines save it, so it is part of the folder's format.
        """
        if not self._key:
            request = self.request
            asked = (request.messages, request.prompt, request.tools, request.params)
            route = request.endpoint.encode()
            self._key = xxh3_128_digest(route + msgspec.json.encode(asked))
        return self._key

    @property
    def finished(self) -> bool:
        """Whether the server itself says that the reply is whole."""
        return self.completed and self.reply.finish_reason not in (None, *GIVEN_UP)

    @property
    def stalled(self) -> bool:
        return bool(self.stall_matters_until)

    @property
    def lost_to_a_stall(self) -> bool:
        """A server may rightly give up on a client that has stopped reading."""
        if self.ended > self.stall_matters_until or not self.stalled or self.finished:
            return False
        reply = self.reply
        by_gateway = reply.status in (502, 503, 504)
        return (
            reply.outcome is not Outcome.ERROR
            or by_gateway
            or bool(_GAVE_UP_ON_US.search(reply.error or ""))
        )

    @property
    def alone(self) -> bool:
        return self.company == 1

    @property
    def hit(self) -> bool:
        """Whether more was cached than the chat template's opening, which any prompt shares."""
        cached, whole = self.reply.cached_tokens or 0, self.reply.prompt_tokens or 0
        return cached > TEMPLATE_TOKENS or 0 < whole <= 2 * cached

    def end(self, ended: Ended) -> None:
        self.reply, self.ended, self.lag = ended.reply, ended.t, ended.lag
        self.completed = ended.reply.outcome is Outcome.COMPLETED
        self.is_subject = (
            self.completed
            and not ended.reply.malformed  # Its text may be only a part of what was sent.
            and self.control is None
            and self.request.tag not in (PROBE, OVERLONG)
            and not ended.reply.embedding
            and self.workload != "preflight"
            and ended.reply.finish_reason not in GIVEN_UP
        )

    def gained(self, counter: str) -> float | None:
        known = counter in self.before and counter in self.after
        return self.after[counter] - self.before[counter] if known else None


class Exchanges:
    def __init__(self, extra_body: Json) -> None:
        self._overrides = {k: extra_body[k] for k in ("temperature", "stop") if k in extra_body}
        # Each is kept with the number of requests that had started by then.
        self._open: dict[int, tuple[Exchange, int]] = {}
        # The last exchange of each conversation.
        self._last: OrderedDict[int, Exchange] = OrderedDict()
        self._firsts: OrderedDict[bytes, Exchange] = OrderedDict()
        self._starts = self._ends = 0
        self._readings: dict[str, float] = {}
        self._foreign = ForeignTrafficDetector()

    def feed(self, item: Item) -> Exchange | None:
        """The exchange that this item ends, if any."""
        if isinstance(item, Started):
            self._start(item)
        elif isinstance(item, Ended):
            return self._end(item) if item.id in self._open else None
        elif isinstance(item, Sample) and item.source in ("metrics", "process", "server_gpus"):
            self._readings = self._readings | item.values
        elif isinstance(item, Ready):
            self._firsts.clear()  # Another boot may round differently.
            self._readings, self._foreign = {}, ForeignTrafficDetector()
        elif isinstance(item, Stalled):
            # What piled up in a stall takes time to read.
            until = item.t + max(AFTER_STALL_SECONDS, 2 * item.seconds)
            for exchange, _ in self._open.values():
                exchange.stall_matters_until = max(exchange.stall_matters_until, until)
        return None

    def opened(self, number: int) -> Exchange:
        """Returns the exchange of a request that has started and not yet ended."""
        return self._open[number][0]

    def _start(self, item: Started) -> None:
        parent, request = self._last.pop(item.conversation, None), item.request
        if parent is not None:
            # Its own links are dropped, or the whole conversation would stay in memory.
            parent = replace(parent, parent=None, first_run=None)
            if item.kept or item.same_tools:
                request = replace(
                    request,
                    messages=[*parent.request.messages[: item.kept], *request.messages],
                    tools=parent.request.tools if item.same_tools else request.tools,
                )
        if self._overrides:
            request = replace(request, params=request.params | self._overrides)
        self._starts += 1
        exchange = Exchange(
            item.id,
            item.workload,
            request,
            _NO_REPLY,
            item.t,
            boot=item.boot,
            conversation=item.conversation,
            idle_before=request.wait,
            control=item.control,
            company=len(self._open) + 1,
            parent=parent,
            before=self._readings if request.tag == CANARY else {},
        )
        if parent is None and (item.kept or item.same_tools):
            exchange.request = replace(request, tag=PROBE)  # Its history is lost to us.
        self._open[item.id] = exchange, self._starts
        self._last[item.conversation] = exchange
        if len(self._last) > MAX_CONVERSATIONS:
            self._last.popitem(last=False)

    def _end(self, item: Ended) -> Exchange:
        in_flight = len(self._open)
        exchange, starts = self._open.pop(item.id)
        exchange.end(item)
        exchange.number = self._ends
        # The choices of one request share a batch too.
        in_flight = max(in_flight, len(item.reply.other_choices) + 1)
        exchange.company = max(exchange.company, in_flight, 1 + (starts != self._starts))
        self._ends += 1
        if exchange.request.tag == CANARY:
            exchange.after = self._readings
        exchange.foreign_traffic = self._foreign.feed(exchange)
        if exchange.completed and (exchange.request.greedy or exchange.request.logprobs):
            self._link(exchange)
        return exchange

    def _link(self, exchange: Exchange) -> None:
        first = exchange.first_run = self._firsts.get(exchange.key)
        if first is not None:
            self._firsts.move_to_end(exchange.key)
        # A few tokens of a chat template hit in any prompt.
        if first is None and exchange.alone and not exchange.hit:
            self._firsts[exchange.key] = exchange
            if len(self._firsts) > MAX_PROMPTS:
                self._firsts.popitem(last=False)


class ForeignTrafficDetector:
    """Notices other people's traffic: between two canaries, the server counts more than we got."""

    def __init__(self) -> None:
        self._counter: float | None = None
        self._ours = 0.0
        self._sightings = 0

    def feed(self, exchange: Exchange) -> bool:
        request, reply = exchange.request, exchange.reply
        # A reply that we cancelled or could not count may have run to its limit.
        choices = choice_count(request.params | {"prompt": request.prompt})
        sure = exchange.completed and reply.completion_tokens and choices == 1
        self._ours += (reply.generated if sure else choices * (request.max_tokens or 4096)) + 4
        if exchange.alone and (now := exchange.after.get("generated_tokens")) is not None:
            others = False
            if self._counter is not None:
                others = now - self._counter - self._ours > STRAY_TOKENS
                busy = (
                    exchange.before.get("running", 0) > 0 and exchange.after.get("running", 0) > 0
                )
                beside = (exchange.gained("generated_tokens") or 0) > 1.25 * reply.generated + 4
                seen = others or (busy and beside)
                self._sightings = min(4, self._sightings + 2) if seen else self._sightings - 1
                self._sightings = max(0, self._sightings)
            # A request that we abandoned may still be running, and be counted only at its end.
            if self._counter is None or others or not exchange.after.get("running"):
                self._counter, self._ours = now, 0
        return self._sightings > 0


def exchanges_to_resend(
    record: Record, boot: int | None = None, until: float = float("inf")
) -> Iterator[Exchange]:
    """The exchanges of one boot or of all, in the order in which they began.

    One that has no recorded end ends at infinity. One that the harness cut off before `until`, with
    no plan to, gets that point as its disconnect.
    """
    exchanges, waiting = Exchanges({}), deque[Exchange]()
    for item in record.requests():
        ended = exchanges.feed(item)
        if isinstance(item, Started):
            exchange = exchanges.opened(item.id)
            lost_history = exchange.parent is None and (item.kept or item.same_tools)
            if boot in (None, item.boot) and item.request.tag != STILL_THERE and not lost_history:
                exchange.ended = float("inf")
                waiting.append(exchange)
        elif ended and ended.ended < until and _was_cut_off_while_flowing(ended):
            ended.request = replace(ended.request, hang_up_chunks=len(ended.reply.chunk_ms))
        while waiting and waiting[0].ended < float("inf"):
            yield waiting.popleft()
    yield from waiting


def _was_cut_off_while_flowing(exchange: Exchange) -> bool:
    """A stream that was left in silence may have been a hang, so it must be waited for again."""
    request, reply = exchange.request, exchange.reply
    if request.hang_up_ms or request.hang_up_chunks or reply.outcome is not Outcome.CANCELLED:
        return False
    lasted = exchange.ended - exchange.began
    return bool(reply.chunk_ms) and lasted - reply.chunk_ms[-1] / 1000 < ALIVE_SECONDS
