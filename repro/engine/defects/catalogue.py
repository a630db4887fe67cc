"""Lists every defect and harmless control. It does not import torch, so the CLI can import it."""

from dataclasses import dataclass
from itertools import combinations

from repro.engine.config import GPU_REPLAY_WINDOW, INJECTION_POINTS


@dataclass(frozen=True)
class Defect:
    mechanism: str
    needs: str
    shows_as: tuple[str, ...]
    fix: str
    adds_its_path: bool = False  # The healthy engine lacks the code path in which it was reported.
    # If we built the mechanism backwards from a reported symptom, this says what we made up.
    invented: str = ""
    stall_ms: float = 0  # This stall widens its race, unless `--stall-ms` is given.
    replay_window: int | None = None  # It gets this window, unless `--replay-window` is given.
    flags: tuple[str, ...] = ()  # It needs these flags, because the defaults do not trigger it.


DEFECTS = {
    "late-accept-wait": Defect(
        "Input preparation rewrites a buffer before waiting for the step whose state copy "
        "still reads it.",
        "async scheduling, speculative decoding and the prefix cache",
        ("crash",),
        stall_ms=40,
        fix="Wait for the buffer's event, then write.",
    ),
    "accept-copy-race": Defect(
        "Accepted counts are copied late into the buffer that the host has just compacted, so a "
        "request goes on with another's count.",
        "async scheduling, speculative decoding, and requests that come and go",
        ("divergence", "wrong_answer"),
        stall_ms=40,
        fix="Keep the counts on the device, by request index and not by batch row.",
        adds_its_path=True,
    ),
    "unbounded-accept-index": Defect(
        "The state slot is looked up at accepted - 1 with no bound, so a count of 0 reads "
        "before the row.",
        "speculative decoding, and a padded batch, such as three concurrent requests make",
        ("crash",),
        fix="Mask the lookup to counts from 1 to the row's width.",
    ),
    "unbounded-state-copy": Defect(
        "A cache hit copies its state from the column that the previous request's accepted count "
        "names, with no bound.",
        "speculative decoding, the prefix cache, and a return to a cached prompt",
        ("crash",),
        fix="Reset the count at admission, and bound the column.",
    ),
    "null-block-copy": Defect(
        "Block 0 is taken for a valid snapshot, so a hit with none starts from an empty state.",
        "the prefix cache",
        ("divergence", "wrong_answer"),
        fix="End a hit at the last real snapshot.",
    ),
    "wrong-stride-bound": Defect(
        "The lookup's bound is the element stride and not the row's width, so every count above "
        "1 fails closed.",
        "speculative decoding",
        ("degenerate", "divergence"),
        fix="Bound by the row's width, and test the valid counts too.",
    ),
    "stale-zero-accept-row": Defect(
        "The row of a discarded step advances its state slot once more, after the slot has a "
        "new owner.",
        "async scheduling and cancels",
        ("divergence", "wrong_answer"),
        fix="Make a discarded row padding, and fail closed on a count of 0.",
        adds_its_path=True,
    ),
    "track-boundary-label": Defect(
        "A snapshot taken during decode is labelled with the host's token count, which lags the "
        "state by a step.",
        "async scheduling, the prefix cache, and a hit on generated text",
        ("divergence",),
        fix="Let the device decide, from its own position, in the step that crosses.",
        adds_its_path=True,
    ),
    "stale-prefix-cells": Defect(
        "A short cached prefix is extended as if its cells lay just before the new ones.",
        "the prefix cache, and another request in between",
        ("divergence", "wrong_answer"),
        invented="We made up the addressing of cells by counting back, and apply it only when "
        "the cached prefix is no longer than the new text, because the report saw that "
        "case.",
        fix="Always go through the block table.",
    ),
    "own-slot-reuse": Defect(
        "A prompt that is wholly cached is evaluated again on its old slot, without rolling the "
        "recurrent state back.",
        "the prefix cache, and a repeated prompt",
        ("empty", "degenerate", "divergence"),
        invented="We added the reuse of a request's old slot, with no rollback, as a guess at "
        "what causes the reported symptom.",
        fix="Recurrent state cannot be rolled back, so start from a snapshot before the last "
        "token.",
    ),
    "replay-window-flush": Defect(
        "The replay window is flushed one token late, so that token's update is lost.",
        "the replay window, which it switches on",
        ("divergence",),
        replay_window=GPU_REPLAY_WINDOW,
        invented="We chose the off-by-one in the flush rule, as a guess at what causes the "
        "reported symptom.",
        fix="Flush when `pending + new > size`.",
    ),
    "draft-position-overflow": Defect(
        "The drafter keeps positions in 16 bits, and the overflow poisons a scale that all "
        "requests share.",
        "speculative decoding, and a context past 32,768 tokens",
        ("acceptance_collapse",),
        invented="We made up both the 16-bit positions and the shared scale that the overflow "
        "turns into NaN, so that acceptance collapses for everyone.",
        fix="Wide positions, and no state shared between requests.",
    ),
    "scheduler-livelock": Defect(
        "A waiting request holds blocks that the running ones need, and neither yields.",
        "cache pressure",
        ("hang",),
        # Two cores cannot fill the default cache of 262,144 tokens in two minutes.
        flags=("--max-model-len=8192", "--num-gpu-blocks-override=600"),
        invented="We added the reservation of blocks for a waiting request, as a guess at what "
        "causes the reported hang.",
        fix="A waiting request holds nothing, and the youngest running one is preempted.",
    ),
    "empty-past-batch-limit": Defect(
        "Rows past a buffer sized for a smaller batch take its padding for their token.",
        "more than 40 requests decoding at once",
        ("empty",),
        invented="We made up the buffer of 40 rows and filled its padding with the end token, so "
        "that the replies come out empty.",
        fix="Size the buffer from `--max-num-seqs`.",
    ),
    "uncontained-readback": Defect(
        "One row's failed sampler read or readback fails the whole batch, with no retry.",
        "--inject sampler-read or readback",
        ("error", "crash"),
        flags=("--inject=readback:0.01",),
        fix="Retry, and then give up only the rows that still fail.",
    ),
    "lost-pending-token": Defect(
        "After a failed look-ahead submit, the token already drawn is drawn again.",
        "async scheduling, --inject submit, and seeded sampling",
        ("divergence",),
        flags=("--inject=submit:0.01",),
        fix="Postpone the failed step alone, and keep the results of the one in flight.",
        adds_its_path=True,
    ),
    "sampler-not-restored": Defect(
        "A failed draw leaves the random counter and the penalty counts advanced.",
        "--inject draw, and seeded sampling",
        ("divergence",),
        flags=("--inject=draw:0.01",),
        fix="Take the draw back before the retry.",
    ),
    "state-not-cleared": Defect(
        "A new request inherits the recurrent state and the block list of the one before it.",
        "one request after another",
        ("leak", "wrong_answer"),
        invented="We added a doubled block table through which attention reads the previous "
        "request's KV cache, because the uncleared state alone gives a divergence and "
        "no leak.",
        fix="Reset both at admission.",
    ),
    "blocks-lost-on-cancel": Defect(
        "A cancelled request's blocks are never freed.",
        "cancels",
        ("resource_leak", "hang"),
        fix="One release path for every way in which a request ends.",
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
