"""Writes the reference pages in this folder from the code. `make docs` runs it."""

import csv
import inspect
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from repro.analysis import thresholds
from repro.analysis.checks.base import Severity
from repro.analysis.checks.registry import CHECKS
from repro.cli import main
from repro.engine.defects.catalogue import CONTROLS, DEFECTS
from repro.workloads.features import by_name
from repro.workloads.features.feature import Risk

FOLDER = Path(__file__).parent
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->"
SEVERITIES = {
    Severity.FATAL: "It ends a soak, and outranks whatever is seen with it.",
    Severity.SERIOUS: "It ends a soak.",
    Severity.MILD: "It is mild, so a soak goes on.",
    Severity.STANDING: "It is mild, so a soak goes on.",
}
SENT_TO = {Risk.NONE: "Any", Risk.STRESS: "Launched, or `--stress`", Risk.OWNER: "Launched"}


def table(rows: Iterable[Sequence[str]]) -> str:
    head, *body = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    rule = "|---" * (head.count(" | ") + 1) + "|"
    return "\n".join([f"| {head} |", rule, *(f"| {row} |" for row in body)])


def measured(name: str) -> list[list[str]]:
    return list(csv.reader((FOLDER / name).read_text().splitlines()))


def commands() -> Iterator[str]:
    yield "# Commands"
    first_with: dict[tuple[str, str], str] = {}
    for name, command in main.commands.items():
        context = click.Context(command, info_name=name, **command.context_settings)
        yield f"## `repro {name}`"
        yield f"`repro {name} {' '.join(command.collect_usage_pieces(context))}`"
        yield inspect.cleandoc(command.help or "").replace("\b\n", "")
        options = (each for each in command.params if isinstance(each, click.Option))
        records = list(filter(None, (each.get_help_record(context) for each in options)))
        own = [each for each in records if first_with.setdefault(each, name) == name]
        if own:
            yield table([("Option", "Meaning"), *((f"`{flag}`", text) for flag, text in own)])
        for other in dict.fromkeys(first_with[each] for each in records if each not in own):
            flags = (f"`{each[0].split()[0]}`" for each in records if first_with[each] == other)
            yield f"As in [`{other}`](#repro-{other}): {', '.join(flags)}."


def checks() -> Iterator[str]:
    yield "# Checks"
    yield (
        "The worst kind of fault comes first. [Verdicts](../verdicts.md) says what all checks have "
        "in common, and `analysis/thresholds.py` gives the source of each number."
    )
    for check in CHECKS:
        yield f"## `{check.name}`"
        yield inspect.cleandoc(vars(check)["__doc__"]).format_map(vars(thresholds))
        results = ", ".join(f"`{name}`" for name in check.result_names())
        yield f"Results: {results}. {SEVERITIES[check.kind.severity]}"


def features() -> Iterator[str]:
    yield "# Features"
    yield (
        "[Soaking](../soaking.md#features) explains the statuses. A server may ignore an "
        "extension. Each server's column is [measured](../results.md#features-of-real-servers): a "
        "bold status is a fault, and an empty cell is `untested`."
    )
    (_, *servers), *rows = measured("features.csv")
    statuses = {name: cells for name, *cells in rows}

    def row(name: str) -> Iterator[str]:
        feature = by_name()[name]
        yield from (name, "Standard" if feature.promised else "Extension", SENT_TO[feature.risk])
        for status in statuses.get(name, [""] * len(servers)):
            yield f"**{status[:-1]}**" if status.endswith("!") else status

    yield table([("Feature", "Is", "Sent to", *servers), *([*row(name)] for name in by_name())])
    yield "## What went wrong"
    yield table(measured("feature-faults.csv"))


def defects() -> Iterator[str]:
    yield "# The engine's defects"
    yield (
        "[The embedded engine](../engine.md#defects) says how to plant them. A † marks a mechanism "
        "that we built backwards from a reported symptom."
    )
    for name, defect in DEFECTS.items():
        yield f"## `{name}`{' †' * bool(defect.invented)}"
        added = "It adds the code path in which this happens." * defect.adds_its_path
        yield " ".join(filter(None, (defect.mechanism, defect.invented, added)))
        flags = f" Try `{' '.join(defect.flags)}`." * bool(defect.flags)
        kinds = " or ".join(f"`{kind}`" for kind in defect.shows_as)
        yield f"- Needs {defect.needs}.{flags}\n- Shows as {kinds}.\n- Fix: {defect.fix}"
    yield "## Harmless controls"
    rows = ((name, " ".join(f"`{flag}`" for flag in flags)) for name, flags in CONTROLS.items())
    yield table([("Name", "Flags"), *rows])


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([NOTICE, *page()]) + "\n"
        for page in (commands, checks, features, defects)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
