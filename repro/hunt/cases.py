"""A case is a short recipe for traffic. It names no server, so it outlives a version or a model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from repro.core.request import Request

MOST_STEPS, MOST_FEATURES, MOST_COPIES = 12, 3, 512
LONGEST_PROMPT, LONGEST_REPLY, LONGEST_PAUSE_MS = 1 << 20, 1024, 2000
OWN_TOPIC = -1  # Each copy of such a step has a text of its own.

# A step waits for all before it, follows the step before it in one client, or starts a new client.
Start = Literal["alone", "next", "beside"]
Boundary = Literal["", "block", "chunk", "context"]


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request."""

    start: Start = "alone"
    pause_ms: Annotated[int, Meta(ge=0, le=LONGEST_PAUSE_MS)] = 0
    copies: Annotated[int, Meta(ge=1, le=MOST_COPIES)] = 1  # This many clients send it at once.

    topic: int = 0  # The prompts of one topic begin with the same text.
    tokens: Annotated[int, Meta(ge=1, le=LONGEST_PROMPT)] = 24  # The prompt's rough length.
    fork: Annotated[int, Meta(ge=0, le=LONGEST_PROMPT)] = (
        0  # So many tokens at its end are its own.
    )
    boundary: Boundary = ""  # The prompt is padded to end `offset` tokens past such a boundary.
    offset: Annotated[int, Meta(ge=-64, le=64)] = 0
    raw: bool = False
    recall: bool = False  # It asks for its code word.
    # If not 0, it goes on from the reply before it. A raw prompt takes this many of those tokens.
    continues: Annotated[int, Meta(ge=0, le=LONGEST_REPLY)] = 0
    given: Request | None = None  # A request of the user's, which takes the place of all the above.

    reply: Annotated[int, Meta(ge=1, le=LONGEST_REPLY)] = 12
    forced: bool = False  # The reply must run to that length.
    sampled: bool = False
    stream: bool = True
    logprobs: bool = True
    cold: bool = False
    features: tuple[tuple[str, int], ...] = ()  # Each is a name, and the number of a way.
    variation: tuple[str, int] | None = None  # A name in `variations.py`, and a seed.
    leave_chunks: Annotated[int, Meta(ge=0)] = 0
    leave_ms: Annotated[int, Meta(ge=0)] = 0


Case = Annotated[tuple[Step, ...], Meta(min_length=1, max_length=MOST_STEPS)]


def waves_of(case: Case) -> list[list[list[Step]]]:
    """Groups the steps into waves, and those of each wave into clients."""
    waves: list[list[list[Step]]] = []
    for step in case:
        if step.start == "alone" or not waves:
            waves.append([[step]])
        elif step.start == "beside":
            waves[-1].append([step])
        else:
            waves[-1][-1].append(step)
    return waves
