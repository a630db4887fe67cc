"""The command line. A command's heavy imports wait until it runs, so that `--help` is quick."""

import click

from repro import __version__
from repro.cli.doctor import doctor
from repro.cli.experiments import ab, bisect
from repro.cli.report import report
from repro.cli.reproduce import explain, replay, shrink
from repro.cli.scan import scan
from repro.cli.selftest import selftest
from repro.cli.serve import serve
from repro.cli.soak import soak, watch


@click.group(
    commands=[
        soak,
        explain,
        ab,
        bisect,
        replay,
        shrink,
        report,
        watch,
        scan,
        serve,
        selftest,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="repro")
def main() -> None:
    """Find the faults of LLM inference servers.

    Exit status: 0 clean, 1 a fault or a difference between arms, 2 bad usage or the server never
    became ready, 3 inconclusive.
    """
