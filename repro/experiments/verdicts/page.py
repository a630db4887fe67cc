"""Writes an experiment's `summary.json` and `report.html`, with secrets redacted."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.ticker import PercentFormatter
from msgspec import Struct
from msgspec.structs import asdict, replace

from repro.analysis import report
from repro.analysis.commands import on_its_server
from repro.analysis.privacy import Masker, hosts_of
from repro.analysis.privacy.redactor import Redactor
from repro.analysis.report.charts import colour, inline, styled_figure
from repro.analysis.wording import introduction
from repro.core.record import (
    Record,
    RecordError,
    RunInfo,
)
from repro.experiments.verdicts import survival
from repro.experiments.verdicts.journal import Journal
from repro.experiments.verdicts.result import ArmResult, BootResult, ExperimentSummary
from repro.experiments.verdicts.survival import SurvivalObservation

TEMPLATE = Path(__file__).with_name("experiment.html")
Boots = list[tuple[BootResult, RunInfo]]


def survival_curves(arms: list[ArmResult]) -> Markup:
    with styled_figure(2.8) as figure:
        axes = figure.subplots()
        for number, arm in enumerate(arms):
            counted = [run for run in arm.runs if run.outcome in ("target", "other fault", "clean")]
            if not (
                observations := [
                    SurvivalObservation(run.tokens, run.outcome == "target") for run in counted
                ]
            ):
                continue
            lift = 0.012 * (number - (len(arms) - 1) / 2)  # The offset keeps equal curves apart.
            steps = [(0, 1.0), *survival.curve(observations)]
            steps.append((max(observation.tokens for observation in observations), steps[-1][1]))
            tokens, shares = [t for t, _ in steps], [share + lift for _, share in steps]
            axes.step(tokens, shares, where="post", color=colour(number), lw=1.8)
            ends = [observation.tokens for observation in observations if not observation.faulted]
            heights = [min(share for t, share in steps if t <= end) + lift for end in ends]
            axes.plot(ends, heights, "|", color=colour(number), ms=9, mew=1.5)
        axes.set(title="Boots still without the fault", xlabel="Tokens generated since boot")
        axes.set(xlim=(0, None), ylim=(-0.05, 1.06))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return inline(figure)


def publish(folder: Path, result: ExperimentSummary, kept: Journal | None = None) -> None:
    with contextlib.suppress(OSError):  # The write meets the same error, and explains it.
        folder.mkdir(parents=True, exist_ok=True)
    result, kept = public_experiment(result, kept)
    boots = boots_of(folder, result)
    environment = report.templates(Masker(hosts_in(boots), result, kept))
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    html = page.render(
        result=result,
        journal=kept,
        servers=[*dict.fromkeys(introduction(info) for _, info in boots)],
        shrink=shrink_command(folder, boots) if kept and kept.command == "ab" else None,
        survival_curves=survival_curves,
    )
    report.write(folder, result, html)


def boots_of(folder: Path, result: ExperimentSummary) -> Boots:
    boots = []
    for run in (run for arm in result.arms for run in arm.runs):
        with contextlib.suppress(RecordError):
            boots.append((run, Record(folder / run.folder).info))
    return boots


def hosts_in(boots: Boots) -> list[str]:
    hosts = {host for _, info in boots for host in hosts_of(info)}
    return sorted(hosts, key=len, reverse=True)


def shrink_command(folder: Path, boots: Boots) -> str | None:
    """Returns the command that shrinks the first boot with the target fault, on its own arm."""
    for run, info in boots:
        if run.outcome == "target":
            return on_its_server(info.options, "shrink", str(folder / run.folder))
    return None


def _rewritten(value: Any, edit: Callable[[str], str]) -> Any:
    if isinstance(value, Struct):
        return replace(value, **_rewritten(asdict(value), edit))
    if isinstance(value, dict):
        # A folder's name is a link, which must keep working.
        return {k: v if k == "folder" else _rewritten(v, edit) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_rewritten(item, edit) for item in value)
    return edit(value) if type(value) is str else value


def public_experiment(
    result: ExperimentSummary, journal: Journal | None
) -> tuple[ExperimentSummary, Journal | None]:
    """Redacts the result and its journal, which an earlier release recorded with less care."""
    redact = Redactor(journal.options if journal else None, [arm.given for arm in result.arms])
    if journal:
        options = redact.options(journal.options)
        journal = replace(_rewritten(journal, redact.command), options=options)
    return _rewritten(result, redact.command), journal
