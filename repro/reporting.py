"""Gives a run folder its whole verdict, and writes its `summary.json` and `report.html`.

`analysis` judges the record alone. This module adds what other commands have left in the folder:
the comparison with a baseline, the flags that `explain` tried, and the result of `shrink`.
"""

from collections.abc import Callable
from pathlib import Path

from repro.analysis import report
from repro.analysis.report.advice import ShrinkFiles
from repro.analysis.summary import Summary, summarise
from repro.core.record import BASELINE, Item, Record
from repro.experiments.verdicts import baseline, trials
from repro.experiments.verdicts.experiment import required_features_in
from repro.shrink import describe, files, state

SHRINK_FILES = ShrinkFiles(script=state.SCRIPT, candidate=state.CANDIDATE, issue=state.ISSUE)


def judge(record: Record, also: Callable[[Item], None] = lambda _: None) -> Summary:
    """Returns the folder's summary, and writes nothing. `also` is shown each line of the record."""
    summary = summarise(record, also)
    if (record.folder / BASELINE).exists():
        baseline.hold_against(record, summary)
    shrink = state.read(record.folder)
    if needs := required_features_in(record.folder) or (shrink and shrink.flags):
        summary.needs, summary.workaround = needs, needs.workaround
    if shrink:
        summary.shrink = describe.summary_of(shrink)
        # If `shrink` was last run on another fault, the flags' result is not about that one.
        if summary.needs and summary.needs.fault != shrink.signature:
            summary.needs = summary.workaround = None
    return summary


def build(folder: Path) -> Summary:
    """Judges the folder afresh, and writes its summary and its page."""
    shrink = state.read(folder)
    script = files.script_for_report(folder, shrink) if shrink else None
    return report.build(folder, judge, SHRINK_FILES, script)


def load(folder: Path) -> tuple[Record, Summary]:
    """Returns the folder's saved summary, and only judges it if there is none."""
    return trials.load(folder, build)


def judge_again(folder: Path) -> tuple[Record, Summary]:
    """Like `load`, but replaces the saved summary."""
    return Record(folder), build(folder)
