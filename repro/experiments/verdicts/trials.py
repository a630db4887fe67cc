"""A Trial is one boot's run folder, reduced to what comparisons need. An Arm is a set of them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from repro.analysis.accuracy import is_right
from repro.analysis.checks.base import Result
from repro.analysis.checks.registry import FATAL, STANDING
from repro.analysis.exposure import Exposure
from repro.analysis.faults.incidents import matches, severity
from repro.analysis.faults.location import Occurrence
from repro.analysis.figures import Figure
from repro.analysis.oracles.comparison import top_logprobs_at
from repro.analysis.summary import Summary
from repro.core.events import Closing, Ready, SettingsStated
from repro.core.exchange import Exchange, Exchanges
from repro.core.options import Options
from repro.core.record import SERVER_LOG, SUMMARY, Record, RecordError
from repro.core.request import CANARY, PARITY
from repro.experiments.verdicts.survival import SurvivalObservation
from repro.monitors.logs.fatal_lines import FatalReader
from repro.monitors.settings import ECHO
from repro.workloads.kit import probes

UNREADY = "unready"


class ObservedFault(Struct, frozen=True):
    """One fault of a trial, with the tokens that had been generated when it began."""

    signature: str
    tokens: int
    summary: str = ""
    position: int | None = None
    strikes: tuple[Occurrence, ...] = ()
    found: int = 0  # The tokens until it was reported. For a silent fault, this exceeds `tokens`.


class GreedyReply(Struct, kw_only=True, omit_defaults=True):
    """A greedy reply to a prompt that every boot is sent."""

    prompt: str = ""  # The end of the prompt, by which the report names it.
    right: bool | None = None  # It is None if the answer is not known.
    tokens: list[str] = []
    top: list[dict[str, float]] = []


class Trial(Struct, kw_only=True):
    folder: str
    verdict: str  # The run's own verdict, or `unready`.
    sentence: str = ""
    seed: int | None = None
    node: str = ""
    whole: bool = True  # No fault cut its traffic short.
    faults: list[ObservedFault] = []
    # A standing fault only counts among `faults` if it is followed, or if some boot is free of it.
    standing: list[ObservedFault] = []
    working_features: list[str] = []
    exposure: Exposure
    checks: list[Result] = []
    settings: dict[str, Any] = {}  # The settings that the server reported.
    echoed: list[str] = []  # The settings that it only repeated from its command line.
    options: Options = msgspec.field(default_factory=Options)
    hardware: dict[str, Any] = {}  # This describes the harness's machine.
    remote: bool = False  # The server ran on another machine.
    time_lost: float | None = None  # The share of its time that other processes cost the server.
    figures: list[Figure] = []
    # The key is a hash of the request, a slash, and the level of concurrency.
    answers: dict[str, GreedyReply] = {}

    @property
    def counts(self) -> bool:
        """A boot that never served, or served too little, is neither clean nor a fault."""
        return self.verdict in ("clean", "fault")

    def showing(self, target: Sequence[str]) -> ObservedFault | None:
        """Returns the earliest fault that matches `target`, if there is one."""
        found = (fault for fault in self.faults if matches(fault.signature, target))
        return min(found, key=lambda fault: fault.tokens, default=None)

    def strikes(self, target: Sequence[str]) -> list[Occurrence]:
        return [
            s for fault in self.faults if matches(fault.signature, target) for s in fault.strikes
        ]

    def observation(self, target: Sequence[str]) -> SurvivalObservation:
        """A boot that ended in any other way is censored: it was free of `target` that long."""
        seen = self.showing(target)
        return (
            SurvivalObservation(seen.tokens, True)
            if seen
            else SurvivalObservation(self.exposure.generated_tokens, False)
        )

    def until_found(self, target: Sequence[str]) -> SurvivalObservation:
        """Like `observation`, but counts until the fault was reported, as a budget must."""
        seen = self.showing(target)
        return (
            SurvivalObservation(max(seen.tokens, seen.found), True)
            if seen
            else self.observation(target)
        )


class Arm(Struct, kw_only=True):
    """One configuration of the server, and its boots."""

    name: str
    given: str = ""  # The flags, variables or command that set it apart.
    # The settings that it turns on (True) or off (False), or sets to a size (None).
    asks: dict[str, bool | None] = {}
    sizes: dict[str, int] = {}  # The sizes that it asks for.
    understood: bool = True  # Whether `asks` describes everything in `given`.
    obstacle: str = ""  # Why it cannot be booted, if it cannot.
    trials: list[Trial] = []

    @property
    def counted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.counts]

    def observations(self, target: Sequence[str]) -> list[SurvivalObservation]:
        return [trial.observation(target) for trial in self.counted]


def signatures(trials: Iterable[Trial]) -> list[str]:
    """Returns the faults' signatures: most severe first, then most frequent, then earliest."""
    tokens: dict[str, list[int]] = {}
    for fault in (fault for trial in trials for fault in trial.faults):
        tokens.setdefault(fault.signature, []).append(fault.tokens)
    return sorted(tokens, key=lambda s: (severity(s), -len(tokens[s]), min(tokens[s]), s))


def worst_signatures(trials: Iterable[Trial]) -> list[str]:
    """Returns only the most severe of `signatures`, in the same order."""
    seen = signatures(trials)
    return [signature for signature in seen if severity(signature) == severity(seen[0])]


ANSWER_TOKENS = 64
PROMPT_CHARS, LOGGED_CHARS = 80, 300


