"""The HTML page: one file, no script, nothing fetched."""

from urllib.parse import urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from analysis import wording
from analysis.privacy import mask
from analysis.record import Record, RunInfo
from analysis.report.timeline import timeline
from analysis.summary import Summary

MAX_FAULTS = 20
MAX_REQUESTS = 24


def _hosts(info: RunInfo) -> list[str]:
    names = [str(info.hardware.get("host") or "")]
    if info.remote:
        names.append(urlsplit(str(info.options.get("url"))).hostname or "")
    short = [name.partition(".")[0] for name in names if name[:1].isalpha()]
    return [name for name in names + short if name and name != "localhost"]


def render(record: Record, summary: Summary) -> str:
    hosts = _hosts(record.info)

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
    return environment.get_template("report.html").render(
        info=record.info,
        summary=summary,
        timeline=Markup(timeline(record, summary)),
        words=wording,
        max_faults=MAX_FAULTS,
        max_requests=MAX_REQUESTS,
    )
