"""Writes a run's `summary.json` and `report.html`. The page has no script and fetches nothing."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from repro.analysis import durations, headline, results, wording
from repro.analysis.privacy import Masker, hosts_of
from repro.analysis.privacy.recording import RedactedRecord
from repro.analysis.report import advice, charts, timeline
from repro.analysis.report.advice import ShrinkFiles
from repro.analysis.report.series import Series
from repro.analysis.results import SummaryHeader
from repro.analysis.summary import Summary, summarise
from repro.core.record import (
    REPORT,
    SUMMARY,
    Item,
    Record,
    RecordError,
    write_json,
    write_whole,
)
from repro.monitors import xid

# With these bounds a page stays under 3 MB, however long the run and whatever it logged.
DETAILED_FAULTS, LISTED_FAULTS, LISTED_REQUESTS = 4, 40, 24
TEXT_CHARS, EXCERPT_CHARS = 1200, 16_000


def build(
    folder: Path,
    judge: Callable[[Record, Callable[[Item], None]], Summary] = summarise,
    shrink_files: ShrinkFiles | None = None,
    script: str | None = None,
) -> Summary:
    """Judges the folder, and writes both files. `script` is a reproducer's source, to be shown.

    The defaults suit a run that has just ended. `repro.reporting` passes what later commands add.
    """
    record = RedactedRecord(folder)
    series = Series(record.info.origin)
    summary = judge(record, series.feed)
    followed = summary.followed if summary.faults else None
    placed = followed and headline.position_matters(followed, summary.correlations)
    page = templates(Masker(hosts_of(record.info), record.info, summary)).get_template(
        "report.html"
    )
    html = page.render(
        info=record.info,
        summary=summary,
        faults=sorted(summary.faults, key=lambda fault: fault is not followed),
        steps=list(advice.what_next(summary, record.info, shrink_files, folder)),
        source=script if script and len(script) <= EXCERPT_CHARS else None,
        timeline=timeline.draw(record, series, summary.faults),
        contexts=timeline.contexts(record.info, series, summary.faults) if placed else None,
        detailed=DETAILED_FAULTS,
        listed=LISTED_FAULTS,
        max_requests=LISTED_REQUESTS,
    )
    try:
        write(folder, summary, html)
    except RecordError as error:
        raise RecordError(
            f"{error} Copy the folder to where there is room and the right to write, and run "
            f"`repro report` on it. Its verdict: {summary.sentence}"
        ) from error
    return summary


def write(folder: Path, summary: SummaryHeader, page: str) -> None:
    write_json(folder / SUMMARY, summary)
    write_whole(folder / REPORT, page.encode(errors="replace"))


def templates(mask: Masker) -> Environment:
    """Returns a Jinja environment that masks, shortens and escapes every value."""

    def shown(value: object) -> str:
        text = mask(wording.printable(str(value)))
        return text if len(text) <= TEXT_CHARS else f"{text[:TEXT_CHARS]}…"

    def finalize(value: object) -> object:
        """Masks every value that goes into the page. Jinja escapes it afterwards."""
        if isinstance(value, Markup):
            return value
        return f"{value:,}" if type(value) is int else shown(value)

    def prose(sentence: str) -> Markup:
        parts = wording.with_code(shown(sentence))
        return Markup().join(Markup("<code>%s</code>") % p if code else p for p, code in parts)

    def excerpt(text: str) -> Markup:
        whole = mask(wording.printable(text))
        return escape(whole if len(whole) <= EXCERPT_CHARS else f"…{whole[-EXCERPT_CHARS:]}")

    environment = Environment(
        loader=PackageLoader("repro.analysis.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=prose, excerpt=excerpt, token=_token)
    environment.globals.update(
        words=wording,
        results=results,
        charts=charts,
        advice=advice,
        xid=xid,
        headline=headline,
        durations=durations,
    )
    environment.globals.update(link=_link, asdict=msgspec.to_builtins)
    return environment


def _link(folder: str, name: str = REPORT) -> Markup:
    """Returns a relative link to a run's file. Masking would break it, so it is not masked."""
    return Markup(f"./{quote(folder, errors='replace')}/{name}")


def _token(text: str) -> str:
    return text.replace(" ", "·").replace("\n", "↵").replace("\t", "→") or "(none)"
