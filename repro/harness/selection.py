"""The workloads and checks of a run: the built-in ones, the user's files, and the user's code."""

import contextlib
import runpy
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from analysis.checks.base import Check
from analysis.faults.incidents import KINDS
from analysis.judge import RESULT_NAMES
from analysis.record import RunInfo
from repro.harness.options import Options, SetupError
from workloads.catalogue import MEASURE, MIX, Workload
from workloads.files import prompt_file, trace
from workloads.files.saved import InputError
from workloads.types import Plan, Request, Script, Waves


def workloads(options: Options) -> list[Workload]:
    """With a file of traffic and no `--workload`, only that file is sent."""
    chosen = []
    try:
        if options.trace:
            chosen.append(Workload("trace", trace.load(Path(options.trace)).waves))
        if options.prompts:
            loaded = prompt_file.load(Path(options.prompts), options.shots)
            chosen.append(Workload("prompts", partial(loaded.waves, raw=options.raw), once=True))
    except InputError as error:
        raise SetupError(str(error)) from error
    chosen += [_own_workload(Path(name)) for name in options.workload if name.endswith(".py")]
    everything = "all" in options.workload or not (options.workload or chosen or options.levels)
    for workload in MIX:
        if workload.stressful and options.gentle:
            if workload.name in options.workload:
                raise SetupError(
                    f"`{workload.name}` would harm the other users of a --url server. Add --stress."
                )
        elif everything or workload.name in options.workload:
            chosen.append(workload)
    if options.measured or options.baseline or MEASURE.name in options.workload:
        chosen.insert(0, MEASURE)
    return chosen


def checks(options: Options) -> list[type[Check]]:
    """The user's own. Also makes sure that the options name checks and kinds that exist."""
    own = [check for name in options.check for check in _own_checks(Path(name))]
    names = [*RESULT_NAMES, *(check.name for check in own)]
    if len(set(names)) < len(names):
        raise SetupError("Two checks have the same name. Give yours another.")
    kinds = [*KINDS, *(check.name.partition("/")[0] for check in own)]
    for name in options.require:
        if name not in (*names, *kinds):
            raise SetupError(
                f"--require: there is no check `{name}`. There are: {', '.join(names)}."
            )
    for option, patterns in (("--ignore", options.ignore), ("--fault", options.fault)):
        for pattern in patterns:
            if pattern.partition(":")[0] not in kinds:
                raise SetupError(
                    f"{option} takes a kind, or a signature such as `error:stream cut`, and "
                    f"`{pattern}` is neither. The kinds are: {', '.join(kinds)}."
                )
    return own


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{path}: {error}") from error
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise SetupError(f"{path}{where}: {type(error).__name__}: {error}") from error


def _run(path: Path) -> dict[str, Any]:
    with _blaming(path):
        return runpy.run_path(str(path), run_name=f"repro_own_{path.stem}")


def _own_checks(path: Path) -> list[type[Check]]:
    classes = [v for v in _run(path).values() if isinstance(v, type) and issubclass(v, Check)]
    if found := [check for check in classes if isinstance(vars(check).get("name"), str)]:
        with _blaming(path):
            for check in found:  # Now, while a mistake is still the user's and not the run's.
                check(RunInfo(version="", command="soak", started_at="", origin=0))
        return found
    raise SetupError(f"{path} has no subclass of repro.api.Check with a `name`.")


def _own_workload(path: Path) -> Workload:
    waves: Callable[[Plan], Waves] | None = _run(path).get("waves")
    if not callable(waves):
        raise SetupError(f"{path} has no function `waves(plan)`.")

    def guarded_script(script: Script) -> Script:
        with _blaming(path), contextlib.suppress(StopIteration):
            request = next(script)
            while isinstance(request, Request):
                # Through the record's own format, so that a field of the wrong type shows here.
                checked = msgspec.json.decode(msgspec.json.encode(request), type=Request)
                request = script.send((yield checked))
            raise TypeError(f"a script yields a Request, not {type(request).__name__}")

    def guarded(plan: Plan) -> Waves:
        with _blaming(path):
            for wave in waves(plan):
                if not isinstance(wave, list | tuple):
                    raise TypeError(f"`waves` yields lists of scripts, not {type(wave).__name__}")
                yield [guarded_script(script) for script in wave]

    return Workload(path.stem, guarded)