def load(folder: Path, build: Callable[[Path], Summary] | None = None) -> tuple[Record, Summary]:
    """Reads a run with its saved summary. If it has none, `build` judges it and saves one."""
    record = Record(folder)
    with contextlib.suppress(OSError, msgspec.MsgspecError, RecursionError):
        return record, msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Summary)
    from repro.analysis import report  # It loads matplotlib, which takes most of a second.

    return record, (build or report.build)(folder)


Loader = Callable[[Path], tuple[Record, Summary]]


def trial_of(record: Record, summary: Summary) -> Trial:
    info = record.info
    if info.command == "watch":
        raise RecordError(f"{record.folder} is a watch, which has no traffic to compare by.")
    stops = () if info.options.keep_going else info.options.fault
    faults = [
        ObservedFault(
            f.signature,
            f.location.generated_tokens,
            f.summary,
            f.location.context_position,
            tuple(f.occurrences),
            f.location.tokens_when_found,
        )
        for f in summary.faults
    ]
    standing = [
        f for f in faults if matches(f.signature, STANDING) and not matches(f.signature, stops)
    ]
    faults = [fault for fault in faults if fault not in standing]
    if stops or info.options.keep_going:
        whole = not any(matches(f.signature, (*FATAL, *(stops or ()))) for f in faults)
    else:
        # A soak continues after a mild fault, and is whole if it reached its closing requests.
        whole = not faults or (
            not any(matches(f.signature, FATAL) for f in faults)
            and any(isinstance(event, Closing) for event in record.events())
        )
    verdict = summary.verdict
    if standing and not faults:
        verdict = "inconclusive" if summary.doubt else "clean"
    elif summary.baseline and not faults:
        verdict = "clean"  # It was only slower than its baseline, which is no fault of the boot.
    return Trial(
        folder=str(record.folder),
        verdict=verdict if summary.ready or faults else UNREADY,
        sentence=summary.sentence + ("" if summary.exposure.boots else last_words(record)),
        seed=info.seed,
        whole=whole,
        faults=faults,
        standing=standing,
        working_features=[row.name for row in summary.features if row.status == "works"],
        exposure=summary.exposure,
        checks=summary.checks,
        settings=info.flags | info.server,
        echoed=_echoed(record),
        options=info.options,
        hardware=info.hardware,
        remote=info.remote,
        time_lost=time_lost(record),
        figures=summary.figures,
        answers=_answers(record),
    )


def with_unshared_faults(trial: Trial, among: Iterable[Trial]) -> Trial:
    """Counts the trial's standing faults in features that worked in any of the other boots."""
    working = {name for other in among for name in other.working_features}
    unshared = [fault for fault in trial.standing if fault.signature.partition(":")[2] in working]
    if not unshared:
        return trial
    return replace(trial, faults=[*trial.faults, *unshared], verdict="fault")


def start_up(record: Record) -> float:
    """Returns the seconds until the server was first ready, or 0 if it never was."""
    return next((e.t - record.info.origin for e in record.events() if isinstance(e, Ready)), 0)


def last_words(record: Record) -> str:
    """Quotes why a server never came up: its log's root cause, last error or last line."""
    log, reader, error, last = record.folder / SERVER_LOG, FatalReader(), "", ""
    if log.is_symlink() or not log.is_file():
        return ""
    with log.open(errors="replace") as lines:
        for number, line in enumerate(lines):
            reader.feed(number, line.rstrip())
            last = line.strip() or last
            error = last if "error" in last.lower() else error
    said = reader.current.text if reader.current else error or last
    return said and f" It logged `{said[:LOGGED_CHARS].replace('`', '')}`."


def _echoed(record: Record) -> list[str]:
    sources = {
        name: e.source
        for e in record.events()
        if isinstance(e, SettingsStated)
        for name in e.settings
    }
    return [name for name, source in sources.items() if source == ECHO]


def _answers(record: Record) -> dict[str, GreedyReply]:
    exchanges = Exchanges(record.info.options.extra_body or {})
    answers: dict[str, GreedyReply] = {}
    for item in record.requests():
        exchange = exchanges.feed(item)
        if exchange and exchange.is_subject and exchange.request.greedy:
            shared = exchange.request.tag in (CANARY, PARITY, "prompt")
            if shared and (key := f"{exchange.key.hex()}/{exchange.request.level}") not in answers:
                answers[key] = _answer(exchange)
    return answers


def _answer(exchange: Exchange) -> GreedyReply:
    request, reply = exchange.request, exchange.reply
    tokens = reply.tokens[: min(ANSWER_TOKENS, len(reply.top), len(reply.logprobs))]
    return GreedyReply(
        prompt=" ".join((probes.text_of(request) or "")[-PROMPT_CHARS:].split()),
        right=is_right(reply, request.expect) if request.expect and not request.code_word else None,
        tokens=tokens,
        top=[top_logprobs_at(reply, at) for at in range(len(tokens))],
    )


# A metric may be measured in a run's busiest seconds, so a high percentile of the waiting counts.
# The value is a judgement.
PERCENTILE = 90


def time_lost(record: Record) -> float | None:
    """Returns the share of time in which the server waited for cores that others were using."""
    cores, shares = record.info.hardware.get("cores"), []
    for values in (sample.values for sample in record.samples() if sample.source == "process"):
        if "starved" in values and isinstance(cores, int):
            waited = min(values["starved"], values.get("host_others", 0) * cores)
            shares.append(waited / max(1, waited + values.get("cpu_percent", 0) / 100))
    return round(float(np.percentile(shares, PERCENTILE)), 3) if shares else None
