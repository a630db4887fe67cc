"""`repro report`: judges a run, an experiment, or several runs together."""

from pathlib import Path

import click

from repro.cli.hunt import conclude_hunt
from repro.cli.options import JUNIT
from repro.cli.verdicts import conclude, conclude_experiment, failing_clearly


@click.command(params=[JUNIT])
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--fault",
    multiple=True,
    metavar="FAULT",
    help="Over several runs or an experiment: follow this kind, or a signature or its start.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="For the report on several runs.  [default: under runs/]",
)
def report(runs: tuple[Path, ...], fault: tuple[str, ...], out: Path | None) -> None:
    """Judge a run or an experiment again, and rebuild its summary and report.

    Several runs are sorted into arms by how their servers were set up, and compared.
    """
    from repro.core.record import JOURNAL
    from repro.experiments.verdicts import journal
    from repro.experiments.verdicts.experiment import Experiment, judge_together
    from repro.experiments.verdicts.page import publish
    from repro.experiments.verdicts.trials import trial_of
    from repro.hunt.journal import is_hunt
    from repro.reporting import judge_again
    from repro.runner.run import new_folder

    given = (run if run.is_dir() else run.parent for run in runs)
    folders = list({folder.resolve(): folder for folder in given}.values())
    if len(folders) == 1 and is_hunt(folders[0]):
        conclude_hunt(folders[0])
    experiments = [folder for folder in folders if (folder / JOURNAL).exists()]
    if len(folders) == 1 and (out or (fault and not experiments)):
        raise click.UsageError(f"{'--out' if out else '--fault'} is for a report on several runs.")
    if len(folders) == 1 and not experiments:
        conclude(folders[0])
    if len(folders) > 1 and experiments:
        raise click.UsageError(f"{experiments[0]} is an experiment, so give it alone.")
    if out and _holds_other_things(out):
        raise click.UsageError(f"{out} holds other things. Give --out a new or empty folder.")
    with failing_clearly():
        if experiments:
            out, kept = folders[0], journal.read(folders[0])
            result = Experiment(out, kept, judge_again).conclude(fault)
        else:
            trials, kept = [trial_of(*judge_again(folder.resolve())) for folder in folders], None
            out = out or new_folder("report")
            result = judge_together(trials, out, fault)
        publish(out, result, kept)
    conclude_experiment(out, result)


def _holds_other_things(folder: Path) -> bool:
    """Whether the folder holds anything but an earlier report on several runs."""
    from repro.core.record import REPORT, SUMMARY, RecordError, read_versioned
    from repro.experiments.verdicts.result import ExperimentSummary

    try:
        names = {path.name for path in folder.iterdir()} if folder.exists() else set()
        return bool(names) and not (
            names == {SUMMARY, REPORT} and read_versioned(folder / SUMMARY, ExperimentSummary)
        )
    except (OSError, RecordError):
        return True
