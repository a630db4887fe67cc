"""`soak --baseline`: compares one run with earlier ones, and says what changed since.

The run's folder keeps a copy of the earlier trials, so that it can be judged again without them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from repro.analysis.figures import ALONE, SPEEDS
from repro.analysis.privacy import REDACTED
from repro.analysis.results import RULES, BaselineResult, MetricComparison
from repro.analysis.summary import Summary
from repro.analysis.wording import counted, joined, label, setting
from repro.core.record import BASELINE, FORMAT, Record, RecordError, read_versioned, write_json
from repro.experiments.verdicts import comparison, metrics, parity
from repro.experiments.verdicts.metrics import TRAFFIC_OPTIONS
from repro.experiments.verdicts.readback import DERIVED
from repro.experiments.verdicts.trials import Arm, Loader, Trial, load, trial_of

# The threshold is a judgement. The test is two-sided and only a change for the worse counts, so a
# nightly job raises about two false alarms a year.
ALPHA = 0.01
EARLIER, LATEST = "the baseline", "this run"


class Kept(Struct, kw_only=True):
    format: int = FORMAT
    runs: list[Trial]


def collect(folders: list[Path], load: Loader = load) -> list[Trial]:
    distinct = {folder.resolve(): folder for folder in folders}.values()
    trials = [trial_of(*load(folder)) for folder in distinct]
    if trials and not any(trial.counts and trial.figures for trial in trials):
        raise RecordError(
            f"No --baseline run can be compared with. The last: {trials[-1].sentence}"
        )
    return [trial for trial in trials if trial.counts]


def keep(trials: list[Trial], folder: Path) -> None:
    write_json(folder / BASELINE, Kept(runs=trials))


def hold_against(record: Record, summary: Summary) -> None:
    """Adds the comparison to `summary`. A clean run that is worse than its baseline is a fault."""
    try:
        kept = read_versioned(record.folder / BASELINE, Kept)
    except OSError as error:
        raise RecordError(f"Cannot read {record.folder / BASELINE}: {error.strerror}.") from error
    earlier, latest = [trial for trial in kept.runs if trial.counts], trial_of(record, summary)
    if not latest.counts or not earlier:
        return
    figures = _compare(earlier, latest)
    replies = parity.compare(_arms(earlier, latest), ALPHA, ALPHA)
    excused, doubted = _set_aside_contention(figures, earlier, latest)
    changed = comparison.by_strength([metric for metric in figures if metric.differs])
    worse = [comparison.describe_change(metric) for metric in changed if metric.worse]
    if replies.differs and replies.wrong_arm != EARLIER:
        worse.append(comparison.describe_parity(replies))
    tested = sum(metric.p_value is not None for metric in figures)
    told = worse[:1] if summary.verdict == "clean" else []  # The verdict's sentence says it.
    details = [
        f"Compared with {counted(len(earlier), 'earlier run')} on {counted(tested, 'metric')}"
        f"{'' if worse or excused or doubted else ', and none is surely worse'}.",
        *(
            f"{'Worse' if metric.worse else 'Better'}: {words}."
            for metric in changed
            if (words := comparison.describe_change(metric)) not in told
        ),
        *([] if excused or doubted else comparison.unproven_losses(figures)),
        *(f"Slower, but the machine was busier: {words}." for words in (*doubted, *excused)),
        *comparison.parity_details(replies),
        *_recurrences(earlier, latest),
        *explain(earlier, latest, bool(worse)),
    ]
    summary.baseline = BaselineResult(
        runs=[trial.folder for trial in earlier],
        worse=bool(worse),
        details=details,
        metrics=figures,
        parity=replies,
    )
    if worse and summary.verdict == "clean":
        summary.verdict = "fault"
        summary.sentence = f"This run is worse than its baseline: {worse[0]}."
    elif doubted and summary.verdict == "clean":
        summary.verdict = "inconclusive"
        summary.sentence = (
            "Inconclusive: this run is much slower than its baseline, but other processes kept the "
            f"server waiting for {latest.time_lost:.0%} of the time. Repeat it on a quiet machine."
        )


def _arms(earlier: list[Trial], latest: Trial) -> list[Arm]:
    return [Arm(name=EARLIER, trials=earlier), Arm(name=LATEST, trials=[latest])]


def _compare(earlier: list[Trial], latest: Trial) -> list[MetricComparison]:
    return metrics.compare(_arms(earlier, latest), ALPHA, were_quiet([*earlier, latest]))


def _set_aside_contention(
    figures: list[MetricComparison], earlier: list[Trial], latest: Trial
) -> tuple[list[str], list[str]]:
    """Clears `differs` on each speed that a busier machine explains or might explain.

    Returns descriptions of those that it explains, and of those that it only might.
    """
    excused, doubted = list[str](), list[str]()
    likely, possible = (
        _compare(earlier, sped_up(latest, slowdown(earlier, latest)))
        for slowdown in (likely_slowdown, possible_slowdown)
    )
    for metric, *corrected in zip(figures, likely, possible, strict=True):
        beyond_likely, beyond_possible = (each.differs and each.worse for each in corrected)
        if metric.name in SPEEDS and metric.differs and metric.worse and not beyond_possible:
            (doubted if beyond_likely else excused).append(comparison.describe_change(metric))
            metric.differs = False
    return excused, doubted


def _recurrences(earlier: list[Trial], latest: Trial) -> Iterator[str]:
    for fault in latest.faults:
        before = sum(trial.showing((fault.signature,)) is not None for trial in earlier)
        yield f"`{fault.signature}` showed in {before} of the earlier runs."


# The limits on contention for the CPU are judgements.
MOST_LOST, MOST_SLOWDOWN = 0.95, 1000
QUIET = 0.1  # A server that lost no more of its time than this had the machine to itself.
# If contention stretches the work by this factor, threads that wait for each other may lose far
# more time than their own wait in the run queue.
STARVED = 1.5


def were_quiet(trials: Sequence[Trial]) -> bool:
    """Whether all trials are known to have had the same machine to themselves."""
    alone = all(trial.time_lost is not None and trial.time_lost <= QUIET for trial in trials)
    return alone and len({trial.hardware.get("host") for trial in trials}) == 1


def _stretch(earlier: Sequence[Trial], latest: Trial) -> float:
    """Returns how many times longer the latest run's work took for lack of cores."""
    *before, now = (1 - min(MOST_LOST, trial.time_lost or 0) for trial in (*earlier, latest))
    return max(1, median(before) / now)


