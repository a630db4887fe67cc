"""`repro soak` and `repro watch`: each writes a run folder and ends with its verdict."""

import random
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from repro.cli.options import GroupedCommand, shared
from repro.cli.verdicts import conclude, failing_clearly

if TYPE_CHECKING:
    from repro.harness.run import Run

WATCH_OPTIONS = (
    "url", "api_key", "header", "log", "log_cmd", "kernel_log_cmd", "gpus", "hang_after",
    "duration", "out",
)  # fmt: skip


@click.command(cls=GroupedCommand, params=shared())
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def soak(**given: Any) -> None:
    """Drive a server with a mix of workloads until a fault or the budget's end."""
    from repro.harness.soak import soak as work

    if given["seed"] is None:
        given["seed"] = random.randrange(1_000_000)
    _run("soak", work, given)


@click.command(params=shared(WATCH_OPTIONS))
def watch(**given: Any) -> None:
    """Monitor a server, across its restarts, and send it no traffic.

    Runs until Ctrl-C or --duration.
    """
    from repro.harness.watch import watch as work

    _run("watch", work, given)


def _run(
    command: str, work: "Callable[[Run], Coroutine[Any, Any, None]]", given: dict[str, Any]
) -> None:
    from analysis.experiment import baseline
    from repro.cli.view import View
    from repro.harness.options import Options
    from repro.harness.run import Run

    options, view = Options(**{k: v for k, v in given.items() if v is not None}), View()
    with failing_clearly():
        options.validate()
        earlier = baseline.collect([Path(folder) for folder in options.baseline])
        run = Run(command, options, view.feed)
        if earlier:
            baseline.keep(earlier, run.folder)
        with view.showing(run):
            run.carry_out(work)
    conclude(run.folder)
