"""Judges a run folder, and writes its `summary.json` and `report.html`."""

from pathlib import Path

from analysis.record import REPORT, SUMMARY, Record
from analysis.recorder import write_json, write_whole
from analysis.report.page import render
from analysis.summary import Summary, summarise


def build(folder: Path) -> Summary:
    record = Record(folder)
    summary = summarise(record)
    write_json(folder / SUMMARY, summary)
    write_whole(folder / REPORT, render(record, summary).encode(errors="replace"))
    return summary
