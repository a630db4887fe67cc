"""From a record to its verdict: the contents of `summary.json`."""

from collections.abc import Callable

from msgspec import Struct

from repro.analysis import coverage, headline, latency
from repro.analysis.check_runner import CheckRunner
from repro.analysis.checks.base import Finding, Result
from repro.analysis.checks.conformance import Conformance, FeatureRow
from repro.analysis.checks.registry import STANDING
from repro.analysis.correlation import correlate
from repro.analysis.doubts import first_doubt
from repro.analysis.exposure import Exposure, ExposureCounter
from repro.analysis.faults import evidence, recorded
from repro.analysis.faults.evidence import Entry
from repro.analysis.faults.incidents import may_be_one, severity
from repro.analysis.faults.listing import Fault, list_faults
from repro.analysis.figures import Figure, MetricsCollector
from repro.analysis.latency import Latency, Timings
from repro.analysis.results import (
    BaselineResult,
    Correlation,
    RequiredFeatures,
    SummaryHeader,
)
from repro.analysis.wording import (
    introduction,
    joined,
)
from repro.core.events import (
    Event,
    Gap,
    Leftover,
    MonitorStatus,
    PhaseBegan,
    ProfileLearned,
    Ready,
    Scored,
    SettingsStated,
    Stopping,
    Unusable,
)
from repro.core.record import Item, Record, RunInfo
from repro.workloads import pressure

# These events are many, and are no evidence.
ROUTINE = (PhaseBegan, ProfileLearned, SettingsStated, Scored)
CORRELATED = 3  # Only this many faults are correlated, as each takes another reading of the record.


class MonitorState(Struct):
    name: str
    working: bool
    detail: str


class ReplayResult(Struct, kw_only=True):
    expected: str | None  # The signature of the recorded fault.
    came_back: bool


class Shrunk(Struct, kw_only=True):
    signature: str
    sentence: str
    verified: bool
    finished: bool = False  # The search came to its end.
    requests: int = 0  # The requests in one round, or 0 if no case was found.
    controls: int = 0  # The further requests that the script's check sends.
    concurrency: int = 0
    longest_prompt: int = 0  # An estimate, in tokens.
    rounds: int = 0
    lines: int = 0
    boots: int = 0  # The boots that verified it, or the runs if the server is not restarted.
    faulted: int = 0
    seconds: float = 0
    own_text: bool = False
    lessons: list[str] = []


class Summary(SummaryHeader, kw_only=True):
    server: str = ""  # Its name, version and model.
    faults: list[Fault]
    ignored: list[Fault] = []
    checks: list[Result]
    features: list[FeatureRow] = []
    doubt: str | None = None  # Why too little was tested, if no fault but a standing one was found.
    not_working: dict[str, str] = {}  # The features that did not work, each with what happened.
    correlations: list[Correlation] = []
    exposure: Exposure
    not_reached: list[str] = []
    latency: Latency | None = None
    figures: list[Figure] = []
    baseline: BaselineResult | None = None
    monitors: list[MonitorState]
    notes: list[Entry]
    ready: bool  # Whether the server ever took requests.
    cut_off: bool = False  # The harness or its host died.
    replay: ReplayResult | None = None
    needs: RequiredFeatures | None = None
    workaround: str | None = None
    shrink: Shrunk | None = None

    @property
    def followed(self) -> Fault:
        """The fault that was looked into, or else the worst."""
        named = self.shrink.signature if self.shrink else self.needs and self.needs.fault
        return min(self.faults, key=lambda f: (f.signature != named, severity(f.signature)))


