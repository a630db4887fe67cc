"""`repro ab` and `repro bisect`: each writes an experiment's folder and ends with its verdict."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from repro.cli.options import AB, BISECT, GroupedCommand, for_many_boots
from repro.cli.run_command import run_experiment, split
from repro.cli.verdicts import failing_clearly

if TYPE_CHECKING:
    from repro.core.options import Options
    from repro.experiments.driver import Driver

BISECT_BOOTS = 100


@click.command(cls=GroupedCommand, params=for_many_boots(AB))
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def ab(
    flag: str | None,
    a: str | None,
    b: str | None,
    arm: tuple[str, ...],
    boots: int | None,
    max_boots: int | None,
    **given: Any,
) -> None:
    """Say whether a fault, a metric or a reply differs between two or more server set-ups.

    Each trial is a fresh boot. Exits 1 if there is a fault or the arms differ.
    """
    from repro.experiments import arms, switches
    from repro.experiments.ab import AbExperiment, detect_server
    from repro.experiments.verdicts.comparison import FIRST_BOOTS

    if flag and (arm or a is not None or b is not None):
        raise click.UsageError("--flag spells both arms itself, so drop --a, --b and --arm.")
    if max_boots and max_boots < (boots or FIRST_BOOTS):
        raise click.UsageError(f"--max-boots is less than the {boots or FIRST_BOOTS} of --boots.")
    levels = given.pop("concurrency") or ()
    given |= {"levels": levels} if len(levels) > 1 else {"concurrency": next(iter(levels), None)}
    options, execution = split(given)
    if flag:
        _require_restartable("ab", options)
    with failing_clearly():
        if options.levels and (
            options.trace or options.ticket or {*options.workload} - {"measure"}
        ):
            raise click.UsageError(
                "Several --concurrency levels are for --prompts or the built-in measurement. Give "
                "one level with --workload, --trace or --ticket."
            )
        if flag:
            options.validate()
            server = switches.server_of(options)
            setups = arms.on_and_off(options, flag, server) if server else []
        else:
            setups = arms.typed(options, a, b, arm)

    def work(driver: "Driver") -> None:
        found = setups
        if flag:
            server = detect_server(driver, options)
            # An experiment is resumed with the switch that it began with.
            wide = switches.switch(server, flag).off in [a.given for a in driver.journal.arms]
            found = arms.on_and_off(options, flag, server, narrow=not wide)
        AbExperiment(driver, found).run(boots, max_boots)

    own = {"flag": flag} if flag else {"arms": [f"{s.arm.name}='{s.arm.given}'" for s in setups]}
    for setup in setups:
        _require_restartable("ab", setup.options)
    run_experiment("ab", options, own, execution, work)


@click.command(cls=GroupedCommand, params=for_many_boots(BISECT))
@click.argument("flags", nargs=-1, metavar="[-- SERVER FLAGS]")
def bisect(
    good: str | None,
    bad: str | None,
    repo: str | None,
    versions: tuple[str, ...] | None,
    build: str | None,
    max_boots: int | None,
    **given: Any,
) -> None:
    """Find the first bad commit or version, for a fault that may show on only some boots.

    Over commits, --build and --launch run in a checkout of our own. Exits 1 when it is found.
    """
    from repro.experiments import builds
    from repro.experiments.bisect import Bisection
    from repro.experiments.builds import PLACEHOLDER, Build
    from repro.experiments.verdicts.journal import Version
    from repro.runner.recorder import redactor

    options, execution = split(given)
    _require_restartable("bisect", options)
    if (versions is None) == (good is None) or (versions and (bad or repo)):
        raise click.UsageError("Give either --good REVISION, with --bad and --repo, or --versions.")
    with failing_clearly():
        options.validate()
        if good is not None:
            if not options.launch:
                raise click.UsageError("Give --launch, which starts the server from the checkout.")
            folder = Path(repo or ".")
            recipe = Build("", build, str(builds.repository(folder)))
            found = builds.commits(folder, good, bad or "HEAD")
        else:
            if len(versions or ()) < 2:
                raise click.UsageError("--versions needs a good version and a bad one at least.")
            if len({*(versions or ())}) < len(versions or ()):
                raise click.UsageError("--versions has one of them twice.")
            if PLACEHOLDER not in str([build, options.launch, *options.env, *options.flags]):
                raise click.UsageError(f"Put {PLACEHOLDER} in --launch, --build or --env.")
            recipe, found = Build("", build), [Version(name) for name in versions or ()]
    names = [version.name for version in found]
    own = {
        "build": build and redactor(options, build).command(build),
        "versions": names if versions else [names[0], names[-1]],
    }

    def work(driver: "Driver") -> None:
        most = len(driver.journal.boots) + (max_boots or BISECT_BOOTS)
        Bisection(driver, options, found, recipe).run(most)

    run_experiment("bisect", options, own, replace(execution, one_a_node=recipe.installs), work)


def _require_restartable(command: str, options: "Options") -> None:
    if options.attached:
        raise click.UsageError(
            f"{command} needs a fresh boot for each trial, but a server given by --url alone is "
            "never restarted. Give its command too: --launch 'CMD {port}'."
        )
