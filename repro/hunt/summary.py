"""Writes a hunt's `summary.json` and `report.html`."""

from pathlib import Path

from markupsafe import Markup
from msgspec import Struct

from repro.analysis import report
from repro.analysis.durations import format_duration
from repro.analysis.faults.incidents import severity
from repro.analysis.faults.listing import Fault
from repro.analysis.privacy import Masker
from repro.analysis.report.charts import colour, inline, styled_figure
from repro.analysis.results import SummaryHeader
from repro.analysis.summary import Shrunk
from repro.analysis.wording import counted, joined
from repro.hunt import triage
from repro.hunt.configurations import OFF, dropped_arms, pairs_covered
from repro.hunt.corpus import Corpus
from repro.hunt.journal import PLACES, Finding, Journal

TEMPLATE = Path(__file__).with_name("hunt.html")
LEAST_CASES = 20  # With fewer, a hunt that found nothing is inconclusive.
SIGNAL_WORDS = {
    "suspicion": "suspect replies",
    "nearness": "sizes of deviation",
    "log": "log templates",
    "error": "error texts",
    "scheduler": "scheduler states",
    "shape": "request shapes",
    "feature": "features in a situation",
    "pair": "pairs of features",
}


class Listed(Struct, kw_only=True):
    """A finding, as users and programs read it."""

    name: str
    folder: str
    kind: str
    signature: str
    summary: str
    found_seconds: float
    boots: int
    configuration: list[str]
    trigger: list[str]
    flags: str  # A sentence on the flags that matter.
    shrink: Shrunk | None
    duplicates: list[str]  # The signatures of other findings that are taken for this bug.
    waiting: bool  # It has not been tried on a fresh boot yet.
    obstacle: str


class HuntSummary(SummaryHeader, kw_only=True):
    faults: list[Fault]  # One for each confirmed finding, in the same order.
    findings: list[Listed]
    unconfirmed: list[Listed]
    seconds: float
    boots: int
    cases: int
    corpus: int
    coverage: dict[str, int]  # The distinct signals of each kind.
    configurations: int
    flag_pairs: int
    dropped: dict[str, str]  # Each arm with which the server did not start, and why.
    not_checked: dict[str, str]  # Each check that never reached a verdict, and why.


def _flags(finding: Finding) -> str:
    if not finding.flags_tried:
        return "Its flags have not been tried yet." * (finding.status == "confirmed")
    if triage.is_mild(finding.fault) and not finding.arms:
        return "It shows on the server as given."
    needs = [f"`{arm}`" if on else arm.removeprefix(OFF) for arm, on in finding.conditions.items()]
    verb = "may need" if finding.flags_unsure else "needs"
    return f"It {verb} {joined(needs)}." if needs else "It needs no flag that was varied."


def _listed(journal: Journal, finding: Finding) -> Listed:
    return Listed(
        name=finding.name,
        folder=f"{PLACES[finding.status]}/{finding.name}",
        kind=finding.fault.kind,
        signature=finding.fault.signature,
        summary=finding.fault.summary,
        found_seconds=finding.found_seconds,
        boots=finding.boots,
        configuration=finding.arms,
        trigger=finding.trigger,
        flags=_flags(finding),
        shrink=finding.shrunk,
        duplicates=[f.fault.signature for f in journal.findings if f.duplicate_of == finding.name],
        waiting=finding.status == "waiting",
        obstacle=finding.obstacle,
    )


def summarise(journal: Journal, corpus: Corpus) -> HuntSummary:
    confirmed, others = (
        sorted(found, key=lambda finding: severity(finding.fault.signature))
        for found in (journal.having("confirmed"), journal.having("waiting", "unconfirmed"))
    )
    boots = [boot for boot in journal.boots if boot.ready]
    cases, configurations = sum(boot.cases for boot in boots), len({tuple(b.arms) for b in boots})
    effort = (
        f"{format_duration(journal.seconds)}, with {counted(cases, 'case')} on "
        f"{counted(configurations, 'configuration')}"
    )
    too_little = sum(boot.cases for boot in boots if not boot.doubt) < LEAST_CASES
    verdict = "fault" if confirmed else "inconclusive" if others or too_little else "clean"
    sentence = f"No bug was {'confirmed' if others else 'found'} in {effort}."
    if confirmed:
        serious = sum(not triage.is_mild(finding.fault) for finding in confirmed)
        sentence = f"{counted(len(confirmed), 'bug')} confirmed, {serious} serious, in {effort}."
    elif verdict == "inconclusive" and not others:
        doubt = next((boot.doubt for boot in boots if boot.doubt), "too few cases were served")
        sentence += f" The server cannot be called clean, as {doubt}."
    if others:
        sentence += f" Unconfirmed: {counted(len(others), 'finding')}."
    return HuntSummary(
        verdict=verdict,
        sentence=sentence,
        requests=sum(boot.requests for boot in boots),
        generated_tokens=sum(boot.tokens for boot in boots),
        faults=[finding.fault for finding in confirmed],
        findings=[_listed(journal, finding) for finding in confirmed],
        unconfirmed=[_listed(journal, finding) for finding in others],
        seconds=journal.seconds,
        boots=len(boots),
        cases=cases,
        corpus=len(corpus.entries),
        coverage=corpus.coverage(),
        configurations=configurations,
        flag_pairs=len(pairs_covered(journal)),
        dropped=dropped_arms(journal),
        not_checked={n: why for n, why in journal.unknown.items() if n not in journal.passed},
    )


def _progress(journal: Journal) -> Markup:
    boots = [boot for boot in journal.boots if boot.ready]
    found = sorted(finding.found_seconds for finding in journal.having("confirmed"))
    lines = {
        "Distinct signals": [(boot.ended, boot.signals) for boot in boots],
        "Confirmed bugs, when first seen": [(t, count) for count, t in enumerate(found, 1)],
    }
    with styled_figure(2.4) as figure:
        for number, (title, points) in enumerate(lines.items()):
            axes, points = figure.add_subplot(1, 2, number + 1), [(0, 0), *points]
            seconds, counts = zip(*points, (journal.seconds, points[-1][1]), strict=True)
            axes.step([t / 60 for t in seconds], counts, where="post", color=colour(number), lw=1.8)
            axes.set(title=title, xlabel="Minutes", xlim=(0, None), ylim=(0, 1.1 * max(1, *counts)))
            axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        return inline(figure)


def publish(folder: Path, journal: Journal, corpus: Corpus) -> HuntSummary:
    summary = summarise(journal, corpus)
    environment = report.templates(Masker(journal.hosts, summary, journal.options))
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    html = page.render(
        summary=summary, journal=journal, progress=_progress(journal), signal_words=SIGNAL_WORDS
    )
    report.write(folder, summary, html)
    return summary
