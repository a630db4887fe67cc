"""Says what a soak's traffic did not reach, so that `clean` is not taken for more than it is."""

from collections.abc import Iterator

from repro.analysis.exposure import Exposure
from repro.analysis.wording import joined
from repro.core.record import RunInfo
from repro.workloads.catalogue import MIX

NEARLY = 0.9  # A context of this share of the limit counts as having reached it.


def not_reached(info: RunInfo, exposure: Exposure) -> Iterator[str]:
    profile = info.profile
    if profile is None or not exposure.completed or info.options.replay or info.options.ticket:
        return
    longest, limit = exposure.longest_context, profile.context_limit
    if not limit or longest < NEARLY * limit:
        of = f"the limit is {limit:,}" if limit else "the limit is not known"
        yield f"contexts beyond {longest:,} tokens ({of})"
    peak, batch = exposure.peak_concurrency, profile.batch_limit
    if not batch or peak <= batch:
        yield f"more than {peak:,} at once" + (f" (the batch limit is {batch:,})" if batch else "")
    if exposure.preemptions == 0:
        yield "a cache so full that a request is preempted"
    if exposure.cached_tokens == 0:
        yield "a hit in the prefix cache"
    if not exposure.cancels:
        yield "a client that disconnects"
    served = {row.name for row in exposure.workloads if row.completed or row.cancelled}
    if unsent := [f"`{name}`" for name in sorted({each.name for each in MIX} - served)]:
        yield f"the workload{'s' * (len(unsent) > 1)} {joined(unsent)}"
