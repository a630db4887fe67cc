"""How sure a run's verdict is, and what to do next."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from repro.analysis import wording
from repro.analysis.checks.registry import KINDS, STANDING, kind_of
from repro.analysis.commands import on_its_server
from repro.analysis.faults.listing import Fault, is_lasting
from repro.analysis.privacy import REDACTED
from repro.analysis.summary import Summary
from repro.core.options import Options
from repro.core.record import RunInfo
from repro.monitors import xid

EXAMPLE_URL = "http://localhost:8000"


class ShrinkFiles(NamedTuple):
    """The names of the files that `repro shrink` writes, for advice to refer to."""

    script: str
    candidate: str
    issue: str


def first_xid(fault: Fault) -> int | None:
    """Returns the fault's Xid, and prefers one that is not a consequence of another."""
    codes = [entry.xid for entry in fault.evidence if entry.xid is not None]
    return min(codes, key=lambda code: xid.look_up(code).follows_another, default=None)


def how_sure(summary: Summary) -> Iterator[str]:
    if not summary.faults:
        yield from filter(None, [wording.ruled_out(summary.exposure)])
        passed = sum(check.verdict == "pass" for check in summary.checks)
        unknown = sum(check.verdict == "unknown" for check in summary.checks)
        yield f"{wording.counted(passed, 'check')} passed, and {unknown} could not be made."
        return
    fault, shrunk, needs = summary.followed, summary.shrink, summary.needs
    yield kind_of(fault.kind).grounds
    if needs and needs.boots:
        yield f"It came back on {needs.faulted} of {wording.counted(needs.boots, 'further boot')}."
    if shrunk and shrunk.verified:
        yield shrunk.sentence
    elif not (needs or fault.impact.tries or fault.kind in STANDING) and fault.count == 1:
        yield "It was seen once, so how often it comes is not known."


def what_next(
    summary: Summary, info: RunInfo, files: ShrinkFiles | None, folder: Path
) -> Iterator[str]:
    options = info.options
    if not summary.faults:
        yield from _without_a_fault(summary, info)
        return
    fault = summary.followed
    if (code := first_xid(fault)) is not None and xid.look_up(code).hits_whole_gpu:
        found = xid.look_up(code)
        yield f"Xid {code} points to {found.cause}, and not to the server. {found.advice}"
        return
    if info.command == "watch":
        yield "Trigger it with traffic that can be replayed: soak the server with `repro soak`."
        return
    if fault.kind == "slo":
        yield "The latency by workload and by concurrency shows which requests were slow."
        return
    if fault.kind == "hang" and not options.hang_after:
        yield "If this server normally pauses for longer, raise `--hang-after`."
    if summary.needs:
        safe = [need.how for need in summary.needs.having("needed") if not need.spoiled]
        if safe:
            yield f"Until it is fixed, run the server {', or '.join(safe)}."
        unsettled = summary.needs.having("undecided") or summary.needs.postponed
        if unsettled and (summary.needs.faulted or not summary.needs.boots):
            yield "To settle the undecided flags, give the command again with this `--out`."
    elif info.command == "explain":
        yield "No flag was tried. `--suspect` names some, for a server that `--launch` starts."
    yield from _toward_a_script(summary, options, files, str(folder))
    runs = (each.next_run or "" for each in summary.correlations if each.fault == fault.signature)
    if (words := next(runs, "").split()[1:]) and not (words[0] == "ab" and options.attached):
        yield f"To narrow down what it depends on: `{on_its_server(options, *words)}`."
    is_a_soak = info.command == "soak" and not options.replay
    if (is_a_soak or options.ticket) and not (summary.needs or options.attached):
        explain = on_its_server(options, "explain", "--fault", fault.kind, traffic=True)
        yield f"For the flags that it needs, and a workaround: `{explain}`."
    if REDACTED[:-1] in on_its_server(options, "shrink"):
        yield "A secret was not recorded. Put it back in place of each `[redacted]`."
    if options.api_key:
        yield "The key was not recorded. These commands take it from `REPRO_API_KEY`."


def _toward_a_script(
    summary: Summary, options: Options, files: ShrinkFiles | None, run: str
) -> Iterator[str]:
    fault, shrunk = summary.followed, summary.shrink
    which = ("--fault", fault.signature) if shrunk and len(summary.faults) > 1 else ()
    shrink = on_its_server(options, "shrink", run, *which)
    replay = on_its_server(options, "replay", run, *("--boots", "5") * (not options.attached))
    if files and shrunk and shrunk.verified:
        yield f"Read `{files.issue}`, and send it to the server's maintainers."
        often = "" if shrunk.faulted == shrunk.boots else " on several fresh boots"
        script = shlex.join(["python3", f"{run}/{files.script}", options.url or EXAMPLE_URL])
        yield f"To check a fix, run `{script}`{often}: it exits 0 without the fault."
        if not shrunk.finished:
            yield f"The search was cut short. `{shrink}` continues it."
        if shrunk.own_text:
            yield f"The script may hold your own traffic's text, so `{files.issue}` leaves it out."
    elif files and shrunk and shrunk.requests:
        yield f"`{files.candidate}` is the best so far, and is unverified. `{shrink}` goes on."
    elif files and shrunk and shrunk.sentence:
        yield f"`{files.issue}` has what is known. `{replay}` sends the same traffic again."
    elif fault.kind not in KINDS:
        yield f"To see if it comes again: `{on_its_server(options, 'soak', traffic=True)}`."
    else:
        if options.attached and is_lasting(fault):
            yield "A small script needs restarts, so give `repro shrink` the server's own command."
        else:
            yield f"For a small script and a bug report: `{shrink}`."
        yield f"To see if it comes again, or to check a fix: `{replay}`."


def _without_a_fault(summary: Summary, info: RunInfo) -> Iterator[str]:
    if summary.verdict == "fault":
        yield "Compare the two set-ups on fresh boots with `repro ab`."
    elif not (summary.ready or summary.cut_off):
        yield "See why the server did not start, in `server.log`."
    elif summary.verdict == "inconclusive":
        yield "Fix what the first line names, or allow more time, and run it again."
    elif info.command == "replay" or info.options.replay:
        yield "One replay may miss a race. `--boots 5` gives a rate, and `--rounds 3` a longer try."
    elif info.command != "watch":
        yield "For a rarer fault, soak for longer, and with your own traffic: `--trace FILE`."
