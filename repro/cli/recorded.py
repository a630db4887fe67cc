"""Reads what `replay` and `shrink` need from a run folder, which may come from a stranger.

A command, an address or a variable in the folder is never used. The embedded engine's flags are,
except those with an effect outside its process.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from repro.analysis.faults.incidents import matches
from repro.analysis.faults.listing import Fault
from repro.analysis.privacy import is_redacted
from repro.analysis.privacy.recording import RedactedRecord
from repro.analysis.summary import Summary, summarise
from repro.cli.run_command import split
from repro.cli.serve import serve
from repro.core.options import Options, SetupError
from repro.core.record import (
    EVENTS,
    REPORT,
    REQUESTS,
    RUN,
    SAMPLES,
    SERVER_LOG,
    SUMMARY,
    Record,
    RecordError,
)
from repro.hunt.journal import Finding, Journal
from repro.shrink import history
from repro.shrink.state import ISSUE, SCRIPT, SHRINK

NO_DEFECT = "none"
OWN_FILES = (RUN, SUMMARY, REPORT, SERVER_LOG, REQUESTS, EVENTS, SAMPLES, SHRINK, SCRIPT, ISSUE)
DROPPED = ("--allow-gpu-fault", "--host", "--port", "--list-defects")
CARRIED = (
    "seed",
    "extra_body",
    "hang_after",
    "max_kl",
    "slo",
    "ignore",
    "served_model",
    "max_context",
)


def opened(folder: Path, patterns: Sequence[str]) -> tuple[Record, Summary, Fault | None]:
    folder = folder if folder.is_dir() else folder.parent
    record = RedactedRecord(folder)
    if record.info.command == "watch":
        raise RecordError(f"{folder} is a watch, which sent no traffic. Soak the server first.")
    summary = summarise(record)
    return record, summary, history.chosen(summary.faults, patterns)


def is_run(path: Path) -> bool:
    """One of a run's own files stands for its folder. Any other file is a ticket."""
    return path.is_dir() or (path.name in OWN_FILES and path.with_name(RUN).exists())


def replay_of_run(folder: Path, given: dict[str, Any]) -> Options:
    record, _, fault = opened(folder, given.pop("fault"))
    options = replace(options_for(record, given), replay=str(record.folder))
    if fault:
        options.replay_boot, options.expected = history.boot_of(record, fault), fault.signature
        options.fault = (fault.signature,)
    return options


def replay_of_ticket(path: Path, given: dict[str, Any]) -> Options:
    options, _ = split(given)
    defects = tuple(name for name in options.defect if name != NO_DEFECT)
    return replace(options, ticket=str(path), defect=defects, seed=0)


def findings_of(journal: Journal, patterns: Sequence[str]) -> list[Finding]:
    confirmed = journal.having("confirmed")
    return [each for each in confirmed if not patterns or matches(each.fault.signature, patterns)]


def options_for_hunt(journal: Journal, given: dict[str, Any]) -> Options:
    try:
        return _options_after(msgspec.convert(journal.options, Options), given)
    except msgspec.ValidationError as error:
        raise RecordError(f"That hunt's options are damaged: {error}.") from error


def options_for(record: Record, given: dict[str, Any]) -> Options:
    return _options_after(record.info.options, given)


def _options_after(was: Options, given: dict[str, Any]) -> Options:
    options, _ = split(given)
    unset = (name for name in CARRIED if getattr(options, name) in (None, ()))
    options = replace(options, **{name: getattr(was, name) for name in unset})
    if fields := [k for k, v in (options.extra_body or {}).items() if is_redacted(str(v))]:
        raise SetupError(
            f"That run's --extra-body had a value for {', '.join(fields)}, which may be a secret "
            f"and was not recorded. Give it anew: --extra-body "
            + shlex.quote(json.dumps(options.extra_body))
        )
    if not (options.launch or options.url):
        if (was.launch or was.url) and not options.defect:
            used = f"--launch {was.launch!r}" if was.launch else f"--url {was.url}"
            used += "".join(f" --env {shlex.quote(pair)}" for pair in was.env)
            again = " Give each [redacted] value anew." if is_redacted(used) else ""
            raise SetupError(
                "Say which server to use, with --launch or --url: nothing in a run folder is "
                f"executed. That run had {used}.{again}"
            )
        flags = () if was.launch else tuple(_engine_flags(was.flags, options))
        defects = tuple(name for name in options.defect or was.defect if name != NO_DEFECT)
        options = replace(options, defect=defects, flags=(*flags, *options.flags))
    options.validate()
    return options


def _engine_flags(recorded: Sequence[str], options: Options) -> Iterator[str]:
    known = {
        flag: option
        for option in serve.params
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }
    left = iter(recorded)
    for word in left:
        flag, equals, value = word.partition("=")
        if flag not in known:
            raise RecordError(f"That run has an engine flag that this release lacks: {flag!r}.")
        value = value if equals or known[flag].is_flag else next(left, "")
        if flag == "--model" or is_redacted(value):
            if any(own.partition("=")[0] == flag for own in options.flags):
                continue
            raise SetupError(
                f"That run served a model folder. Name it anew: -- --model {value}"
                if flag == "--model"
                else f"That run's {flag} was not recorded. Give it anew: -- {flag} VALUE"
            )
        if flag not in DROPPED and not (flag == "--defect" and options.defect):
            yield flag if known[flag].is_flag else f"{flag}={value}"
