"""The command line. A command's heavy imports wait until it runs, so that `--help` is quick."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from repro import __version__
from repro.cli.diagnose import doctor, scan
from repro.cli.experiments import ab, bisect
from repro.cli.hunt import hunt
from repro.cli.printing import one_line
from repro.cli.report import report
from repro.cli.reproduce import explain, replay, shrink
from repro.cli.selftest import selftest
from repro.cli.serve import serve
from repro.cli.soak import soak, watch
from repro.cli.verdicts import FailureError


class OneLineErrors(click.Group):
    """Reports a usage error in one line, where click would print the usage above it."""

    def make_context(self, *args: Any, **settings: Any) -> click.Context:
        with _in_one_line():
            return super().make_context(*args, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line():
            return super().invoke(ctx)


@contextlib.contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if (words := error.format_message()).startswith("Usage:"):  # No command was given.
            raise
        if error.ctx and words.startswith(("No such", "Missing", "Got unexpected", "Option")):
            words += f" See `{error.ctx.command_path} --help`."
        raise FailureError(one_line(words)) from error


@click.group(
    cls=OneLineErrors,
    commands=[
        soak,
        hunt,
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
