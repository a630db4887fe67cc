"""Judges a folder, and writes its `summary.json` and `report.html`."""

import contextlib
from pathlib import Path

from analysis.experiment import baseline
from analysis.experiment.journal import Journal
from analysis.experiment.result import Combined
from analysis.record import BASELINE, REPORT, SUMMARY, Record, RecordError
from analysis.recorder import write_json, write_whole
from analysis.report.page import hosts_of, render, render_combined
from analysis.summary import Summary, summarise


def build(folder: Path) -> Summary:
    record = Record(folder)
    summary = summarise(record)
    if (folder / BASELINE).exists():
        baseline.hold_against(record, summary)
    _write(folder, summary, render(record, summary))
    return summary


def publish(folder: Path, result: Combined, journal: Journal | None = None) -> None:
    with contextlib.suppress(OSError):  # The write meets the same error, and explains it.
        folder.mkdir(parents=True, exist_ok=True)
    _write(folder, result, render_combined(result, _hosts(folder, result), journal))


def _hosts(folder: Path, result: Combined) -> list[str]:
    hosts = set[str]()
    for run in (run for arm in result.arms for run in arm.runs):
        with contextlib.suppress(RecordError):
            hosts.update(hosts_of(Record(folder / run.folder).info))
    return sorted(hosts, key=len, reverse=True)


def _write(folder: Path, summary: Summary | Combined, page: str) -> None:
    write_json(folder / SUMMARY, summary)
    write_whole(folder / REPORT, page.encode(errors="replace"))
