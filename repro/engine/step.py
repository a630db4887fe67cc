"""What the scheduler hands to the runner.

The device may run a step long after the host has moved on, so a step holds values: nothing in it
that the device reads is changed later.
"""

from dataclasses import dataclass, field

from repro.engine.config import NULL
from repro.engine.sequence import Sampling, Sequence, Token

Results = list[list[Token] | None]  # Each row's new tokens, or None for a row that failed.


@dataclass(eq=False)
class Lease:
    """What a request holds from one admission until it ends or is preempted. Host side only."""

    sequence: Sequence
    owner: int
    seat: int  # Its row in the device's per-request tables.
    slots: list[int]  # Slot i takes the state after token i of a step.
    blocks: list[int]
    prefilled: int
    prefill_end: int  # All but the last token, which is left for the first decode step.
    branch: int  # Where its prompt parts from cached ones: worth a snapshot.
    target: int = NULL  # The slot for its snapshot at the next block boundary.
    published: int = 0  # Tokens whose blocks have been offered to the cache.
    last_snapshot: bytes | None = None
    has_drafts: bool = False
    failed_submits: int = 0  # In a row.
    released: bool = False


@dataclass(frozen=True)
class Admission:
    seat: int
    owner: int
    slots: list[int]
    tokens: list[int]
    prompt_length: int
    draws: int
    sampling: Sampling
    snapshot: int  # The state to start from; NULL starts from nothing.


@dataclass(frozen=True)
class Chunk:
    seat: int
    owner: int
    slot: int
    start: int
    tokens: list[int]  # One more than is computed, as the draft head reads a token ahead.
    snapshot: int  # Where to copy the state afterwards, or NULL.


@dataclass
class Step:
    grants: dict[int, int] = field(default_factory=dict)  # State slot -> owner.
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)  # Seat, column, block.
    admissions: list[Admission] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # Those of one request are adjacent.
    rows: list[Lease] = field(default_factory=list)