def likely_slowdown(earlier: Sequence[Trial], latest: Trial) -> float:
    """The stretch counts twice, because the harness was kept waiting too."""
    return _stretch(earlier, latest) ** 2


def possible_slowdown(earlier: Sequence[Trial], latest: Trial) -> float:
    """Returns the largest slowdown that contention could explain.

    On a starved server an isolated request suffers most, because its threads synchronise at every
    small step. So its slowdown is the bound.
    """
    likely = likely_slowdown(earlier, latest)
    if _stretch(earlier, latest) < STARVED:
        return likely
    before, now = (
        [f.value for t in trials for f in t.figures if (f.metric, f.scope) == ("throughput", ALONE)]
        for trials in (earlier, [latest])
    )
    return max(likely, median(before) / now[0]) if before and now else MOST_SLOWDOWN


def sped_up(trial: Trial, times: float) -> Trial:
    factors = {name: 1 / times if RULES[name].higher_is_worse else times for name in SPEEDS}
    figures = [replace(f, value=f.value * factors.get(f.metric, 1)) for f in trial.figures]
    return replace(trial, figures=figures)


SHOWN_CHARS = 200
BUDGET_OPTIONS = ("duration", "tokens", "stop_at")
HARDWARE = {
    "system": "the operating system",
    "cores": "the number of cores",
    "memory_gib": "the memory, in GiB",
    "gpus": "the GPUs",
    "driver": "the GPU driver",
}


