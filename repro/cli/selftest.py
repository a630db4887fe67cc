"""`repro selftest`: the scorecard. It knows the defects' names; the soaks that it runs do not."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from repro.cli import values
from repro.cli.options import CLUSTER
from repro.cli.printing import one_line, table
from repro.cli.run_command import interrupt_on_signals, resumable
from repro.engine.defects.catalogue import CONTROLS, DEFECTS

if TYPE_CHECKING:
    from repro.selftest import Row

SEEDS = click.IntRange(0, 1000)
INTERRUPTED = 3
LONG_PROMPT = 1000


@click.command(context_settings={"show_default": True}, params=[*CLUSTER])
@click.option(
    "--only",
    type=values.NAMES,
    help="These defects and controls, with commas.  [default: all]",
)
@click.option("--seeds", type=SEEDS, default=1, metavar="N", help="Soaks of each defect.")
@click.option("--control-seeds", type=SEEDS, default=1, metavar="N", help="Soaks of each control.")
@click.option("--duration", type=values.DURATION, default="180s", help="The most for a defect.")
@click.option("--control-duration", type=values.DURATION, default="60s", help="For a control.")
@click.option(
    "--shrink/--no-shrink",
    default=True,
    help="Shrink one run of each defect, and try its reproducer on the healthy engine.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs/selftest",
    help="Holds each run and the scorecard. Given again, it resumes.",
)
@click.argument("flags", nargs=-1, metavar="[-- ENGINE FLAGS]")
def selftest(
    only: tuple[str, ...] | None,
    seeds: int,
    control_seeds: int,
    duration: float,
    control_duration: float,
    shrink: bool,
    out: Path,
    ray: str | None,
    gpus_per_boot: int | None,
    flags: tuple[str, ...],
) -> None:
    """Run the regression suite: soak every planted defect and harmless control.

    The workloads, thresholds and defects were developed together, so the scorecard does not
    measure detection power. That is measured on bugs that we did not plant.

    Exits 1 unless each defect is found on four in five of its seeds, its reproducer fails as
    often and passes on the healthy engine, and every control is clean.
    """
    from repro import selftest
    from repro.experiments.pool import open_pool
    from repro.selftest import Scenario

    cases = [
        Scenario(
            name, ("--defect", name, *defect.flags), defect.shows_as, duration, seeds, defect.flags
        )
        for name, defect in DEFECTS.items()
    ]
    cases += [
        Scenario(name, given, (), control_duration, control_seeds)
        for name, given in CONTROLS.items()
    ]
    if unknown := {*(only or ())} - {case.name for case in cases}:
        names = ", ".join(case.name for case in cases)
        raise click.UsageError(
            f"There is no defect or control `{min(unknown)}`. There are: {names}."
        )
    if not (cases := [case for case in cases if case.seeds and (not only or case.name in only)]):
        raise click.UsageError("That leaves nothing to soak. Raise --seeds or --control-seeds.")
    by_name, interrupted = {case.name: case for case in cases}, False
    settings = {"duration": duration, "control-duration": control_duration, "flags": flags}
    with (
        resumable(out),
        selftest.open_card(out, dict(settings)) as card,
        open_pool(out, click.echo, ray, gpus_per_boot) as pool,
    ):
        left = [(row.case.seeds - len(row.trials), row.case) for row in selftest.rows(card, cases)]
        minutes = sum(count * case.seconds for count, case in left) / 60 / pool.width
        click.echo(f"{sum(count for count, _ in left)} soaks to run: {minutes:.0f} min at most.")
        if shrink and (
            todo := sum(bool(r.case.kinds and not r.shrunk) for r in selftest.rows(card, cases))
        ):
            click.echo(f"Then {todo} shrinks, of 1 to 5 min each.")
        interrupt_on_signals()
        try:
            for trial in selftest.run_missing(card, cases, out, flags, pool):
                found = f"{trial.kind} after {trial.seconds} s" if trial.kind else trial.verdict
                wrong = "" if selftest.is_right(by_name[trial.case], trial) else "  WRONG"
                click.echo(f"{trial.case}, seed {trial.seed}: {found}{wrong}")
            for trial in selftest.shrink_missing(card, cases, out, flags) if shrink else ():
                click.echo(one_line(f"{trial.case}: {trial.shrunk and trial.shrunk.sentence}"))
        except KeyboardInterrupt:
            interrupted = True
    rows = selftest.rows(card, cases)
    _print([row for row in rows if row.trials])
    resume = "Interrupted; the same command resumes. " if interrupted else ""
    click.echo(f"{resume}The runs are in {out}.")
    passed = all(row.passes and (row.reproduces or not row.shrunk) for row in rows)
    sys.exit(INTERRUPTED if interrupted else int(not passed))


def _print(rows: "list[Row]") -> None:
    defects, controls = [r for r in rows if r.case.kinds], [r for r in rows if not r.case.kinds]
    if defects:
        head = ("Defect", "Found", "As", "Tokens", "Seconds", "Exit status or HTTP error")
        if shrunk := [row for row in defects if row.shrunk]:
            more = ("Reproducer", "Lines", "Shrink, s", "Fresh boots", "Healthy engine")
            table([(*head, *more), *((*_defect(row), *_reproducer(row)) for row in defects)])
        else:
            table([head, *map(_defect, defects)])
    if controls:
        table([("Control", "Clean", "Otherwise"), *map(_control, controls)])
    plainly = sum(any(trial.seen_plainly for trial in row.trials) for row in defects)
    click.echo()
    if defects:
        click.echo(
            f"Found {sum(row.passes for row in defects)} of {len(defects)} defects; exit status "
            f"and HTTP errors alone would have shown {plainly}."
        )
    if defects and shrunk:
        click.echo(
            f"{sum(row.reproduces for row in shrunk)} of {len(shrunk)} reproducers fail on fresh "
            "boots and pass on the healthy engine."
        )
    if controls:
        click.echo(
            f"{sum(len(row.right) for row in controls)} of "
            f"{sum(len(row.trials) for row in controls)} soaks of controls were clean."
        )
    click.echo(
        "This is a regression suite: its workloads, thresholds and defects were developed "
        "together. Detection power is measured on bugs that we did not plant."
    )


def _defect(row: "Row") -> tuple[str, ...]:
    kinds = Counter(trial.kind or "missed" for trial in row.trials).most_common()
    tokens, seconds = row.usual(lambda trial: trial.tokens), row.usual(lambda trial: trial.seconds)
    return (
        row.case.name,
        f"{len(row.right)} of {len(row.trials)}",
        ", ".join(f"{kind} {count}" if len(kinds) > 1 else kind for kind, count in kinds),
        "" if tokens is None else f"{tokens:,.0f}",
        "" if seconds is None else f"{seconds:.0f}",
        f"{sum(trial.seen_plainly for trial in row.trials)} of {len(row.trials)}",
    )


def _reproducer(row: "Row") -> tuple[str, ...]:
    trial = row.shrunk
    if not (trial and (shrunk := trial.shrunk) and shrunk.verified):
        return ("none" if trial else "", "", "", "", "")
    sent = {
        str(shrunk.requests): True,
        "at once": shrunk.concurrency == shrunk.requests > 1,
        f"of {shrunk.longest_prompt:,} tokens": shrunk.longest_prompt > LONG_PROMPT,
        f"x {shrunk.rounds:,}": shrunk.rounds > 1,
        f"+ {shrunk.controls}": shrunk.controls > 0,
    }
    status = trial.status_when_sound
    return (
        " ".join(words for words, applies in sent.items() if applies),
        str(shrunk.lines),
        f"{shrunk.seconds:.0f}",
        f"{shrunk.faulted} of {shrunk.boots}",
        "no end" if status is None else f"exit {status}",
    )


def _control(row: "Row") -> tuple[str, ...]:
    others = {trial.kind or trial.verdict for trial in row.trials if trial not in row.right}
    return row.case.name, f"{len(row.right)} of {len(row.trials)}", ", ".join(sorted(others))
