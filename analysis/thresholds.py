"""The thresholds that decide a verdict, by kind of fault, each with its source.

A source is a measurement or another project's setting. "Judgement" marks a value that we chose. The
tests hold those values from both sides, with a simulated fault and a harmless lookalike.
docs/results.md gives the error rates. Bounds on memory and on the time spent on controls stay
in the modules that they bound.
"""

from enum import Enum, auto
from typing import NamedTuple

# --- Any verdict

MIN_REQUESTS, MIN_TOKENS = 10, 500  # Judgement. A run with less traffic is inconclusive.
JOIN_SECONDS = 30  # Judgement. Findings that are this close in time are one fault.
NOTICE_SECONDS = 0.5  # Judgement. Streams break this long before their server is seen to be dead.
STUCK_SECONDS = 600  # Judgement. A server that serves nothing may take this long to die of it.

# --- crash

# Judgement. A process is a worker if it has a port or this share of the server's memory.
WORKER_MEMORY_SHARE = 0.05
RESIDENT_SECONDS = 0.5  # Judgement. A worker lives this long past a moment with no request open.
HELPER_SECONDS = 10  # Judgement. A process that started after the boot and lived less is a helper.
UNLOADING_SECONDS = 5  # Judgement. A server that is idle this long may unload its model on purpose.
RETIRING_SECONDS = 35  # Gunicorn gives a worker 30 s to end after it announces its retirement.

# --- hang

# Judgement. This much silence is allowed on top of the expected prefill, and twice as much if the
# server is busy or may be compiling.
HANG_SECONDS = 30.0
ANNOUNCED_SECONDS = 5  # Judgement. A compile logged this long before a silence may be its cause.
COMPILE_SECONDS = 300.0  # vLLM and SGLang allow one step this long, as it may compile a kernel.
FIRST_REPLY_SECONDS = 300.0  # Ollama loads a model at the first request, and allows that 5 minutes.
UNLOADED_SECONDS = 240  # Ollama unloads an idle model after 5 minutes. This leaves a margin.
WATCH_SECONDS = 300.0  # Judgement. `watch` cannot see the prompts, so it allows for a long prefill.
STOPPED_SECONDS = 10.0  # Judgement. This replaces the deadline while a process is stopped.
BEHIND_OTHERS = 10  # Judgement. We wait this many deadlines while other clients get tokens.
SLOWEST_PREFILL, SLOWEST_DECODE = 20.0, 5.0  # Judgement. These tokens a second hold until measured.
ATTENTION_TOKENS = 16384  # Judgement. At this prompt length, a token is taken to cost double.
ALLOCATING_MIB = 4  # Judgement. A compiler's memory moves by more, and a livelock's does not.

# --- error

# Judgement. Our token counts are estimates, so a refusal is a fault without a retry only if the
# server has accepted a request that is this many times as large.
SIZE_MARGIN = 2
SERVED_BEFORE = 10  # Judgement. Until it has served this many requests, a server may be loading.
IDLE_SECONDS = 60  # Judgement. After this long without a request, it may be loading again.
HELD_SECONDS = 2  # Judgement. A request that stays open this long was admitted.
# Judgement. It is an outage if every request is turned away for this long. A full queue gets
# longer, since replies that we cancelled may hold their slots for a while.
UNAVAILABLE_SECONDS, FULL_SECONDS = 5, 120

# --- protocol

OVERRUN = 8  # Judgement. An unfinished character explains this many tokens past the limit.
SMALLEST_CONTEXT = 256  # Judgement. No server's context cuts a reply before this many tokens.
USUAL_ENDINGS = 3  # Judgement. An end marker is expected once this many replies have had it.
STREAM_TRIES = 3  # Judgement. Streamed and whole replies must differ in the same way this often.

CANNED_PROMPTS = 3  # Judgement. A server that gives so many prompts one reply may have no model.
KEPT_BEFORE = 5  # Judgement. A feature has worked if this many replies have kept to its rule.

# --- leak

LEAK_CHANCE = 1e-4  # Judgement. A model that invents code words must hit real ones less often.

# --- empty, degenerate and wrong_answer

