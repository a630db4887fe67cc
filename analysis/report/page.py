"""The HTML pages: each one file, no script, nothing fetched."""

from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from analysis import wording
from analysis.experiment import figure_words
from analysis.experiment.journal import Journal
from analysis.experiment.metrics import RULES
from analysis.experiment.result import Combined
from analysis.privacy import mask
from analysis.record import REPORT, Record, RunInfo
from analysis.report import charts
from analysis.report.timeline import timeline
from analysis.summary import Summary

MAX_FAULTS = 20
MAX_REQUESTS = 24


def hosts_of(info: RunInfo) -> list[str]:
    names = [str(info.hardware.get("host") or "")]
    if info.remote:
        names.append(urlsplit(str(info.options.get("url"))).hostname or "")
    short = [name.partition(".")[0] for name in names if name[:1].isalpha()]
    return [name for name in names + short if name and name != "localhost"]


def _template(name: str, hosts: Sequence[str]) -> Template:
    def finalize(value: object) -> object:
        """Every value on its way into the page: masked here, then escaped by Jinja."""
        if isinstance(value, Markup):
            return value
        return f"{value:,}" if type(value) is int else mask(wording.printable(str(value)), hosts)

    environment = Environment(
        loader=PackageLoader("analysis.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        words=wording, say=figure_words, rules=RULES, charts=charts, link=_link
    )
    return environment.get_template(name)


def _link(folder: str) -> Markup:
    """Always relative, and not masked, which would break it."""
    return Markup(f"./{quote(folder, errors='replace')}/{REPORT}")


def render(record: Record, summary: Summary) -> str:
    return _template("report.html", hosts_of(record.info)).render(
        info=record.info,
        summary=summary,
        timeline=Markup(timeline(record, summary)),
        max_faults=MAX_FAULTS,
        max_requests=MAX_REQUESTS,
    )


def render_combined(result: Combined, hosts: Sequence[str], journal: Journal | None) -> str:
    return _template("experiment.html", hosts).render(result=result, journal=journal)
