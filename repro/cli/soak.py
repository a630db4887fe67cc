"""`repro soak` and `repro watch`: each writes a run folder and ends with its verdict."""

import random
import signal
import traceback
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import click

from repro.cli.options import GroupedCommand, shared
from repro.cli.report import FailureError, conclude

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
    import uvloop

    from analysis.record import RecordError
    from repro.cli.view import View
    from repro.harness.options import Options, SetupError
    from repro.harness.run import Run

    options, view = Options(**{k: v for k, v in given.items() if v is not None}), View()
    try:
        options.validate()
        run = Run(command, options, view.feed)
    except (SetupError, RecordError) as error:
        raise FailureError(str(error)) from error
    with view.showing(run):
        try:
            uvloop.run(work(run))
        except Exception as error:
            # Python would exit 1, which here means that the server has a fault.
            traceback.print_exc()
            run.say("unusable", f"repro itself failed, with {type(error).__name__}: {error}")
        finally:
            # The report is owed however the run ended, and takes only a moment.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            run.recorder.close()
    if run.recorder.error:
        raise FailureError(
            f"{run.recorder.error} The run was ended; `repro report` reads its folder."
        )
    conclude(run.folder)