LEAST_TOKENS = 4  # Judgement. A smaller `max_tokens` is reason enough for an empty reply.
WEAK_MODEL = 4  # Judgement. A model is weak if this many recent bad replies were its own doing.
CANARY_TRIES = 3  # Judgement. A canary that goes bad is sent this often.
# Judgement. A bad token is a near tie if a control puts it within this many nats of its own best.
GREEDY_TIE, SAMPLED_TIE = 2.0, 7.0
# Judgement. Beyond this many nats, neither rounding nor sampling can explain the token.
GREEDY_FAR_OFF, SAMPLED_FAR_OFF = 6.0, 12.0
TIE_SHIFT = 0.5  # Healthy llama.cpp with 8-bit weights shifts logprobs by up to this many nats.
# Judgement. Text is degenerate if it repeats a short unit this often, at its end or from its start,
# or a longer unit, or if it mixes this many writing systems.
RUN_REPEATS, WHOLE_REPEATS, LOOP_REPEATS = 16, 6, 4
MIXED_SCRIPTS = 4
# This many texts must all turn empty at one length. If each reply were a toss-up, the last four
# would agree with the first once in 256 times.
EDGE_TEXTS = 5

# --- divergence
# A shift is the root mean square change of the top logprobs at one position. A comparison has a
# peak shift and a mean shift. A path is one way to compute a reply, such as in a batch.


class Shifts(NamedTuple):
    peak: float
    mean: float


class Precision(Enum):
    """What a server has shown of its arithmetic, on other paths than the one being judged."""

    UNMEASURED = auto()  # No other path was compared, or no prompt this long was repeated.
    LOW = auto()  # It rounds visibly, or is known to compute in 16 bits or fewer.
    HIGH = auto()  # Other paths agree as float32 does.
    EXACT = auto()  # So does every path that this one is made of.


# A shift is a suspect if it exceeds the measured noise by these factors. Healthy llama.cpp with
# 8-bit weights has peaks of up to three times its usual one.
TIMES_NOISE = Shifts(peak=5, mean=3)

# One path may round more coarsely than those that were measured, so it is also allowed this much.
# The unit is the model's scale, described below.
OWN_ROUNDING = {
    # A model with 4-bit weights and a quantised cache, of which nothing else is known.
    Precision.UNMEASURED: Shifts(peak=2.5, mean=0.8),
    # Healthy llama.cpp with 8-bit weights reaches peaks of 0.5 and means of 0.15.
    Precision.LOW: Shifts(peak=0.5, mean=0.35),
    # One step in bfloat16 moves a logit of 16 by up to 0.06, which gives peaks of 0.15 and means
    # of 0.08. The engine's `--numeric-noise` models that.
    Precision.HIGH: Shifts(peak=0.25, mean=0.12),
    # Logprobs that are rounded to two decimals differ by up to 0.01.
    Precision.EXACT: Shifts(peak=0.02, mean=0.01),
}
# Hits on prompt text round as hits on generated text do, so the second need little on top.
GENERATED_HIT_MEAN = 0.08
# The most that a path's own usual peak may count as noise, where the others are quieter.
OWN_NOISE = 0.3
# A path whose usual peak is above this is broken, and is no measure of noise. The worst that is
# reported of a healthy GPU server is a single peak of 1.25.
MOST_ROUNDING = 1.5

# Rounding errors grow with a model's logits. The scale is the standard deviation of its second to
# tenth logprobs, as a share of this value and at most 1. SmolLM2 has 0.72 and the bundled model
# 0.88, whereas a model with random weights has 0.3.
TRAINED_SPREAD = 0.7
LEAST_SCALE = 0.1

FLOAT32_NOISE = 0.002  # In nats. Float32 gives 1e-5, and TensorFloat-32 products about 1e-3.
QUIET_NOISE = 0.02  # In nats. Below this, noise has no tail that could be taken for a fault.
# Logits in 16 bits that lie above 1 (bfloat16) or 8 (float16) are multiples of this.
HALF_PRECISION_STEP = 1 / 128

LEAST_COMPARISONS = 3  # To know a path's noise, and for its check to pass.
DRIFTING_PROMPTS = 6  # Of which most must exceed the mean's limit. Half as many do at twice it.
LEAST_COVERAGE = 0.5  # The share of tokens that must come with logprobs, for a check to pass.

# Judgement. Without logprobs, this share of so many replies must differ in their first characters.
EARLY_SHARE, EARLY_PROMPTS, EARLY_CHARS = 0.9, 10, 8

