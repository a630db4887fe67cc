"""The reasons for which a run without a fault is inconclusive, and not clean."""

from collections.abc import Iterator

from repro.analysis.checks.base import Result, Verdict
from repro.analysis.checks.hang import ends_in_silence
from repro.analysis.checks.registry import RESULT_NAMES
from repro.analysis.durations import format_duration
from repro.analysis.exposure import ExposureCounter
from repro.analysis.thresholds import MIN_REQUESTS, MIN_TOKENS
from repro.analysis.wording import counted
from repro.core.events import (
    Abandoned,
    Closing,
    Event,
    Interrupted,
    Ready,
    Replayed,
    Stopping,
    Unusable,
)
from repro.core.record import RunInfo

FirstEvents = dict[type[Event], Event]  # The first event of each type.


def first_doubt(
    info: RunInfo,
    tally: ExposureCounter,
    checks: list[Result],
    first: FirstEvents,
    cut_off: bool,
) -> str | None:
    return next(_doubts(info, tally, checks, first, cut_off), None)


def _doubts(
    info: RunInfo,
    tally: ExposureCounter,
    checks: list[Result],
    first: FirstEvents,
    cut_off: bool,
) -> Iterator[str]:
    if Unusable in first:
        yield first[Unusable].text.partition("\n")[0]
    if Abandoned in first:
        yield first[Abandoned].text
    if Ready not in first:
        yield "the run ended before the server was ready"
    yield from _interruption(info, tally, first)
    if info.command == "watch":
        if info.options.url and not tally.endpoint_answered:
            yield "the server never answered"
        if not any(check.verdict is Verdict.PASS for check in checks):
            yield "no monitor could run"
        return
    if cut_off:
        yield "the record ends abruptly, as it would if the machine had gone down"
    if ends_in_silence(tally.silence_at_end, info):
        yield f"the run was cut off after {tally.silence_at_end:.0f} s without a token"
    yield from _too_little_traffic(info, tally, first)
    required = set(info.options.require)
    made = {name for check in checks for name in (check.name, check.name.partition("/")[0])}
    for name in required.intersection(RESULT_NAMES) - made:
        yield f"{name} is required, and there was nothing for it to check"
    for check in (check for check in checks if check.verdict is Verdict.UNKNOWN):
        kind, _, part = check.name.partition("/")
        if kind == "slo":
            yield f"the objective `{part}` could not be judged, as {check.reason}"
        elif required & {check.name, kind}:
            yield f"{check.name} is required and was not checked, as {check.reason}"


def _interruption(info: RunInfo, tally: ExposureCounter, first: FirstEvents) -> Iterator[str]:
    """A signal is the usual end of a watch that has no duration, and of nothing else."""
    signal, duration = first.get(Interrupted), info.options.duration
    if not isinstance(signal, Interrupted) or (info.command == "watch" and not duration):
        return
    end = first.get(Stopping if info.command == "watch" else Closing)
    if end and end.t < signal.t:
        return
    exposure, planned = tally.exposure(clean=False), "before its traffic had all been sent"
    if duration:
        planned = f"of the {format_duration(duration)} that it was to take"
    elif tokens := info.options.tokens:
        planned = f"and {exposure.generated_tokens:,} of the {tokens:,} tokens that it was to take"
    yield (
        f"{signal.signal} ended the run after {format_duration(signal.t - first[Ready].t)} "
        f"{planned}. No fault had shown by then"
    )


def _too_little_traffic(info: RunInfo, tally: ExposureCounter, first: FirstEvents) -> Iterator[str]:
    exposure = tally.exposure(clean=False)
    if min(tally.refused_at_end, exposure.completed) >= MIN_REQUESTS:
        yield f"the server stopped serving, and refused the rest with {tally.last_refusal}"
    if info.options.replay:
        if exposure.refused > exposure.completed:
            yield f"the server refused most requests, the last with {tally.last_refusal}"
        yield from _incomplete_replay(first)
        return  # A replay may be short, since that traffic was enough to cause the fault.
    yield from _untested_workloads(info, tally)
    one_question = info.options.ticket or info.options.workload == ("features",)
    if one_question and any(traffic.served for traffic in tally.workloads.values()):
        return  # Few requests can answer it.
    if exposure.completed < MIN_REQUESTS or exposure.generated_tokens < MIN_TOKENS:
        yield (
            f"{counted(exposure.completed, 'completed request')} with "
            f"{counted(exposure.generated_tokens, 'generated token')} are too few to judge by "
            f"({MIN_REQUESTS} and {MIN_TOKENS} are the least)"
        )
    if not any(traffic.served for traffic in tally.workloads.values()):
        yield "the budget was spent on the preflight and the canaries, before any workload ran"


def _incomplete_replay(first: FirstEvents) -> Iterator[str]:
    replayed = first.get(Replayed)
    if not (isinstance(replayed, Replayed) and replayed.whole):
        yield "the replay ended before the record did"
    elif replayed.left_out > replayed.sent:
        yield "most of the recorded requests use features that this server lacks"


def _untested_workloads(info: RunInfo, tally: ExposureCounter) -> Iterator[str]:
    """Our own probes succeed on nearly any server, so they say nothing of the user's traffic."""
    for name, source in info.users_workloads.items():
        traffic = tally.workloads.get(name)
        if traffic is None:
            yield f"the budget was spent before any request of {source} was sent"
        elif traffic.refused > traffic.served or not traffic.served:
            yield (
                f"the server served {traffic.served:,} of the {traffic.outcomes.total():,} "
                f"requests of {source}, and refused the last with {traffic.last_refusal}"
            )
    every = tally.workloads.values()
    if sum(traffic.refused for traffic in every) > sum(traffic.served for traffic in every):
        yield f"the server refused most requests, the last with {tally.last_refusal}"
