"""Every defect's name and what it does. Importing this is cheap: no torch."""

from dataclasses import dataclass
from itertools import combinations

from repro.engine.config import INJECTION_POINTS


@dataclass(frozen=True)
class Defect:
    mechanism: str
    needs: str
    shows_as: tuple[str, ...]
    conjectured: bool = False  # The public report gave only a symptom, so the mechanism is ours.
    stall_ms: float = 0  # The delay that widens its race, unless `--stall-ms` gives another.
    flags: tuple[str, ...] = ()  # Those that meet its needs, where the defaults do not.


DEFECTS = {
    "late-accept-wait": Defect(
        "Input preparation rewrites a buffer before waiting for the step whose state copy "
        "still reads it.",
        "async scheduling, drafts and the prefix cache",
        ("crash",),
        stall_ms=40,
    ),
    "accept-copy-race": Defect(
        "Accepted counts are copied late into the buffer that the host has just compacted, so a "
        "request goes on with another's count.",
        "async scheduling, drafts, and requests that come and go",
        ("divergence", "wrong_answer"),
        stall_ms=40,
    ),
    "unbounded-accept-index": Defect(
        "The state slot is looked up at accepted - 1 with no bound, so a count of 0 reads "
        "before the row.",
        "drafts, and a padded batch, as of three requests at once",
        ("crash",),
    ),
    "unbounded-state-copy": Defect(
        "A cache hit copies its state from the column of the seat's last accepted count, with "
        "no bound.",
        "drafts, the prefix cache, and a return to a cached prompt",
        ("crash",),
    ),
    "null-block-copy": Defect(
        "Block 0 is taken for a valid snapshot, so a hit with none starts from an empty state.",
        "the prefix cache",
        ("divergence", "wrong_answer"),
    ),
    "wrong-stride-bound": Defect(
        "The lookup's bound is the element stride and not the row's width, so every count above "
        "1 fails closed.",
        "drafts",
        ("degenerate", "divergence"),
    ),
    "stale-zero-accept-row": Defect(
        "The row of a discarded step advances its state slot once more, after the slot has a "
        "new owner.",
        "async scheduling and cancels",
        ("divergence", "wrong_answer"),
    ),
    "track-boundary-label": Defect(
        "A snapshot taken during decode is labelled with the host's token count, which lags the "
        "state by a step.",
        "async scheduling, the prefix cache, and a hit on generated text",
        ("divergence",),
    ),
    "stale-prefix-cells": Defect(
        "A short cached prefix is extended as if its cells lay just before the new ones.",
        "the prefix cache, and another request in between",
        ("divergence", "wrong_answer"),
        conjectured=True,
    ),
    "own-slot-reuse": Defect(
        "A prompt that is wholly cached is evaluated again on its old slot, without rolling the "
        "recurrent state back.",
        "the prefix cache, and a repeated prompt",
        ("empty", "degenerate", "divergence"),
        conjectured=True,
    ),
    "replay-window-flush": Defect(
        "The replay window is flushed one token late, so that token's update is lost.",
        "--replay-window",
        ("divergence",),
        flags=("--replay-window=16",),
        conjectured=True,
    ),
    "draft-position-overflow": Defect(
        "The drafter keeps positions in 16 bits, and the overflow poisons a scale that all "
        "requests share.",
        "drafts, and a context past 32,768 tokens",
        ("acceptance_collapse",),
        conjectured=True,
    ),
    "scheduler-livelock": Defect(
        "A waiting request holds blocks that the running ones need, and neither yields.",
        "cache pressure",
        ("hang",),
        # Two cores cannot fill the default cache of 262,144 tokens in two minutes.
        flags=("--max-model-len=8192", "--num-gpu-blocks-override=600"),
        conjectured=True,
    ),
    "empty-past-batch-limit": Defect(
        "Rows past a buffer sized for a smaller batch take its padding for their token.",
        "more than 40 requests decoding at once",
        ("empty",),
        conjectured=True,
    ),
    "uncontained-readback": Defect(
        "One row's failed sampler read or readback fails the whole batch, with no retry.",
        "--inject sampler-read or readback",
        ("error", "crash"),
        flags=("--inject=readback:0.01",),
    ),
    "lost-pending-token": Defect(
        "After a failed look-ahead submit, the token already drawn is drawn again.",
        "async scheduling, --inject submit, and seeded sampling",
        ("divergence",),
        flags=("--inject=submit:0.01",),
    ),
    "sampler-not-restored": Defect(
        "A failed draw leaves the random counter and the penalty counts advanced.",
        "--inject draw, and seeded sampling",
        ("divergence",),
        flags=("--inject=draw:0.01",),
    ),
    "state-not-cleared": Defect(
        "A recycled slot keeps its last owner's recurrent state, and a recycled seat its blocks.",
        "one request after another",
        ("leak", "wrong_answer"),
    ),
    "blocks-lost-on-cancel": Defect(
        "A cancelled request's blocks are never freed.",
        "cancels",
        ("resource_leak", "hang"),
    ),
}

_SWITCHES = {
    "async": "--no-async-scheduling",
    "drafts": "--speculative-tokens=0",
    "cache": "--no-enable-prefix-caching",
}
CONTROLS: dict[str, tuple[str, ...]] = {
    "sound": (),
    **{
        f"no-{'-'.join(off)}": tuple(_SWITCHES[name] for name in off)
        for count in (1, 2, 3)
        for off in combinations(_SWITCHES, count)
    },
    "numeric-noise": ("--numeric-noise",),
    "cache-drift": ("--cache-drift",),
    **{f"inject-{point}": (f"--inject={point}:0.01",) for point in INJECTION_POINTS},
    "prefill-chunk": ("--prefill-chunk=2048",),
}
"""The flags of each harmless control, on which a soak must find nothing."""