SPLIT_CHANCE = 0.01  # Judgement. Seeded replies that rounding would split more often do not count.
SEED_SPLITS = 2  # Judgement. It takes more unexplained splits than this.
# A server that ignores seeds repeats an unlikely draw at most once for every two splits. It is
# taken to honour them after this many such draws, and that many more for each split.
UNLIKELY_DRAWS, DRAWS_A_SPLIT = 8, 1.5

# Judgement. A greedy reply must not pass over a token that leads by this many nats, in so many
# replies, on a server that has taken the likeliest token at so many positions in isolation.
GREEDY_LEAD, GREEDY_CASES, GREEDY_POSITIONS = 0.1, 2, 100
# Judgement. Text alone shows a neighbour's effect only on a server that changes at most this share
# of at least so many replies in a batch. It must then show for so many prompts, of so many.
STEADY_SHARE, STEADY_REPLIES, NEIGHBOUR_CASES, NEIGHBOUR_PROMPTS = 0.05, 10, 3, 4

# The shifts against a reference that are allowed if either side rounds. vLLM in bfloat16 has peaks
# of 0.49 against float32 transformers. Exact and quantised servers get their `OWN_ROUNDING`.
AGAINST_A_REFERENCE = Shifts(peak=1.5, mean=0.35)
REFERENCE_OUTLIERS = 3  # Judgement. So many prompts must have a peak beyond the limit.

# --- acceptance_collapse

USEFUL_ACCEPTANCE = 0.2  # Judgement. A lower acceptance rate has no room to collapse.
# Judgement. The canary must stay below this share of its rate at boot in so many tries.
COLLAPSED_SHARE, COLLAPSE_TRIES = 0.4, 3
# Judgement. Or this many windows of draft tokens in a row must be low, for at least this long.
LOW_WINDOWS, WINDOW_DRAFTS, LOW_SECONDS = 4, 300, 8
# Judgement. A window is low below this share of the usual rate. The second share applies where the
# counters are too slow to show the canary's own rate.
WINDOW_SHARE, SHARE_WITHOUT_CANARY = 0.1, 0.25

# --- cache_miss

USUAL_HITS = 2  # Judgement. A hit is expected once this many repeated prompts have had one.
# Each replica behind a balancer misses once, and a balancer does not say how many it has. So a
# prompt must miss as often as it can be sent in these seconds, from 8 + 1 to 64 + 1 times.
MISS_SECONDS, LEAST_MISSES, MOST_MISSES = 6, 9, 65

# --- resource_leak

RISES = 3  # Judgement. An idle gauge must rise this many times without a fall.
WARM_UP = 1 / 3  # Judgement. Memory may grow freely in this first share of a run.
LEAST_GROWTH_MIB = 32  # Judgement. Less growth after the warm-up is not looked into.
LEAST_GROWTH_SHARE = 0.05  # Judgement. Host memory must also grow by this share of what was in use.
# Judgement. Under test traffic, memory must grow at this share of the run's own pace.
KEEPS_PACE = 0.25
LEAK_SECONDS = 300  # Judgement. A fast leak shows at once, but a pass takes a run this long.

# --- slowdown

# Judgement. A request is slow if it takes this many times as long, and these seconds more.
SLOW_FACTOR, SLOW_SECONDS = 3, 0.15
# Judgement. Less will do if so many timings rose by this step through each third of the boot.
CREEP_FACTOR, CREEP_STEP, CREEP_READINGS = 1.7, 1.1, 6
# Judgement. Less will also do if it lasts, and no other client can be the cause.
LASTING_FACTOR, LASTING_READINGS, LASTING_SECONDS = 2, 4, 20
LEAST_EXCESS_SECONDS = 0.05  # Judgement. Those two lesser factors must also add this much time.
# Judgement. A batch must be this much slower than one with a request more, in so many tries.
LEVEL_FACTOR, LEVEL_TRIES = 2.5, 3
# Judgement. A request is starved if it takes this many times as long beside a feature as beside a
# plain request of the same size, and these seconds more, in each of so many tries.
STARVED_FACTOR, STARVED_SECONDS, STARVED_TRIES = 8, 2, 3
LEAST_TIMINGS, LEAST_SPAN = 5, 10  # Judgement. A pass takes so many timings over so many seconds.
