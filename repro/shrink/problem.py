"""What a pass works on, what counts as simpler, and the two searches that passes share."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Protocol, TypeVar

from repro.core.request import reply_limit
from repro.core.trace import Trace, key_of
from repro.shrink import texts
from repro.shrink.goal import ShrinkGoal

T = TypeVar("T")
SCHEMA_FIELDS = ("response_format", "tools", "text")


class Problem(Protocol):
    goal: ShrinkGoal
    shortest: set[str]  # The long texts that have been cut as far as they go.

    @property
    def trace(self) -> Trace:
        """The simplest trace so far that shows the fault."""

    @property
    def looping(self) -> bool:
        """Whether it takes several rounds. Small gains are then not worth an attempt."""

    def accepts(self, candidate: Trace) -> bool:
        """Whether the candidate is simpler and shows the fault. It then becomes `trace`."""


def complexity(trace: Trace) -> tuple[int, ...]:
    """The one order in which a trace is simpler than another."""
    operations, bodies = trace.operations, trace.bodies
    said = [text for body in bodies for text in texts.of(body)]
    disconnects = [each.disconnect for each in operations if each.disconnect]
    return (
        trace.requests,
        trace.concurrency,
        len(operations),
        sum(1 + bool(each.seconds) for each in disconnects)
        + sum(bool(each.start.delay) for each in operations),
        sum(len(body.get("messages", ())) + len(body.get("tools") or ()) for body in bodies),
        sum(isinstance(body.get("prompt"), list) for body in bodies),
        sum(len(text) for text in said if texts.written_length(text) > texts.LONG),
        sum(map(len, said)),
        sum(body.get("temperature") != 0 for body in bodies),
        sum(map(len, bodies)) + sum(each.cold + each.notes.watched for each in operations),
        sum(len(key_of(body.get(name))) for body in bodies for name in SCHEMA_FIELDS),
        sum(reply_limit(each.body) for each in operations),
    )


def digest(trace: Trace) -> str:
    return blake2b(key_of(trace.renumbered()), digest_size=8).hexdigest()


def is_timed(trace: Trace) -> bool:
    """Whether what the server sees depends on timing."""
    return trace.concurrency > 1 or any(each.disconnect for each in trace.operations)


def ddmin(
    items: Sequence[T], suffices: Callable[[list[T]], bool], finest: int = 1, to_none: bool = True
) -> list[T]:
    """Drops halves, then quarters and so on, for as long as the rest suffices."""
    kept = list(items)
    if kept and to_none and suffices([]):
        return []
    size = len(kept)
    while size > finest and len(kept) > 1:
        size, at = -(-min(size, len(kept)) // 2), 0
        while at < len(kept):
            rest = kept[:at] + kept[at + size :]
            if rest and suffices(rest):
                kept = rest
            else:
                at += size
    return kept


def least(low: int, high: int, suffices: Callable[[int], bool], within: float = 0) -> int:
    """Bisects for the least number that suffices, given that `high` does and `low` does not.

    It stops early when the two are `within` this share of each other.
    """
    while high - low > max(1, within * high):
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
