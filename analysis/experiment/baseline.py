"""`soak --baseline`: one run against earlier ones, whose figures its folder keeps a copy of."""

from pathlib import Path

from msgspec import Struct

from analysis.experiment import figure_words, metrics, parity
from analysis.experiment.loading import load, trial_of
from analysis.experiment.trial import Arm, Trial
from analysis.record import BASELINE, FORMAT, Record, RecordError, read_versioned
from analysis.recorder import write_json
from analysis.summary import Baseline, Summary
from analysis.wording import counted, label, setting

ALPHA = 0.01  # Only a change for the worse counts, so a nightly job cries wolf twice a year.
EARLIER, LATEST = "the baseline", "this run"


class Kept(Struct, kw_only=True):
    format: int = FORMAT
    runs: list[Trial]


def collect(folders: list[Path]) -> list[Trial]:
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
    """A clean run that is worse than its baseline becomes a fault."""
    try:
        kept = read_versioned(record.folder / BASELINE, Kept)
    except OSError as error:
        raise RecordError(f"Cannot read {record.folder / BASELINE}: {error.strerror}.") from error
    earlier, latest = [trial for trial in kept.runs if trial.counts], trial_of(record, summary)
    if not latest.counts or not earlier:
        return
    arms = [Arm(name=EARLIER, trials=earlier), Arm(name=LATEST, trials=[latest])]
    figures, replies = metrics.compare(arms, ALPHA), parity.compare(arms, ALPHA, ALPHA)
    changed = figure_words.by_strength([metric for metric in figures if metric.differs])
    worse = [figure_words.change(metric) for metric in changed if metric.worse]
    worse += [figure_words.parted(replies)] * (replies.differs and replies.wrong_arm != EARLIER)
    tested = sum(metric.p_value is not None for metric in figures)
    told = worse[:1] if summary.verdict == "clean" else []  # By the verdict itself.
    details = [
        f"Held against {counted(len(earlier), 'earlier run')} on {counted(tested, 'figure')}"
        f"{', and none is worse' * (not worse)}.",
        *(
            f"{'Worse' if metric.worse else 'Better'}: {words}."
            for metric in changed
            if (words := figure_words.change(metric)) not in told
        ),
        *figure_words.on_parity(replies),
        *_news(earlier, latest),
    ]
    summary.baseline = Baseline(
        runs=[trial.folder for trial in earlier],
        worse=bool(worse),
        details=details,
        metrics=figures,
        parity=replies,
    )
    if worse and summary.verdict == "clean":
        summary.verdict, summary.sentence = (
            "fault",
            f"This run is worse than its baseline: {worse[0]}.",
        )


def _news(earlier: list[Trial], latest: Trial) -> list[str]:
    lines = []
    for fault in latest.faults:
        before = sum(trial.showing((fault.signature,)) is not None for trial in earlier)
        lines.append(f"`{fault.signature}` showed in {before} of the earlier runs.")
    for name, value in latest.settings.items():
        stated = [v for trial in earlier if (v := trial.settings.get(name)) is not None]
        if value is not None and stated and value not in stated:
            lines.append(
                f"Changed since: {label(name)}, from {setting(stated[-1])} to {setting(value)}."
            )
    return lines