def explain(earlier: Sequence[Trial], latest: Trial, worse: bool) -> list[str]:
    """Lists what differs. A change is only blamed if nothing else differs or could differ."""
    found = Counter(change for trial in earlier for change in _changes(trial, latest))
    lines = [
        f"Changed since{f' {n} of the earlier runs' if n < len(earlier) else ''}: {change}."
        for change, n in found.items()
    ]
    if not worse:
        return lines
    unknown = _unknown([*earlier, latest])
    if len(found) > 1:
        lines.append("Any of these changes may be the cause. `repro ab` tests one at a time.")
    elif unknown:
        lines.append(f"The cause is not known, as the records lack {joined(unknown)}.")
    elif not found:
        lines.append("Nothing on record differs, so the cause is not known.")
    elif sum(found.values()) == len(earlier):
        lines.append("Nothing else on record differs, so that change is the likely cause.")
    return lines


def _unknown(trials: Sequence[Trial]) -> list[str]:
    given = [
        getattr(trial.options, name) for trial in trials for name in ("launch", "flags", "env")
    ]
    gaps = {
        "the command of a server that was already running": any(
            trial.options.url and not trial.options.launch for trial in trials
        ),
        "the values that were redacted": REDACTED in str(given),
        "the hardware": not all(trial.hardware for trial in trials),
    }
    return [words for words, lacking in gaps.items() if lacking]


def _changes(was: Trial, now: Trial) -> Iterator[str]:
    for name, title in (
        ("launch", "the launch command"),
        ("flags", "the flags"),
        ("env", "the variables"),
        ("defect", "the planted defects"),
    ):
        if (old := _words(was, name)) != (new := _words(now, name)):
            yield f"{title}, {_edits(old, new)}"
    for name in (*TRAFFIC_OPTIONS, "served_model"):
        old, new = (_words(trial, name) for trial in (was, now))
        if name not in BUDGET_OPTIONS and old != new:
            yield f"`--{name.replace('_', '-')}`, {_from_to(old, new)}"
    yield from _stated(
        was.settings, now.settings, label, [n for n in now.settings if n not in DERIVED]
    )
    if _machine(was) != _machine(now) and was.hardware and now.hardware:
        yield "the machine"  # Host names stay out of a report.
    yield from _stated(was.hardware, now.hardware, HARDWARE.get, list(HARDWARE))


def _stated(
    was: dict[str, Any], now: dict[str, Any], title: Callable[[str], object], names: list[str]
) -> Iterator[str]:
    for name in names:
        old, new = was.get(name), now.get(name)
        if old != new and None not in (old, new):
            yield f"{title(name)}, from {setting(old) or 'none'} to {setting(new) or 'none'}"


def _machine(trial: Trial) -> object:
    """Returns the server's host: from its URL if it is remote, and otherwise the harness's."""
    if not trial.remote:
        return trial.hardware.get("host")
    try:
        return urlsplit(str(trial.options.url)).hostname
    except ValueError:  # A redacted address may no longer parse.
        return trial.options.url


def _words(trial: Trial, option: str) -> list[str]:
    value = getattr(trial.options, option) or []
    if isinstance(value, list | tuple):
        return sorted(map(str, value)) if option == "env" else list(map(str, value))
    return [word for word in str(value).split() if word != "\\"]


def _edits(old: list[str], new: list[str]) -> str:
    edits = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new, False).get_opcodes():
        if tag != "equal":
            # A changed value is shown with its flag.
            changed = [*old[start:end], *new[new_start:new_end]]
            flag = start > 0 and old[start - 1].startswith("-") and not changed[0].startswith("-")
            edits.append(_from_to(old[start - flag : end], new[new_start - flag : new_end]))
    return joined(edits)


def _from_to(old: list[str], new: list[str]) -> str:
    was, now = (f"`{' '.join(words).replace('`', '')[:SHOWN_CHARS]}`" for words in (old, new))
    return f"from {was} to {now}" if old and new else f"adding {now}" if new else f"dropping {was}"