def summarise(record: Record, also: Callable[[Item], None] = lambda _: None) -> Summary:
    """`also` is shown each line, which spares a long record a second reading."""
    info, events = record.info, list[Event]()
    runner, tally, metrics = CheckRunner(info), ExposureCounter(), MetricsCollector(info)
    timings = Timings()
    for item in record.items():
        metrics.feed(item, exchange := runner.feed(item))
        if exchange:
            timings.add(exchange)
        tally.feed(item)
        also(item)
        if isinstance(item, Event) and not isinstance(item, ROUTINE):
            events.append(item)
    checks = runner.results()  # This settles the last findings, so it comes first.
    findings = runner.findings
    judged: list[Event] = []  # The events between the server's readiness and our stopping of it.
    running = False
    for event in events:
        running = isinstance(event, Ready) or (running and not isinstance(event, Stopping))
        if running:
            judged.append(event)
    first = {type(event): event for event in reversed(events)}
    faults, ignored, other_events, notes = _faults(record, findings, checks, judged)
    other_events += _unjudged_notes(events, judged)
    notes += evidence.notes(sorted(other_events, key=lambda event: event.t), info.origin)
    cut_off = running or Stopping not in first
    if Unusable in first:  # Its further lines are the server's last words.
        seconds = round(first[Unusable].t - info.origin, 3)
        notes += [Entry(seconds, "log", line) for line in first[Unusable].text.split("\n")[1:]]
    for name, lines in record.damaged.items():
        words = f"{len(lines)} unreadable lines of {name} were skipped, from line {min(lines)}."
        notes.append(Entry(0, "harness", words))
    if cut_off:
        notes.append(Entry(0, "harness", "The record ends abruptly: the harness or its host died."))

    incidents = [fault for fault in faults if fault.kind not in STANDING]
    doubt = None if incidents else first_doubt(info, tally, checks, first, cut_off)
    verdict = "fault" if faults else "inconclusive" if doubt else "clean"
    exposure = tally.exposure(clean=not (incidents or doubt or ignored))
    if bottleneck := _bottleneck(exposure):
        notes.insert(0, Entry(0, "harness", bottleneck))
    if info.profile and (unfilled := _unfilled_cache(info, tally)):
        notes.append(Entry(0, "harness", unfilled))
    monitors = {e.name: (e.working, e.text) for e in events if isinstance(e, MonitorStatus)}
    correlations = _correlations(record, incidents)
    if incidents:
        sentence = headline.of_the_worst(info.command, faults, correlations)
    else:
        rest = headline.without_an_incident(info.command, exposure, doubt, bool(ignored or faults))
        sentence = f"{headline.of_standing_faults(faults)} {rest}".lstrip()
    not_working, replay = info.profile.not_working if info.profile else {}, None
    if verdict == "clean" and not_working:
        sentence += f" That is without {joined(list(not_working))}, which did not work when tried."
    if info.options.ticket and (faults or not doubt):
        opening, back = headline.ticket_outcome(faults)
        sentence, replay = f"{opening} {sentence}", ReplayResult(expected=None, came_back=back)
    elif incidents:
        sentence += headline.whose_request(faults[0], info, tally)
    if info.options.replay:
        expected = str(info.options.expected or "")
        back = any(may_be_one(fault.signature, expected) for fault in faults)
        replay = ReplayResult(expected=expected or None, came_back=back)
        sentence = sentence if doubt else headline.recurrence(expected, faults) + sentence
    return Summary(
        verdict=verdict,
        sentence=sentence,
        replay=replay,
        requests=exposure.requests,
        generated_tokens=exposure.generated_tokens,
        faults=faults,
        ignored=ignored,
        checks=checks,
        features=next((c.table() for c in runner.checks if isinstance(c, Conformance)), []),
        doubt=doubt,
        not_working=not_working,
        correlations=correlations,
        server=introduction(info),
        not_reached=list(coverage.not_reached(info, exposure)),
        latency=latency.summarise(timings),
        exposure=exposure,
        figures=metrics.figures(checks),
        monitors=[MonitorState(name, *state) for name, state in sorted(monitors.items())],
        notes=notes,
        ready=Ready in first and Unusable not in first,
        cut_off=cut_off,
    )


def _unjudged_notes(events: list[Event], judged: list[Event]) -> list[Event]:
    """Returns the leftovers and the gaps from while the server was loading or stopping."""
    known = set(map(id, judged))
    return [e for e in events if isinstance(e, Leftover | Gap) and id(e) not in known]


def _bottleneck(exposure: Exposure) -> str | None:
    if not exposure.held_back:
        return None
    return (
        f"The harness itself was the bottleneck for {exposure.bottleneck_seconds:,.0f} of "
        f"{exposure.seconds:,.0f} s, so the speeds are not the server's, and it had less load than "
        "it could take. Give the harness a core of its own."
    )


def _unfilled_cache(info: RunInfo, tally: ExposureCounter) -> str | None:
    options = info.options
    in_the_mix = "pressure" in options.workload or (
        "revisit" in tally.workloads and not options.workload
    )
    if not (in_the_mix and info.profile) or options.gentle or options.matched:
        return None
    return pressure.shortfall(info.profile, tried="pressure" in tally.workloads)


def _correlations(record: Record, faults: list[Fault]) -> list[Correlation]:
    if record.info.command == "watch":
        return []
    seen = [fault.signature for fault in faults]
    return [
        correlate([(record, f.occurrences)], (f.signature,), (), seen) for f in faults[:CORRELATED]
    ]


def _faults(
    record: Record, findings: list[Finding], checks: list[Result], judged: list[Event]
) -> tuple[list[Fault], list[Fault], list[Event], list[Entry]]:
    """Returns the faults (worst first), the ignored faults, the other events, and notes."""
    lost = recorded.lost_findings(findings, judged)
    faults, ignored, other_events = list_faults(
        findings + lost, evidence.with_kernel_owners(judged), record
    )
    restored = recorded.keep_earlier_faults(record, faults, ignored)
    kept = {":".join(f.key): f.summary for f in lost} | {f.signature: f.summary for f in restored}
    recorded.fail_checks(checks, kept)
    faults.sort(key=lambda fault: (severity(fault.signature), fault.seconds))
    words = "is kept as it was recorded. This release's checks did not find it again in the record."
    return (
        faults,
        ignored,
        other_events,
        [Entry(0, "harness", f"`{name}` {words}") for name in kept],
    )
